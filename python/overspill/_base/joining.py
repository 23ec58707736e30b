"""Choosing which of a step's micro-batches to run as one, so that they share a pass's transfers."""

from collections.abc import Callable, Sequence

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
