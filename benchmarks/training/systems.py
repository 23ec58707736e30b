"""One training step in overspill, and in plain PyTorch with everything resident."""

import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..common.workloads import WEIGHT_DECAY, Job, System, accumulate


def floor(job: Job) -> System:
    """Forward and backward alone."""
    model = job.finish_model(job.make_model())

    def step(batches: list[torch.Tensor]) -> tuple[torch.Tensor, Any]:
        loss = accumulate(model, batches)
        model.zero_grad()
        return loss, 0.0

    return System(step)


def pytorch(job: Job) -> System:
    """Fused AdamW on fp32 masters."""
    model = job.finish_model(job.make_model())
    pairs = [(p, p.detach().float()) for p in model.parameters() if p.requires_grad]
    masters = [master for _, master in pairs]
    optimizer = torch.optim.AdamW(masters, job.lr, weight_decay=WEIGHT_DECAY, fused=True)

    def step(batches: list[torch.Tensor]) -> tuple[torch.Tensor, Any]:
        loss = accumulate(model, batches)
        for parameter, master in pairs:
            master.grad, parameter.grad = parameter.grad.float(), None
        norm = nn.utils.clip_grad_norm_(masters, job.clip)
        optimizer.step()
        optimizer.zero_grad()
        for parameter, master in pairs:
            parameter.data.copy_(master)
        return loss, norm

    return System(step)


def overspill(
    job: Job, total: str = "", moments: str = "float32", installed: str = "", **budgets: str
) -> System:
    """`total` is the most GPU memory for the whole process, in GiB."""
    if installed:
        sys.path.insert(0, installed)
    import overspill

    if installed and not Path(overspill.__file__).is_relative_to(Path(installed).absolute()):
        raise SystemExit(f"overspill came from {overspill.__file__}, and not from {installed}")
    if total:
        _limit_process(float(total) * 2**30)
    model = job.make_model("cpu" if total else "cuda")
    model = job.finish_model(overspill.offload(model, **budgets))
    trainable = [p for p in model.parameters() if p.requires_grad]
    optimizer = overspill.AdamW(
        trainable, job.lr, weight_decay=WEIGHT_DECAY, moments_dtype=getattr(torch, moments)
    )

    def step(batches: list[torch.Tensor]) -> tuple[torch.Tensor, Any]:
        loss = accumulate(model, batches)
        norm = nn.utils.clip_grad_norm_(trainable, job.clip)
        optimizer.step()
        optimizer.zero_grad()
        return loss, norm

    return System(step, lambda: overspill.report(model).to_dict(), model)


def _limit_process(total_bytes: float) -> None:
    """PyTorch's fraction leaves out the CUDA context, which is all that is in use so far."""
    free, card = torch.cuda.mem_get_info()
    torch.cuda.set_per_process_memory_fraction((total_bytes - (card - free)) / card)
