"""Estimating how many tokens a file holds, from its first examples."""

import math
from collections.abc import Iterable

from .encoding import Encoder
from .examples import Document

_SAMPLE_CHARACTERS = 1 << 15


class SizeEstimate:
    def __init__(self, encoder: Encoder) -> None:
        self.examples = 0
        self.longest_conversation = 0
        self._most_characters = 0  # In one text.
        self._encoder = encoder
        self._text = _Sampled()
        self._conversations = _Sampled()

    @property
    def tokens(self) -> float:
        return self._text.tokens + self._conversations.tokens

    @property
    def longest_text(self) -> int:
        return math.ceil(self._text.tokens * self._most_characters / max(self._text.units, 1))

    def add_text(self, pieces: Iterable[str]) -> None:
        before = self._text.units
        for piece in pieces:
            self._add_piece(piece)
        self._most_characters = max(self._most_characters, self._text.units - before)

    def _add_piece(self, piece: str) -> None:
        self._text.units += len(piece)
        if sample := piece[: _SAMPLE_CHARACTERS - self._text.sampled_units]:
            self._text.sampled_units += len(sample)
            self._text.sampled_tokens += sum(
                map(len, self._encoder.document(Document("", [sample])))
            )

    def add_conversation(self, lengths: list[int] | None) -> None:
        """Those of its sequences, or None if it was not tokenized."""
        self._conversations.units += 1
        if lengths is not None:
            self._conversations.sampled_units += 1
            self._conversations.sampled_tokens += sum(lengths)
            self.longest_conversation = max([self.longest_conversation, *lengths])


class _Sampled:
    units = sampled_units = sampled_tokens = 0

    @property
    def tokens(self) -> float:
        return self.units * self.sampled_tokens / max(self.sampled_units, 1)
