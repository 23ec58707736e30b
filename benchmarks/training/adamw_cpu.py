"""Clipping and updating a bf16 model on the CPU, beside PyTorch's fused AdamW on fp32 masters.

Each is timed from the moment its gradients exist as bf16 tensors until the weights are new, so
overspill's time includes taking the gradients in, which it would do during the backward pass.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import overspill

TENSOR_ELEMENTS = 2**22


def make_model(tensors: int) -> nn.ParameterList:
    torch.manual_seed(0)
    return nn.ParameterList(
        (torch.randn(TENSOR_ELEMENTS) * 0.02).bfloat16() for _ in range(tensors)
    )


def pytorch_step(model: nn.ParameterList, gradients: list[torch.Tensor]) -> Callable[[], None]:
    masters = [parameter.detach().float() for parameter in model]
    for master in masters:
        master.grad = torch.empty_like(master)
    optimizer = torch.optim.AdamW(masters, fused=True)

    @torch.no_grad()
    def step() -> None:
        for master, gradient in zip(masters, gradients, strict=True):
            master.grad.copy_(gradient)
        nn.utils.clip_grad_norm_(masters, 1.0)
        optimizer.step()
        for parameter, master in zip(model, masters, strict=True):
            parameter.copy_(master)

    return step


class Supply(torch.autograd.Function):
    """Delivers a ready gradient as a layer would. `backward(gradient)` would first copy it."""

    @staticmethod
    def forward(context: Any, parameter: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        context.gradient = gradient
        return torch.zeros(())

    @staticmethod
    def backward(context: Any, _: torch.Tensor) -> tuple[torch.Tensor, None]:
        return context.gradient.detach(), None


def overspill_step(model: nn.ParameterList, gradients: list[torch.Tensor]) -> Callable[[], None]:
    overspill.offload(model, device="cpu")
    optimizer = overspill.AdamW(model.parameters())

    def step() -> None:
        sum(map(Supply.apply, model, gradients)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        overspill.report(model)  # Waits for the update.

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()

    tensors = args.millions * 10**6 // TENSOR_ELEMENTS
    gradients = [torch.randn(TENSOR_ELEMENTS).bfloat16() for _ in range(tensors)]
    models = {"pytorch": make_model(tensors), "overspill": make_model(tensors)}
    steps = {
        "pytorch": pytorch_step(models["pytorch"], gradients),
        "overspill": overspill_step(models["overspill"], gradients),
    }
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(args.rounds + 1):
        for name, step in steps.items():
            start = time.perf_counter()
            step()
            seconds[name].append(time.perf_counter() - start)
    for ours, theirs in zip(models["overspill"], models["pytorch"], strict=True):
        torch.testing.assert_close(ours.detach(), theirs.detach(), atol=1e-4, rtol=2**-7)

    print(f"{tensors * TENSOR_ELEMENTS / 1e6:.0f} M random parameters, torch {torch.__version__}")
    medians = {name: statistics.median(times[1:]) for name, times in seconds.items()}
    for name, times in seconds.items():
        print(f"{name:10}{medians[name]:.3f} s ({min(times[1:]):.3f} to {max(times[1:]):.3f})")
    print(f"speed-up  {medians['pytorch'] / medians['overspill']:.2f}; the weights agree")


if __name__ == "__main__":
    main()
