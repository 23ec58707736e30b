"""Cutting a step's rows into passes, each of as many micro-batches as there is memory for."""

from collections.abc import Callable, Sequence

from ..._base.console import say
from ..._base.joining import join, run_joined
from ..._data.batch_rows import BatchRow
from ..._data.batches import Batch, collate
from ..._models.rope import frequencies_at
from .job import Job
from .progress import Progress


class Passes:
    def __init__(self, job: Job, progress: Progress) -> None:
        self._job = job
        self._batch = progress.batch
        self._progress = progress

    def run(
        self, rows: Sequence[BatchRow], find_gradients: Callable[[list[Batch]], float]
    ) -> float:
        """Returns the loss."""
        parts = [rows[at : at + self._batch] for at in range(0, len(rows), self._batch)]
        shapes = [(len(part), max(sum(map(len, row)) for row in part)) for part in parts]

        def run(groups: list[list[int]]) -> float:
            return find_gradients([collate([row for i in g for row in parts[i]]) for g in groups])

        groups = join(shapes, self._may_join, self._job.model.device.type)
        return run_joined(groups, run, self._stop_joining)

    def _stop_joining(self) -> None:
        say("Memory ran out with several micro-batches in one pass, so they now run one by one.")
        self._progress.joined = 1
        self._job.optimizer.zero_grad()

    def _may_join(self, rows: int, width: int) -> bool:
        """Dynamic RoPE would give all the rows the frequencies of the widest."""
        is_fixed = frequencies_at(self._job.model.config.get_text_config(), width) is not None
        return is_fixed and rows <= self._batch * self._progress.joined
