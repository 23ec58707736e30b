"""Choosing which of a step's micro-batches to run as one, so that they share a pass's transfers."""

import traceback
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

_Result = TypeVar("_Result")

# Beyond these, compute outweighs the transfers, and a larger batch would be no faster.
MOST_TOKENS = {"cuda": 65536, "cpu": 4096}
# As a fraction of those: the padding that costs about as much as the transfers of one more pass.
_MOST_PADDING = 1 / 16


def join(
    shapes: Sequence[Sequence[int]], fits: Callable[[int, int], bool], device_type: str
) -> list[list[int]]:
    """Groups the micro-batches' numbers. A shape is rows and width, and `fits` is given one."""
    groups: list[list[int]] = []
    most, rows, width = MOST_TOKENS[device_type], 0, 0
    for number in sorted(range(len(shapes)), key=lambda each: -shapes[each][1]):
        own_rows, own_width = shapes[number]
        if (
            groups
            and (rows + own_rows) * width <= most
            and own_rows * (width - own_width) <= most * _MOST_PADDING
            and fits(rows + own_rows, width)
        ):
            groups[-1].append(number)
            rows += own_rows
        else:
            groups.append([number])
            rows, width = own_rows, own_width
    return sorted(map(sorted, groups))


def run_joined(
    groups: list[list[int]], run: Callable[[list[list[int]]], _Result], undo: Callable[[], None]
) -> _Result:
    """`run(groups)`. If memory runs out, it calls `undo`, and runs the micro-batches apart."""
    apart = sorted([number] for group in groups for number in group)
    try:
        return run(groups)
    except torch.OutOfMemoryError as error:
        if groups == apart:
            raise
        traceback.clear_frames(error.__traceback__)  # They hold the activations.
    undo()
    return run(apart)
