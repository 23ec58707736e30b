"""Sets plans beside short runs that are bound by compute, the link, the update and the disk.

    python -m benchmarks.planning.predictions gpu FOLDER --out predictions.jsonl
    python -m benchmarks.planning.predictions cpu FOLDER --out predictions.jsonl
    python -m benchmarks.planning.predictions recheck predictions.jsonl

The machine is probed first. Each run is a process of its own, and loads random weights from files
in FOLDER, which is also its scratch. `recheck` plans the saved runs again, and runs nothing.
"""

import argparse
import contextlib
import gc
import itertools
import json
import multiprocessing
import os
import resource
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..common.forking import fork_after_importing

GIB = 2**30
MODELS = {  # Hidden size, layers, feed-forward size, heads, vocabulary and dtype. All are tied.
    "1B": (2048, 16, 8192, 32, 128_256, "bfloat16"),
    "110M": (1024, 8, 2816, 16, 8192, "float32"),
}


class Run(NamedTuple):
    name: str
    model: str
    batch: int
    seq: int
    steps: int  # Or tokens. They are timed after two more.
    gpu: str = "auto"
    ram: str = "auto"
    accum: int = 1
    lora: int | None = None
    trains: bool = True
    gpu_limit_gib: float | None = None  # On the whole process, as a smaller card would set.


SETS = {
    "gpu": [
        Run("train, all on the GPU", "1B", 4, 2048, 5),
        Run("train, state in RAM, 32k tokens", "1B", 16, 2048, 3, gpu="2GiB"),
        Run("train, state in RAM, 2k tokens", "1B", 1, 2048, 5, gpu="2GiB"),
        Run("train, accumulated", "1B", 1, 2048, 3, gpu="1500MiB", accum=6),
        Run("train, state on disk", "1B", 4, 2048, 2, gpu="2GiB", ram="12GiB"),
        Run("decode from RAM", "1B", 1, 256, 20, gpu="1GiB", trains=False),
        Run("decode from disk", "1B", 1, 256, 4, gpu="1GiB", ram="1GiB", trains=False),
        Run("decode, all on the GPU", "1B", 1, 256, 40, trains=False),
        Run("train, 16 GiB card", "1B", 8, 2048, 4, gpu_limit_gib=16),
        Run("LoRA, weights in RAM", "1B", 8, 2048, 3, gpu="1GiB", lora=16),
    ],
    "cpu": [
        Run("train, all in RAM", "110M", 2, 256, 2),
        Run("train, 16 tokens", "110M", 1, 16, 5),
        Run("train, state on disk", "110M", 1, 32, 3, ram="1100MiB"),
        Run("train, all on disk", "110M", 1, 128, 2, ram="300MiB"),
        Run("LoRA, weights on disk", "110M", 2, 256, 2, ram="200MiB", lora=16),
        Run("decode from RAM", "110M", 1, 128, 40, trains=False),
        Run("decode, half from disk", "110M", 1, 128, 20, ram="400MiB", trains=False),
        Run("decode from disk", "110M", 1, 128, 12, ram="150MiB", trains=False),
    ],
}


def config_of(model: str) -> Any:
    import transformers

    hidden, layers, feed_forward, heads, vocabulary, dtype = MODELS[model]
    return transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=vocabulary,
        hidden_size=hidden,
        num_hidden_layers=layers,
        intermediate_size=feed_forward,
        num_attention_heads=heads,
        num_key_value_heads=8,
        tie_word_embeddings=True,
        max_position_embeddings=8192,
        eos_token_id=None,
        dtype=dtype,
    )


def write_probe(folder: str, to: Path) -> None:
    from overspill._jobs.probe import describe
    from overspill._planning.probe.measure import probe

    gc.freeze()
    found = probe([folder])
    print(describe(found), flush=True)
    to.write_text(json.dumps(found))


def write_model(model: str, device: str, folder: str) -> None:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    with torch.device(device):
        transformers.AutoModelForCausalLM.from_config(config_of(model)).save_pretrained(folder)
    os.sync()


@contextlib.contextmanager
def watching_the_gpu(device: str, peaks: dict[str, int]) -> Iterator[None]:
    """The driver's figure, since PyTorch's counters miss what the engine allocates."""
    import torch

    over = threading.Event()

    def watch() -> None:
        while device == "cuda" and not over.wait(0.05):
            free, total = torch.cuda.mem_get_info()
            peaks["gpu"] = max(peaks["gpu"], total - free)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        over.set()
        watcher.join()


def train(model: Any, run: Run, tokens: Any) -> list[float]:
    """As `overspill train` does. Returns when each step ended."""
    import torch

    import overspill
    from overspill._models.adapters.lora import add_lora
    from overspill._models.recomputing import recompute_activations

    recompute_activations(model)
    model = add_lora(model, run.lora, run.lora, []) if run.lora else model
    trainable = [p for p in model.parameters() if p.requires_grad]
    optimizer = overspill.AdamW(trainable, lr=1e-5)
    overspill.chunked_loss(model).train()
    ends = []
    for _ in range(run.steps + 2):
        for _ in range(run.accum):
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
            loss.backward()
        torch.nn.utils.clip_grad_norm_(trainable, 1.0)
        loss.item()
        optimizer.step()
        optimizer.zero_grad()
        ends.append(time.perf_counter())
    return ends[1:]


def decode(model: Any, run: Run, tokens: Any) -> list[float]:
    ends = []

    class Clock:
        def put(self, _: Any) -> None:
            ends.append(time.perf_counter())

        def end(self) -> None:
            pass

    model.generate(
        tokens, max_new_tokens=run.steps + 2, do_sample=False, pad_token_id=0, streamer=Clock()
    )
    return ends[-run.steps - 1 :]


