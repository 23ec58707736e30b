"""Launching as one the engine's kernels that do not wait for each other, on a GPU.

Those of queries, keys and values are the usual case.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch

from ..._pool import Handle
from ..._torch.dispatch import address
from ..._torch.opaque import Kernel
from .program import Kind, Program, Step, values_in


def with_joint_launches(program: Program, handle: Handle) -> Program:
    """The same program. Later steps move up to the first of their kind."""
    waiting, steps = list(program.steps), []
    while waiting:
        group = _first_group(program, waiting)
        waiting = [step for step in waiting if not any(step is each for each in group)]
        if len(group) == 1:
            steps += group
            continue
        launch = functools.partial(_launch, handle, [step.function for step in group])
        operands, results = zip(*((step.args, step.results) for step in group), strict=True)
        steps.append(Step(Kind.KERNELS, launch, operands, {}, results))
    return dataclasses.replace(program, steps=steps)


def _first_group(program: Program, steps: list[Step]) -> list[Step]:
    def kind_of(step: Step) -> object:
        launch = step.function.launch_each if isinstance(step.function, Kernel) else None
        return launch and (launch, program.dtype(step.results))

    if (kind := kind_of(steps[0])) is None:
        return steps[:1]
    group, unmade = [], set[int]()
    for step in steps:
        if step.kind in (Kind.WRITE, Kind.BREAK):
            break
        if kind_of(step) == kind and unmade.isdisjoint(value.number for value in step.reads()):
            group.append(step)
        unmade.update(value.number for value in values_in(step.results))
    return group


def _launch(
    handle: Handle, kernels: list[Any], *operands: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, ...]:
    results = tuple(kernel.allocate() for kernel in kernels)
    calls = [
        kernel.arguments(address(result), *map(address, own))
        for kernel, result, own in zip(kernels, results, operands, strict=True)
    ]
    kernels[0].launch_each(handle, calls)
    return results
