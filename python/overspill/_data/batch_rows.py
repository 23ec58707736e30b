"""Laying a corpus's sequences out in rows, and the order in which training takes those."""

import bisect
import hashlib
import itertools
import random
from collections.abc import Iterable, Iterator

import numpy as np

from .corpus import Corpus, Span
from .disk_array import DiskArray
from .encoding import Marked

BatchRow = list[Marked]
_PACKED_AT_A_TIME = 4096


class BatchRows:
    """Sequences, several to a row of `width` tokens if `packed`. A longer one is alone."""

    def __init__(
        self, corpus: Corpus, spans: Iterable[Span], width: int, packed: bool, seed: int
    ) -> None:
        self.token_count = 0
        self.sequence_count = 0
        self.widest = 0
        self._corpus = corpus
        self._bounds = DiskArray(corpus.folder, np.int64)  # Each sequence's start and stop.
        self._row_starts = DiskArray(corpus.folder, np.int64)  # Into `_bounds`.
        self._row_starts.extend([0])
        digest = hashlib.sha256(corpus.fingerprint.encode())
        for row in _pack(spans, width, seed) if packed else ([each] for each in spans):
            self._bounds.extend(row)
            self._row_starts.extend([len(self._bounds)])
            # Stored runs hold the digest of this very text.
            text = ", ".join(f"Extent(start={start}, stop={stop})" for start, stop in row)
            digest.update(f"[{text}]".encode())
            tokens = sum(stop - start for start, stop in row)
            self.token_count += tokens
            self.sequence_count += len(row)
            self.widest = max(self.widest, tokens)
        self._bounds.flush()
        self._row_starts.flush()
        # Rows with the same fingerprint have the same tokens, masks and layout.
        self.fingerprint = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._row_starts) - 1

    def __getitem__(self, index: int) -> BatchRow:
        bounds = self._bounds.read(*self._row_starts.read(index, index + 2).tolist())
        return [self._corpus.read(Span(*pair)) for pair in bounds.reshape(-1, 2).tolist()]

    def in_order(self, size: int) -> Iterator[list[BatchRow]]:
        for start in range(0, len(self), size):
            yield [self[index] for index in range(start, min(start + size, len(self)))]

    def shuffled(self, size: int, seed: int, position: int = 0) -> Iterator[list[BatchRow]]:
        """Groups of `size` without end, after the first `position` rows.

        Each epoch has an order of its own, and its last group may be smaller.
        """
        first_epoch, skipped = divmod(position, len(self))
        for epoch in itertools.count(first_epoch):
            order = np.arange(len(self), dtype=np.min_scalar_type(len(self)))
            # NumPy promises that this generator's numbers never change.
            np.random.RandomState([*divmod(seed, 2**32), epoch]).shuffle(order)
            for start in range(skipped, len(self), size):
                yield [self[index] for index in order[start : start + size].tolist()]
            skipped = 0


def split(corpus: Corpus, count: int, seed: int, *, held_out: bool) -> Iterator[Span]:
    """The sequences of exactly `count` groups chosen at random, or of all the others."""
    chance = random.Random(seed)
    for left, group in zip(range(corpus.group_count, 0, -1), corpus.groups(), strict=True):
        chosen = chance.random() * left < count
        count -= chosen
        if chosen == held_out:
            yield from group


def _pack(spans: Iterable[Span], width: int, seed: int) -> Iterator[list[Span]]:
    """Puts each sequence, in a random order, in the fullest row that has room for it."""
    chance, source = random.Random(seed), iter(spans)
    while window := list(itertools.islice(source, _PACKED_AT_A_TIME)):
        chance.shuffle(window)
        rows: list[list[Span]] = []
        spaces: list[tuple[int, int]] = []  # Free tokens and the row's index, sorted.
        for span in window:
            length = span.stop - span.start
            at = bisect.bisect_left(spaces, (length, 0))
            free, index = spaces.pop(at) if at < len(spaces) else (width, len(rows))
            if index == len(rows):
                rows.append([])
            rows[index].append(span)
            bisect.insort(spaces, (free - length, index))
        yield from rows
