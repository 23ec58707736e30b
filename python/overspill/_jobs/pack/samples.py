"""Calibration text as tokens: what trains, what is held out, and in which batches."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..._native import FormatError

FEWEST_SAMPLES = 3
_BATCH_TOKENS = 1024


class Sample(NamedTuple):
    tokens: list[int]  # What the decoder is given, with its start token.
    source: list[int] | None = None  # What the encoder is given, if there is one.


class Splits(NamedTuple):
    """Rows of the captured activations."""

    training: range
    tuning: range  # Chooses the rank and threshold.
    test: range  # Only measures.


class Calibration:
    def __init__(self, samples: Sequence[Sample]) -> None:
        # A repeated sample would be both trained on and held out.
        unique = {json.dumps(sample): sample for sample in samples if sample.tokens}
        if len(unique) < FEWEST_SAMPLES:
            raise FormatError(
                f"the calibration text makes {len(unique)} different samples, and packing needs "
                f"{FEWEST_SAMPLES}, so that it can hold some out. Give more text."
            )
        parts: tuple[list[Sample], ...] = [], [], []
        # In the order of their hashes, so that no pattern in the file decides what is held out.
        for index, key in enumerate(sorted(unique, key=_digest)):
            parts[index % 10 if index % 10 < len(parts) else 0].append(unique[key])
        self.batches = [batch for part in parts for batch in _batches(part)]
        self.digest = _digest(json.dumps(self.batches))
        training, tuning, test = (count_tokens(part) for part in parts)
        self.tokens = training + tuning + test
        self.splits = Splits(
            range(training),
            range(training, training + tuning),
            range(training + tuning, self.tokens),
        )


def count_tokens(samples: Sequence[Sample]) -> int:
    return sum(len(sample.tokens) for sample in samples)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _batches(samples: list[Sample]) -> Iterator[list[Sample]]:
    """Of like lengths, since padding costs as much as text."""

    def lengths(sample: Sample) -> tuple[int, int]:
        return len(sample.source or ()), len(sample.tokens)

    def padded_tokens(batch: list[Sample]) -> int:
        return len(batch) * sum(map(max, zip(*map(lengths, batch), strict=True)))

    batch: list[Sample] = []
    for sample in sorted(samples, key=lambda s: (lengths(s)[0] // 16, len(s.tokens))):
        if batch and padded_tokens([*batch, sample]) > _BATCH_TOKENS:
            yield batch
            batch = []
        batch.append(sample)
    yield batch
