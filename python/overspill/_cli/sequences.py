"""Turning documents into shuffled batches of tokens."""

import array
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

IGNORED = -100  # The label that transformers leaves out of the loss.
_PIECE_CHARACTERS = 1 << 20  # A tokenizer takes about a hundred bytes for each character given.


class Batch(NamedTuple):
    tokens: torch.Tensor
    labels: torch.Tensor

    @property
    def targets(self) -> int:
        """How many tokens are predicted."""
        return int((self.labels[:, 1:] != IGNORED).sum())


class Encoding(NamedTuple):
    encode: Callable[[str], list[int]]
    before: list[int]  # Around each document.
    after: list[int]

    @staticmethod
    def of_tokenizer(tokenizer: Any) -> "Encoding":
        def encode(text: str) -> list[int]:
            return list(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)

        starts_with_bos = tokenizer("a").input_ids[0] == tokenizer.bos_token_id
        end = tokenizer.eos_token_id
        return Encoding(
            encode,
            [tokenizer.bos_token_id] if starts_with_bos else [],
            [] if end is None else [end],
        )

    @staticmethod
    def of_bytes(vocabulary: int) -> "Encoding":
        return Encoding(lambda text: [byte % vocabulary for byte in text.encode()], [], [])


class Sequences:
    """The documents end to end, cut into rows of equal length. The last row is padded."""

    def __init__(self, documents: Iterable[str], encoding: Encoding, length: int) -> None:
        stream = array.array("i")
        self.empty_documents = 0
        for document in documents:
            if not document.strip():
                self.empty_documents += 1
                continue
            stream.extend(encoding.before)
            for piece in _pieces(document):
                stream.extend(encoding.encode(piece))
            stream.extend(encoding.after)
        # A row of one token predicts nothing.
        self.token_count = len(stream) - (len(stream) % length == 1)
        del stream[self.token_count :]
        stream.extend([IGNORED] * (-len(stream) % length))
        self._rows = (
            torch.frombuffer(stream, dtype=torch.int32).view(-1, length)
            if stream
            else torch.empty(0, length)
        )

    def __len__(self) -> int:
        return len(self._rows)

    def largest_token(self) -> int:
        return int(self._rows.max())

    def steps(self, batch: int, accumulate: int, seed: int) -> Iterator[list[Batch]]:
        """Each step's micro-batches, without end. An epoch's last step may be smaller."""
        generator = torch.Generator().manual_seed(seed)
        for _ in itertools.count():
            for chosen in torch.randperm(len(self), generator=generator).split(batch * accumulate):
                rows = self._rows[chosen].long()
                yield [Batch(labels.clamp(min=0), labels) for labels in rows.split(batch)]


def _pieces(document: str) -> Iterator[str]:
    """Cuts a long document before a space, where tokenizers start a new word anyway."""
    start = 0
    while start < len(document):
        end = document.find(" ", start + _PIECE_CHARACTERS, start + 2 * _PIECE_CHARACTERS)
        end = start + 2 * _PIECE_CHARACTERS if end < 0 else end
        yield document[start:end]
        start = end
