"""Examples, tokenized and cut into sequences that fit a row, on disk."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .._native import FormatError
from .disk_array import DiskArray
from .encoding import Encoder, Marked, unmarked, up_to_last_target
from .examples import Conversation, Document, Example
from .file_rows import Tally

_LENGTHS_AT_A_TIME = 4096


class Lengths(NamedTuple):
    """The most tokens in one sequence."""

    document: int
    conversation: int
    may_cut: bool = True  # Otherwise a longer conversation is an error.

    def check(self, sequences: list[Marked], where: str) -> None:
        longest = max(map(len, sequences), default=0)
        if longest > self.conversation and not self.may_cut:
            raise FormatError(
                f"{where}: this conversation has {longest:,} tokens, and the model takes at most "
                f"{self.conversation:,}. Shorten or remove it, or pass --seq {self.conversation} "
                "to cut the end off such rows."
            )


class Span(NamedTuple):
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
        self.targets: set[int] = set()  # The tokens that count in the loss somewhere.
        self.group_count = 0
        self.has_answers = False
        self.sample: list[Marked] = []  # The first conversation, or else the first sequence.
        self._encoder, self._limits, self._tally = encoder, limits, tally
        self._tokens = DiskArray(folder, np.int32)
        self._lengths = DiskArray(folder, np.int32)  # Negative for all but the last of a group.
        self._hash = hashlib.sha256()
        for example in examples:
            if isinstance(example, Document):
                self._add_document(example)
            else:
                self._add_conversation(example)
        self._tokens.flush()
        self._lengths.flush()

    def __len__(self) -> int:
        return len(self._lengths)

    @property
    def fingerprint(self) -> str:
        return self._hash.hexdigest()

    def groups(self) -> Iterator[list[Span]]:
        """All the sequences of one conversation, or one of a text."""
        start, group = 0, []
        for first in range(0, len(self), _LENGTHS_AT_A_TIME):
            for length in self._lengths.read(first, first + _LENGTHS_AT_A_TIME).tolist():
                group.append(Span(start, start + abs(length)))
                start += abs(length)
                if length > 0:
                    yield group
                    group = []

    def spans(self) -> Iterator[Span]:
        return (span for group in self.groups() for span in group)

    def read(self, span: Span) -> Marked:
        return self._tokens.read(*span)

    def _add_document(self, document: Document) -> None:
        limit, opening = self._limits.document, self._encoder.opening
        # In use, a model always sees its start token first.
        again = opening if len(opening) + 1 < limit else []
        sequence: list[int] = []
        count = last = 0  # Of the sequences that are full, and the last token in them.
        for part in self._encoder.document(document):
            at = 0
            while at < len(part):
                sequence = sequence or (again.copy() if count else [])
                room = limit - len(sequence)
                sequence += part[at : at + room]
                at += room
                if len(sequence) == limit:
                    self._add([np.array(sequence, np.int32)])
                    count, last, sequence = count + 1, sequence[-1], []
        if count and len(sequence) == len(again) + 1:
            sequence.insert(-1, ~last)  # Or the end token would follow nothing.
        if len(sequence) > 1:
            self._add([np.array(sequence, np.int32)])
            count += 1
        if count == 0:
            self._tally.add("Left out {} rows whose text is empty, or one token", document.where)
        elif count > 1:
            self._tally.add(f"Split {{}} texts into sequences of {limit:,} tokens", document.where)

    def _add_conversation(self, conversation: Conversation) -> None:
        limit, where, tally = self._limits.conversation, conversation.where, self._tally
        whole = self._encoder.conversation(conversation)
        self._limits.check(whole, where)
        kept = [part for each in whole if len(part := up_to_last_target(each[:limit]))]
        if not whole:
            tally.add("Left out {} rows that have no answer", where)
        elif not kept:
            tally.add(f"Left out {{}} rows with no answer within --seq, {limit:,} tokens", where)
        else:
            if max(map(len, whole)) > limit:
                tally.add(f"Cut the end off {{}} rows longer than --seq, {limit:,} tokens", where)
            if len(kept) > 1:
                note = "Made several sequences of {} conversations, to give each answer its prompt"
                tally.add(note, where)
            if self._encoder.leaves_out_tools(conversation):
                tally.add("The prompts of {} rows lack their tools, as they will in use", where)
            if not self.has_answers:
                self.sample, self.has_answers = kept, True
            self._add(kept)

    def _add(self, group: list[Marked]) -> None:
        self.sample = self.sample or group
        self.group_count += 1
        self._lengths.extend([*(-len(tokens) for tokens in group[:-1]), len(group[-1])])
        for tokens in group:
            self._tokens.extend(tokens)
            self._hash.update(len(tokens).to_bytes(4, "little") + tokens.tobytes())
            self.targets.update(tokens[1:][tokens[1:] >= 0].tolist())
            self.longest = max(self.longest, len(tokens))
            self.largest_token = max(self.largest_token, int(unmarked(tokens).max()))
