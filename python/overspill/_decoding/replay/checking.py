"""Comparing a program with the call that it was recorded from, before it is trusted."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from ..._torch import private
from .program import Program, Step, as_function, mapped


def repeats(program: Program, arguments: Sequence[Any], result: Any) -> bool:
    """Whether it gives the same bits. Its breaks are not called, so the cache stays as it is."""
    agreements: list[torch.Tensor | bool] = []

    def compare(actual: Any, expected: Any) -> None:
        pairs = zip(_tensors_in(actual), _tensors_in(expected), strict=True)
        agreements.extend(a is b or _is_same(a, b) for a, b in pairs)

    def rehearsed(step: Step) -> Step:
        if step.seen is None:
            return step
        given, returned = step.seen

        def answer(*args: Any, **kwargs: Any) -> Any:
            compare((args, kwargs), given)
            return mapped(lambda each: each.clone() if id(each) in fixed else each, returned)

        values = private.tree_leaves(step.results)
        pairs = zip(values, private.tree_leaves(returned), strict=True)
        fixed = {id(tensor) for value, tensor in pairs if value and value.number in program.layouts}
        return dataclasses.replace(step, function=answer)

    steps = list(map(rehearsed, program.steps))
    run = as_function(range(program.arguments), steps, program.result, program.constants)
    compare(run(*arguments), result)
    return all(agreements)


def _tensors_in(tree: Any) -> list[torch.Tensor]:
    return [each for each in private.tree_leaves(tree) if isinstance(each, torch.Tensor)]


def _is_same(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor | bool:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    return ((actual == expected) | (actual.isnan() & expected.isnan())).all()
