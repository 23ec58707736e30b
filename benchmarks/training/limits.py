"""Full fine-tunes within a card's limits, each beside its plan.

    python -m benchmarks.training.limits EARLIER

The 3B rows have ZeRO-2's GPU memory, and are set beside the overspill that is installed in the
folder EARLIER. The 8B rows have a desktop's memory, and are set beside the floor.
"""

import argparse
import json
import multiprocessing
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from ..common.forking import fork_after_importing
from ..planning.predictions import in_a_process, write_probe
from .compare import GIB, describe, measure_in_process

SEQ = 2048


class Row(NamedTuple):
    model: str
    batch: int
    accum: int
    moments: str
    gpu_gib: float
    ram_gib: float | None
    steps: int
    peer: dict[str, str]  # The floor's settings, or else the earlier overspill's.


ROWS = {
    "3B": Row("3B", 4, 1, "float32", 27.2, None, 7, {"moments": "float32"}),
    "3B-int8": Row("3B", 4, 1, "int8", 27.2, None, 7, {"moments": "bfloat16"}),
    "8B": Row("8B", 4, 1, "int8", 24, 60, 5, {"steps": "2"}),
    "8B-32k": Row("8B", 16, 2, "int8", 24, 60, 4, {"steps": "1", "accum": "4"}),
}


def write_plans(rows: dict[str, Row], machine: Path, to: Path) -> None:
    """With the probed machine's rates, and the row's memory."""
    import torch

    from overspill._files.machine.description import Machine
    from overspill._planning.plan import make_plan
    from overspill._planning.planner import Planner, PlanRequest

    from ..common.workloads import config_of

    plans = {}
    for name, row in rows.items():
        found = json.loads(machine.read_text())
        gpu = found["gpu"]
        gpu["available_bytes"] = int(row.gpu_gib * GIB) - gpu["process_bytes"]
        if row.ram_gib:
            found["ram"]["available_bytes"] = int(row.ram_gib * GIB) - gpu["process_ram_bytes"]
        moments = getattr(torch, row.moments)
        request = PlanRequest(
            config_of(row.model),
            torch.bfloat16,
            True,
            SEQ,
            accum=row.accum,
            moments_dtype=moments,
            fuses_norms=False,
        )
        planner = Planner(request, Machine(found, True))
        plans[name] = make_plan(planner, row.batch // row.accum).to_dict()
    to.write_text(json.dumps(plans))


def measure(row: Row, system: str, settings: dict[str, str], out: Path | None) -> Any:
    args = argparse.Namespace(
        **row._asdict(), seq=SEQ, loss="chunked", lora=0, clip=1.0, lr=1e-5, warm_up=1, trace=None
    )
    start, label = time.monotonic(), ",".join(f"{key}={n}" for key, n in settings.items())
    if result := measure_in_process(system, settings, args):
        result["system"] = f"{row.model}, {row.batch * SEQ} tokens, {system}:{label}"
        print(f"{describe(result)}\n  in all {time.monotonic() - start:.0f} s", flush=True)
        if out:
            with out.open("a") as file:
                print(json.dumps(result), file=file)
    return result


def steady_seconds(result: dict[str, Any]) -> float:
    return statistics.median(result["seconds"][1:-1] or result["seconds"])


def summary(name: str, ours: dict[str, Any], peer: dict[str, Any], plan: dict[str, Any]) -> str:
    def beside_plan(measured: float, planned: float) -> str:
        return f"{measured:.3f} (plan {planned:.3f}, {planned / measured - 1:+.0%})"

    seconds, theirs, peaks = steady_seconds(ours), steady_seconds(peer), plan["peak_bytes"]
    return (
        f"{name}: {theirs / seconds:.3f} times the speed of its peer's {theirs:.3f} s; "
        f"seconds {beside_plan(seconds, plan['step_seconds'])}; "
        f"GPU GiB {beside_plan(ours['gpu_bytes'] / GIB, peaks['gpu'] / GIB)}; "
        f"host GiB {beside_plan(ours['host_bytes'] / GIB, peaks['ram'] / GIB)}; "
        f"scratch GiB {ours['report']['peak_bytes']['disk'] / GIB:.2f} "
        f"(plan {peaks['disk'] / GIB:.2f}); planned bottleneck {plan['bottleneck']}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("earlier", nargs="?", help="the earlier `overspill`'s folder, for 3B rows")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--machine", type=Path, help="where to keep the probe, or to find it")
    parser.add_argument("--out", type=Path, help="a JSON Lines file to add the results to")
    args = parser.parse_args()
    rows, start = {name: ROWS[name] for name in args.rows}, time.monotonic()
    if not (args.earlier or all(row.ram_gib for row in rows.values())):
        parser.error("the 3B rows need the folder of an earlier overspill")
    fork_after_importing("transformers.models.llama.modeling_llama")

    with tempfile.TemporaryDirectory() as folder:
        machine, planned = args.machine or Path(folder, "machine.json"), Path(folder, "plans.json")
        if not (machine.exists() or in_a_process(write_probe, folder, machine)):
            raise SystemExit("the probe failed")
        print(f"Started and probed in {time.monotonic() - start:.0f} s", flush=True)
        # The floor needs only one core, so planning takes another meanwhile.
        planning = multiprocessing.Process(target=write_plans, args=(rows, machine, planned))
        planning.start()
        floors = {n: measure(r, "floor", r.peer, args.out) for n, r in rows.items() if r.ram_gib}
        planning.join()
        plans = json.loads(planned.read_text())

    lines = []
    for name, row in rows.items():
        settings = {"total": str(row.gpu_gib), "moments": row.moments}
        if row.ram_gib:
            # What "auto" comes to with that much RAM. It would otherwise see all of this machine's.
            settings["ram"] = f"{plans[name]['budget_bytes']['ram'] // 2**20}MiB"
            peer = floors[name]
        else:
            earlier = settings | row.peer | {"installed": args.earlier}
            peer = measure(row, "overspill", earlier, args.out)
        ours = measure(row, "overspill", settings, args.out)
        lines.append(summary(name, ours, peer, plans[name]) if ours and peer else f"{name}: failed")
        print(lines[-1], flush=True)
    print(f"After {time.monotonic() - start:.0f} s, by steady medians:", *lines, sep="\n")


if __name__ == "__main__":
    main()
