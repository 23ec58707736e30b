"""Giving the engine's kernels fixed places for their results, on a CPU.

A token's weights flush the caches, so each allocation, view and Python frame between two kernels
takes microseconds. With fixed places, most of them are worked out once.
"""

import dataclasses
import itertools
import weakref

import torch

from ..._torch import dispatch
from ..._torch.opaque import Kernel
from .program import Kind, Program, Step, Value, values_in

# A model's layers are replayed one at a time, so they share theirs.
Buffers = weakref.WeakValueDictionary[object, torch.Tensor]


def with_buffers(program: Program, buffers: Buffers) -> Program:
    """The same program. The results that stay within it become its constants."""
    breaks = [(step.args, step.kwargs) for step in program.steps if step.kind is Kind.BREAK]
    escaping = {value.number for value in values_in((breaks, program.result))} | program.aliased
    constants, fresh = dict(program.constants), itertools.count(-1, -1)
    steps: list[Step] = []

    def address_of(value: Value) -> int | Value:
        if (base := constants.get(value.number)) is not None:
            return int(dispatch.address(value.view.view(base) if value.view else base))
        steps.append(Step(Kind.OPERATOR, dispatch.address, (value,), {}, Value(next(fresh))))
        address: Value = steps[-1].results
        return address

    for step in program.steps:
        if not isinstance(kernel := step.function, Kernel):
            steps.append(step)
            continue
        if (number := step.results.number) in escaping:
            steps.append(Step(Kind.OPERATOR, kernel.allocate, (), {}, step.results))
        else:
            key = number, program.layouts[number], torch.is_inference_mode_enabled()
            constants[number] = buffers.setdefault(key, kernel.allocate())
        arguments = kernel.arguments(*map(address_of, (step.results, *step.args)))
        steps.append(Step(Kind.KERNELS, kernel.launch, arguments, {}, None))
    return dataclasses.replace(program, steps=steps, constants=constants)