def measure(run: Run, device: str, folder: str, to: str) -> None:
    import torch
    import transformers

    import overspill
    from overspill._torch.interop import supply

    transformers.logging.disable_progress_bar()
    gc.freeze()  # A full collection of the libraries would land in one step.
    peaks = {"gpu": 0}
    if run.gpu_limit_gib:
        free, total = torch.cuda.mem_get_info()
        torch.cuda.set_per_process_memory_fraction((run.gpu_limit_gib * GIB - total + free) / total)
    free_ram = supply(torch.device("cpu")).available_bytes
    with watching_the_gpu(device, peaks):
        model = overspill.load(folder, gpu=run.gpu, ram=run.ram, disk=folder, device=device)
        tokens = torch.randint(model.config.vocab_size, (run.batch, run.seq), device=device)
        ends = (train if run.trains else decode)(model, run, tokens)
    report = overspill.report(model).to_dict()
    peaks["ram"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peaks["disk"] = report["peak_bytes"]["disk"]
    result = {
        "seconds": [end - start for start, end in itertools.pairwise(ends)],
        "peak_bytes": peaks,
        "free_ram_bytes": free_ram,
        "report": report,
    }
    if device == "cuda":
        result["torch_bytes"] = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    Path(to).write_text(json.dumps(result))
    os._exit(0)  # Unpinning and freeing would only take time.


def predict(line: dict[str, Any]) -> dict[str, Any]:
    from overspill._files.machine.description import Machine
    from overspill._planning.plan import make_plan
    from overspill._planning.planner import Planner, PlanRequest

    run, found = Run(**line["run"]), line["machine"]
    found = found | {"ram": found["ram"] | {"available_bytes": line["measured"]["free_ram_bytes"]}}
    if run.gpu_limit_gib:
        room = int(run.gpu_limit_gib * GIB) - found["gpu"]["process_bytes"]
        found["gpu"] = found["gpu"] | {"available_bytes": room}
    config = config_of(run.model)
    request = PlanRequest(
        config, config.dtype, run.trains, run.seq, run.gpu, run.ram, run.accum, run.lora
    )
    planner = Planner(request, Machine(found, line["device"] == "cuda"))
    return make_plan(planner, run.batch).to_dict()


def compare(line: dict[str, Any]) -> str:
    plan, measured = line["plan"], line["measured"]

    def pair(label: str, predicted: float, actual: float) -> str:
        error = f"{predicted / actual - 1:+.0%}" if actual else "-"
        return f"{label} {predicted:.3f} / {actual:.3f} ({error})"

    cells = [pair("s", plan["step_seconds"], statistics.median(measured["seconds"]))]
    cells += [
        pair(f"{tier} GiB", plan["peak_bytes"][tier] / GIB, actual / GIB)
        for tier, actual in measured["peak_bytes"].items()
        if actual or plan["peak_bytes"][tier]
    ]
    verdict = "" if plan["fits"] else "  SAID NOT TO FIT"
    return f"{line['run']['name']:<33}{plan['bottleneck']:<12}" + "  ".join(cells) + verdict


def in_a_process(work: Any, *arguments: Any) -> bool:
    child = multiprocessing.Process(target=work, args=arguments)
    child.start()
    child.join()
    return child.exitcode == 0


def run_set(args: argparse.Namespace) -> None:
    start, device = time.monotonic(), "cuda" if args.set == "gpu" else "cpu"
    runs = [run for run in SETS[args.set] if args.only in run.name]
    Path(args.path).mkdir(parents=True, exist_ok=True)
    failed = []
    with tempfile.TemporaryDirectory(dir=args.path) as folder:
        described = args.machine or Path(folder, "machine.json")
        if not (args.machine or in_a_process(write_probe, folder, described)):
            raise SystemExit("the probe failed")
        machine = json.loads(described.read_text())
        print(f"Probed in {time.monotonic() - start:.0f} s. Predicted / measured:", flush=True)
        in_a_process(write_model, runs[0].model, device, folder)
        for run in runs:
            result = Path(folder, "result.json")
            late = time.monotonic() - start > args.seconds
            if late or not in_a_process(measure, run, device, folder, str(result)):
                failed.append(run.name + " (out of time)" * late)
                continue
            line = {"run": run._asdict(), "device": device, "machine": machine}
            line["measured"] = json.loads(result.read_text())
            try:
                line["plan"] = predict(line)
                print(compare(line), flush=True)
            finally:
                with args.out.open("a") as file:
                    print(json.dumps(line), file=file)
    if failed:
        raise SystemExit(f"not measured: {'; '.join(failed)}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("set", choices=[*SETS, "recheck"])
    parser.add_argument("path", help="a folder on the drive, or for recheck, the saved results")
    parser.add_argument("--out", type=Path, default=Path("predictions.jsonl"), help="is added to")
    parser.add_argument("--only", default="", help="the runs whose names hold this")
    parser.add_argument(
        "--machine", type=Path, help="an earlier probe, to use in place of a new one"
    )
    parser.add_argument("--seconds", type=float, default=220, help="start no run after this long")
    args = parser.parse_args()
    if args.set == "recheck":
        for line in map(json.loads, Path(args.path).read_text().splitlines()):
            print(compare(line | {"plan": predict(line)}), flush=True)
        return
    fork_after_importing(
        "transformers.models.llama.modeling_llama", "overspill._planning.probe.measure", "peft"
    )
    run_set(args)


if __name__ == "__main__":
    main()
