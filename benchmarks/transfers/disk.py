"""Reading and writing through the store on each I/O back end, beside fio."""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from collections import defaultdict

# The store's buffers are huge pages, which make for fewer segments in each request. So are fio's.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


def fio(folder: str, mebibytes: int) -> dict[str, float]:
    """Like the store's, the timed write is a rewrite."""
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        command = ["fio", "--name=peer", f"--filename={file.name}", f"--size={mebibytes}M"]
        command += ["--direct=1", "--bs=1M", "--iodepth=32", "--ioengine=libaio"]
        rates = {}
        for mode in ("write", "write", "read"):
            arguments = [*command, f"--rw={mode}", "--output-format=json"]
            output = subprocess.check_output(arguments, env=os.environ | HUGE_PAGES)
            rates[mode] = json.loads(output)["jobs"][0][mode]["bw_bytes"]
        return rates


def store(program: str, backend: str, folder: str, mebibytes: int) -> dict[str, float]:
    environment = os.environ | {"OVERSPILL_IO": backend}
    rates = json.loads(subprocess.check_output([program, folder, str(mebibytes)], env=environment))
    if rates["direct"] != "yes":
        raise SystemExit(f"{folder} does not support direct I/O")
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="on the drive to measure")
    parser.add_argument("--program", default="build/bench/benchmarks/disk_rate")
    parser.add_argument("--mebibytes", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=6)
    args = parser.parse_args()

    rounds = defaultdict(list)
    systems = ["fio", "io_uring", "threads"]
    for turn in range(args.rounds):
        # A drive is slower after a burst, so each system takes each place in the order.
        for system in systems[turn % 3 :] + systems[: turn % 3]:
            if system == "fio":
                rounds[system].append(fio(args.folder, args.mebibytes))
            else:
                rounds[system].append(store(args.program, system, args.folder, args.mebibytes))
    print(f"GB/s, median (range) of {args.rounds}")
    for mode in ("read", "write"):
        peer = statistics.median(result[mode] for result in rounds["fio"]) / 1e9
        for system, results in rounds.items():
            rates = [result[mode] / 1e9 for result in results]
            median = statistics.median(rates)
            spread = f"{min(rates):.2f} to {max(rates):.2f}"
            print(f"{mode:6}{system:10}{median:.2f} ({spread})  {median / peer:.0%}")


if __name__ == "__main__":
    main()
