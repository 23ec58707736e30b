"""Dividing the tokens of a piece among the ways to attend."""

from typing import NamedTuple

import torch

from ..._native import Spans

# The host's cores take a run with no more pairs of a query and a key, to spare Python's time.
_MOST_HOST_PAIRS = 4096


class Run(NamedTuple):
    """Consecutive tokens of one sequence, and where they start among the packed ones."""

    sequence: int
    first: int
    length: int
    row: int


def runs_within(runs: list[Run], rows: slice) -> list[Run]:
    """Their parts that lie in those rows, counted from the first."""
    found = []
    for run in runs:
        start, stop = max(run.row, rows.start), min(run.row + run.length, rows.stop)
        if start < stop:
            first = run.first + start - run.row
            found.append(Run(run.sequence, first, stop - start, start - rows.start))
    return found


class Starts:
    """Runs that begin their sequences, as one batch. It is padded at the end, where none looks."""

    def __init__(self, runs: list[Run], device: torch.device) -> None:
        self.runs = runs
        self.longest = max(run.length for run in runs)
        starts, lengths = torch.tensor([(r.row, r.length) for r in runs], device="cpu").T[..., None]
        steps = torch.arange(self.longest, device="cpu")
        rows = starts + steps.minimum(lengths - 1)
        real = (steps < lengths).flatten().nonzero()[:, 0]
        self.padded_rows = rows.to(device)
        self.real = real.to(device)  # Among the flattened ones.
        self.rows = rows.flatten()[real].to(device)


class Layout:
    """It is made once for all layers."""

    def __init__(self, runs: list[Run], device: torch.device) -> None:
        self.spans = Spans(runs)
        self.continued: list[Run] = []
        by_size: dict[int, list[Run]] = {}
        on_host: list[Run] = []
        host_rows: list[int] = []
        for run in runs:
            pairs = run.length * (run.first + run.length)
            if run.length == 1 or (run.first and pairs <= _MOST_HOST_PAIRS):
                on_host.append(run._replace(row=len(host_rows)))
                host_rows += range(run.row, run.row + run.length)
            elif run.first:
                self.continued.append(run)
            else:
                by_size.setdefault((run.length - 1).bit_length(), []).append(run)
        self.starts = [Starts(each, device) for each in by_size.values()]
        self.host_spans = Spans(on_host) if on_host else None
        # None if those are all of the rows.
        is_mixed = 0 < len(on_host) < len(runs)
        self.host_rows = torch.tensor(host_rows, device=device) if is_mixed else None
