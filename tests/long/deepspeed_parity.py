"""Runs deepspeed_jobs.py under DeepSpeed and under overspill, and compares every step.

Usage: deepspeed_parity.py [--cpu-adam]. It needs DeepSpeed, and exits with 1 if they differ.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

# All that is changed in the jobs: the import, and where Trainer is given the config.
MIGRATION = {
    "import deepspeed\n": "import overspill\nimport overspill.deepspeed as deepspeed\n",
    "        deepspeed=config,\n": "",
    "transformers.Trainer(make_model(), args,": (
        "overspill.Trainer(make_model(), args, deepspeed=config,"
    ),
}
# For the loss: one rounding of a 16-bit type, or many of fp32. The norm is allowed ten times this.
TOLERANCES = {"fp32": 1e-5, "bf16": 2**-8, "fp16": 2**-11}
CPU = {"device": "cpu"}


def configs(cpu_adam: bool, scratch: str) -> dict[str, dict[str, Any]]:
    def config(stage: int, adam: dict[str, Any], **blocks: Any) -> dict[str, Any]:
        offloads = {"offload_optimizer": CPU} | ({"offload_param": CPU} if stage == 3 else {})
        return {
            "train_batch_size": 8,
            "gradient_accumulation_steps": 2,
            "gradient_clipping": 0.5,
            "optimizer": {"type": "Adam", "params": adam | {"torch_adam": not cpu_adam}},
            "zero_optimization": {"stage": stage, "reduce_bucket_size": 1e6, **offloads},
            # DeepSpeed ignores this block. Weights and state spill to disk under it.
            "overspill": {"gpu": "512KiB", "ram": "1MiB", "disk": scratch},
        } | blocks

    def schedule(kind: str, **params: Any) -> dict[str, Any]:
        return {"type": kind, "params": {"warmup_num_steps": 5} | params}

    adam = {"lr": 3e-3, "weight_decay": 0.1}
    decay = schedule("WarmupDecayLR", warmup_max_lr=3e-3, total_num_steps=20)
    cosine = schedule("WarmupCosineLR", total_num_steps=20, warmup_min_ratio=0.1)
    linear = schedule("WarmupLR", warmup_min_lr=1e-4, warmup_type="linear")
    fp16 = {"enabled": True, "initial_scale_power": 20, "loss_scale_window": 4}

    def auto(names: str) -> dict[str, str]:
        return dict.fromkeys(names.split(), "auto")

    automatic = config(
        2,
        auto("lr betas eps weight_decay"),
        scheduler=schedule(
            "WarmupDecayLR", **auto("warmup_min_lr warmup_max_lr warmup_num_steps total_num_steps")
        ),
        bf16=auto("enabled"),
        **auto("train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps"),
        **auto("gradient_clipping"),
    )
    return {
        "loop, fp32, stage 2, WarmupDecayLR": config(2, adam, scheduler=decay),
        "loop, fp32, stage 3, WarmupCosineLR": config(3, adam, scheduler=cosine),
        "loop, bf16, stage 3, WarmupLR": config(3, adam, scheduler=linear, bf16={"enabled": True}),
        "loop, fp16, stage 2, WarmupDecayLR": config(2, adam, scheduler=decay, fp16=fp16),
        "Trainer, fp32, stage 2, auto": automatic,
        "Trainer, bf16, stage 2, auto": automatic,
    }


def start_deepspeed(folder: Path) -> None:
    """What its launcher would set up, for one process."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_SIZE="1")
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    torch.distributed.init_process_group(backend, f"file://{folder}/group", rank=0, world_size=1)


def allow_16_bits_on_the_cpu(system: str) -> None:
    """transformers and DeepSpeed refuse them where they are slow, but PyTorch computes them."""
    import transformers.training_args

    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    if system == "deepspeed":
        import deepspeed

        deepspeed.get_accelerator().is_fp16_supported = lambda: True


def run_jobs(system: str, folder: Path, cpu_adam: bool) -> None:
    source = Path(__file__).with_name("deepspeed_jobs.py").read_text()
    if system == "deepspeed":
        start_deepspeed(folder)
    else:
        for old, new in MIGRATION.items():
            assert source.count(old) == 1, old
            source = source.replace(old, new)
    if not torch.cuda.is_available():
        allow_16_bits_on_the_cpu(system)
    jobs: dict[str, Any] = {"__name__": "jobs"}
    exec(compile(source, "deepspeed_jobs.py", "exec"), jobs)
    histories = {}
    for name, config in configs(cpu_adam, str(folder)).items():
        path = folder / f"{system}-config.json"
        path.write_text(json.dumps(config))
        if name.startswith("loop"):
            histories[name] = jobs["loop"](str(path))
        else:
            histories[name] = jobs["trainer"](str(path), str(folder / system), bf16="bf16" in name)
    (folder / f"{system}.json").write_text(json.dumps(histories))


def largest_gap(ours: list[Any], theirs: list[Any], field: str) -> float:
    """Relative. A skipped step has no norm, and must be skipped by both."""
    pairs = [(a[field], b[field]) for a, b in zip(ours, theirs, strict=True)]
    gaps = (1.0 if None in (a, b) else abs(a - b) / max(a, b) for a, b in pairs if a != b)
    return max(gaps, default=0.0)


def compare(ours: dict[str, Any], theirs: dict[str, Any]) -> bool:
    print("| Job | DeepSpeed's loss | Clipped, skipped | Rate | Loss | Norm | Loss scale | Same |")
    print("|---" * 8 + "|")
    verdicts = []
    for name, steps in theirs.items():
        lr, loss, norm, scale = (
            largest_gap(ours[name], steps, field) for field in ("lr", "loss", "norm", "scale")
        )
        tolerance = TOLERANCES[name.split(", ")[1]]
        exact = len(steps) == 20 and lr < 1e-12 and scale == 0
        verdicts.append(exact and loss < tolerance and norm < 10 * tolerance)
        norms = [step["norm"] for step in steps if step["norm"] is not None]
        print(
            f"| {name} | {steps[0]['loss']:.2f} to {steps[-1]['loss']:.2f} "
            f"| {sum(each > 0.5 for each in norms)}, {len(steps) - len(norms)} "
            f"| {lr:.1e} | {loss:.1e} | {norm:.1e} | {scale:g} | {verdicts[-1]} |"
        )
    return all(verdicts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu-adam", action="store_true", help="DeepSpeed compiles its own Adam.")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        run_jobs(args.worker[0], Path(args.worker[1]), args.cpu_adam)
        return
    # Not under /tmp, which may be in memory and so refused as scratch.
    with tempfile.TemporaryDirectory(dir=".") as name:
        folder, workers = Path(name).resolve(), {}
        for system in ("overspill", "deepspeed"):
            with open(folder / f"{system}.log", "w") as log:
                command = [sys.executable, *sys.argv, "--worker", system, str(folder)]
                environment = os.environ | {"OMP_NUM_THREADS": "1"}
                workers[system] = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        for system in [system for system, worker in workers.items() if worker.wait()]:
            sys.exit(f"{system} failed:\n{(folder / f'{system}.log').read_text()[-4000:]}")
        results = [json.loads((folder / f"{system}.json").read_text()) for system in workers]
    sys.exit(0 if compare(*results) else 1)


if __name__ == "__main__":
    main()
