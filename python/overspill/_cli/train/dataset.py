"""From `--data` and `--eval-data` to the rows that are trained and evaluated on."""

import heapq
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..._hf.causality import sees_later_tokens
from ..._hf.packing import keeps_sequences_apart
from ..._native import Error, FormatError
from ..console import counting, say
from ..data.corpus import Corpus, Lengths
from ..data.encoding import Encoder, Marked, unmarked
from ..data.examples import Conversation, Example
from ..data.files import read_examples
from ..data.records import Tally
from ..data.rows import Rows, split
from ..data.size import SizeEstimate
from ..language_model import LanguageModel
from . import folder
from .settings import TrainSettings

# Without --seq. A text can be split anywhere, but a conversation that is cut loses its end.
_DEFAULT_LENGTHS = Lengths(document=512, conversation=2048)
_EXAMPLES_TRIED_FIRST = 20
_SHOWN_CHARACTERS = 300  # Of each stretch of the example that is shown.
_SHOWN_STRETCHES = 8


class Dataset(NamedTuple):
    training: Rows
    evaluation: Rows | None
    has_answers: bool


class DataFiles:
    """Reading is quick and tokenizing is not, so that waits until all else is known to work."""

    def __init__(self, settings: TrainSettings, source: LanguageModel) -> None:
        self._settings = settings
        self._source = source
        self._encoder = Encoder(source.tokenizer, source.template)
        self._limits = _limits(settings, source.context)
        self._size = self._check(settings.data_files)
        others = settings.evaluation
        self._evaluation_size = self._check(others) if isinstance(others, list) else self._size

    def prepare(self, model: Any) -> Dataset:
        settings, evaluation = self._settings, self._settings.evaluation
        corpus = self._tokenize(settings.data_files, self._size)
        _show(corpus.sample, self._source.tokenizer)
        tokens = torch.from_numpy(unmarked(corpus.sample)).to(model.device, torch.long)
        width = settings.seq or max(self._limits.document, corpus.longest)
        packed = settings.packing and len(corpus) > 1 and _can_pack(model, corpus, tokens, width)
        # A model that passes the trial for packing has the masks of a causal one.
        if not packed and sees_later_tokens(model, tokens):
            raise Error(
                f"{settings.model} ({self._source.config.model_type}) is not causal: its "
                "predictions see later tokens, so its loss would mean nothing. Choose a causal "
                "language model, or use overspill.load from Python."
            )

        def rows(of: Corpus, count: int = 0, held_out: bool = False) -> Rows:
            extents = split(of, count, settings.seed, held_out=held_out)
            return Rows(of, extents, width, packed, settings.seed)

        if not isinstance(evaluation, float):
            others = (
                None
                if evaluation is None
                else rows(self._tokenize(evaluation, self._evaluation_size))
            )
            return Dataset(rows(corpus), others, corpus.has_answers)
        count = max(1, round(evaluation * len(corpus)))
        if count == len(corpus):
            raise FormatError(
                f"--eval-data {evaluation:g} would leave nothing of --data to train "
                "on. Give more data, or a smaller fraction."
            )
        say(f"Held out {count:,} of {len(corpus):,} sequences for evaluation.")
        return Dataset(rows(corpus, count), rows(corpus, count, True), corpus.has_answers)

    def estimate_rows(self) -> tuple[int, int]:
        """How many there will be to train on, and how wide."""
        settings, size = self._settings, self._size
        longest = min(size.longest_conversation, self._limits.conversation)
        width = settings.seq or max(self._limits.document, longest)
        count = max(math.ceil(size.tokens / width), 1 if settings.packing else size.examples)
        held_out = settings.evaluation if isinstance(settings.evaluation, float) else 0
        width = min(width, max(longest, math.ceil(size.tokens / count), 2))
        return math.ceil(count * (1 - held_out)), width

    def _check(self, paths: list[Path]) -> SizeEstimate:
        """Raises for whatever is wrong with the file."""
        size = SizeEstimate(self._encoder)
        for example in self._read(paths, Tally()):
            size.examples += 1
            if not isinstance(example, Conversation):
                for piece in example.pieces:
                    size.add_text(piece)
            elif size.examples <= _EXAMPLES_TRIED_FIRST or not size.tokens:
                size.add_conversation(len(self._encoder.conversation(example)))
            else:
                size.add_conversation(None)
        if not size.tokens:
            raise FormatError(f"{paths[0]} has no text to train on: it is empty, or has no answers")
        return size

    def _read(self, paths: list[Path], tally: Tally) -> Iterator[Example]:
        for path in paths:
            yield from read_examples(path, self._settings.text_field, tally)

    def _tokenize(self, paths: list[Path], size: SizeEstimate) -> Corpus:
        tally, where = Tally(), folder.existing_part(self._settings.out)
        examples = self._read(paths, tally)
        with counting(examples, size.examples, "rows tokenized") as counted:
            corpus = Corpus(counted, self._encoder, self._limits, where, tally)
        for line in tally:
            say(line)
        if len(corpus) == 0:
            raise FormatError(f"{paths[0]} has no text to train on: every row was left out")
        self._source.check_token(corpus.largest_token)
        return corpus


def _limits(settings: TrainSettings, context: int | None) -> Lengths:
    if settings.seq is None:
        return Lengths(*(min(length, context or length) for length in _DEFAULT_LENGTHS))
    if context and context < settings.seq:
        raise Error(f"--seq is {settings.seq}, but {settings.model} takes at most {context} tokens")
    return Lengths(settings.seq, settings.seq)


def _can_pack(model: Any, corpus: Corpus, tokens: torch.Tensor, width: int) -> bool:
    """The trial costs passes over the weights, which are wasted if no two sequences fit a row."""
    lengths = (stop - start for start, stop in corpus.extents())
    if sum(heapq.nsmallest(2, lengths)) > width:
        return False
    if keeps_sequences_apart(model, tokens, width):
        return True
    say("This model would not keep packed examples apart, so each gets a padded row of its own.")
    return False


def _show(sample: Marked, tokenizer: Any) -> None:
    parts = []
    for counts, stretch in itertools.groupby(sample.tolist(), lambda token: token >= 0):
        text = tokenizer.decode([max(token, ~token) for token in stretch])
        if len(text) > _SHOWN_CHARACTERS:
            text = f"{text[: _SHOWN_CHARACTERS // 2]} … {text[-_SHOWN_CHARACTERS // 2 :]}"
        parts.append(f"⟦{text}⟧" if counts else text)
    text = "".join(parts[:_SHOWN_STRETCHES]) + " …" * (len(parts) > _SHOWN_STRETCHES)
    text = "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)
    say("The first example. The loss covers what is in ⟦ ⟧:\n    " + text.replace("\n", "\n    "))
