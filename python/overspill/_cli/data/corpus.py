"""A data file, tokenized and cut into sequences that fit a row, on disk."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .disk_array import DiskArray
from .encoding import Encoder, Marked, unmarked, up_to_last_target
from .examples import Conversation, Document, Example
from .records import Tally

_LENGTHS_AT_A_TIME = 4096


class Lengths(NamedTuple):
    """The most tokens in one sequence."""

    document: int
    conversation: int


class Extent(NamedTuple):
    """Where a sequence is among the corpus's tokens."""

    start: int
    stop: int


class Corpus:
    def __init__(
        self,
        examples: Iterable[Example],
        encoder: Encoder,
        limits: Lengths,
        folder: Path,
        tally: Tally,
    ) -> None:
        self.folder = folder
        self.longest = 0
        self.largest_token = 0
        self.has_answers = False
        self.sample = np.empty(0, np.int32)  # The first conversation, or else the first sequence.
        self._tokens = DiskArray(folder, np.int32)
        self._lengths = DiskArray(folder, np.int32)
        self._hash = hashlib.sha256()
        for example in examples:
            if isinstance(example, Document):
                self._add_document(encoder.document(example), example, limits.document, tally)
            else:
                tokens = encoder.conversation(example, tally)
                self._add_conversation(tokens, example, limits.conversation, tally)

    def __len__(self) -> int:
        return len(self._lengths)

    @property
    def fingerprint(self) -> str:
        return self._hash.hexdigest()

    def extents(self) -> Iterator[Extent]:
        start = 0
        for first in range(0, len(self), _LENGTHS_AT_A_TIME):
            for length in self._lengths.read(first, first + _LENGTHS_AT_A_TIME).tolist():
                yield Extent(start, start + length)
                start += length

    def read(self, extent: Extent) -> Marked:
        return self._tokens.read(*extent)

    def _add_document(
        self, parts: Iterable[list[int]], document: Document, limit: int, tally: Tally
    ) -> None:
        rest: list[int] = []
        count = 0
        for part in parts:
            rest += part
            count += len(part)
            whole = len(rest) - len(rest) % limit
            for start in range(0, whole, limit):
                self._add(np.array(rest[start : start + limit], np.int32))
            del rest[:whole]
        # One token alone predicts nothing.
        if len(rest) > 1:
            self._add(np.array(rest, np.int32))
        if count < 2:
            tally.add("Left out {} rows whose text is empty, or one token", document.where)
        elif count > limit:
            tally.add(f"Split {{}} texts into sequences of {limit:,} tokens", document.where)

    def _add_conversation(
        self, tokens: Marked, conversation: Conversation, limit: int, tally: Tally
    ) -> None:
        kept, where = up_to_last_target(tokens[:limit]), conversation.where
        if len(tokens) == 0:
            tally.add("Left out {} rows that have no answer", where)
        elif len(kept) == 0:
            tally.add(f"Left out {{}} rows with no answer within --seq, {limit:,} tokens", where)
        else:
            if len(kept) < len(tokens):
                tally.add(f"Cut the end off {{}} rows longer than --seq, {limit:,} tokens", where)
            if not self.has_answers:
                self.sample, self.has_answers = kept, True
            self._add(kept)

    def _add(self, tokens: Marked) -> None:
        if len(self) == 0:
            self.sample = tokens
        self._tokens.extend(tokens)
        self._lengths.extend([len(tokens)])
        self._hash.update(len(tokens).to_bytes(4, "little") + tokens.tobytes())
        self.longest = max(self.longest, len(tokens))
        self.largest_token = max(self.largest_token, int(unmarked(tokens).max()))
