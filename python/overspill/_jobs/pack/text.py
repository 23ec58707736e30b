"""Turning calibration files into samples like those that the model meets as it decodes."""

import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import transformers

from ..._base.console import say
from ..._data.encoding import Encoder, unmarked
from ..._data.examples import Conversation, Document, Example, is_answer
from ..._data.file_rows import Tally
from ..._data.files import read_examples
from ..._data.paths import summary
from ..._data.settings import FieldSettings
from ..._models.chat.chat_template import ChatTemplate
from ..._native import FormatError
from ..tokenizer import load_tokenizer
from .samples import FEWEST_SAMPLES, Sample, count_tokens

_LONGEST = 512
_FILES_AT_A_TIME = 128
_PASSAGE = 128  # Of plain text, for an encoder and decoder.
_SPAN, _GAP = 3, 9  # The mean tokens in a blank, and between two.


def read_samples(
    model: str, config: Any, paths: list[Path], fields: FieldSettings, most_tokens: int
) -> list[Sample]:
    vocabulary = config.get_text_config(decoder=True).vocab_size
    tokenizer, tally = load_tokenizer(model, vocabulary, may_be_absent=False), Tally()
    sampler = _Sampler(tokenizer, config, _start_token(model, config), most_tokens)
    samples = sampler.samples([read_examples([path], fields, tally) for path in paths])
    for note in tally:
        say(note)
    if len(set(map(str, samples))) < FEWEST_SAMPLES:
        raise FormatError(
            f"{summary(paths)} has too little text: {count_tokens(samples):,} tokens, of which "
            "none can be held out. Give some thousands, in passages that differ."
        )
    if max(max(sample.tokens + (sample.source or [])) for sample in samples) >= vocabulary:
        raise FormatError(f"the tokenizer of {model} has tokens beyond the model's vocabulary")
    return samples


def _start_token(model: str, config: Any) -> int | None:
    if not config.is_encoder_decoder:
        return None
    try:
        generation = transformers.GenerationConfig.from_pretrained(model)
    except OSError:
        generation = config
    for name in ("decoder_start_token_id", "bos_token_id"):
        for holder in (generation, config):
            if isinstance(token := getattr(holder, name, None), int):
                return token
    raise FormatError(f"the config of {model} has no decoder_start_token_id")


class _Sampler:
    def __init__(self, tokenizer: Any, config: Any, start_token: int | None, most: int) -> None:
        """`start_token` is that of the decoder of a model that also has an encoder."""
        self._tokenizer = tokenizer
        self._start = start_token
        self._most = most
        context = getattr(config.get_text_config(decoder=True), "max_position_embeddings", None)
        self._longest = min(_LONGEST, context or _LONGEST)
        # However few tokens are asked for, some samples must be left to hold out.
        self._written = max(4, min(self._longest, most // 20))
        self._end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        known = tokenizer.get_vocab()
        names = (f"<extra_id_{index}>" for index in itertools.count())
        self._sentinels = [known[name] for name in itertools.takewhile(known.__contains__, names)]
        self._random = random.Random(0)
        self._fills_blanks = itertools.cycle([False, bool(self._sentinels)])
        template = ChatTemplate(tokenizer, self._end) if tokenizer.chat_template else None
        self._encoder = Encoder(tokenizer, template)

    def samples(self, files: Iterable[Iterable[Example]]) -> list[Sample]:
        """The first of each file in turn, up to the most tokens."""
        taken, left = [], self._most
        sources = [itertools.chain.from_iterable(map(self._samples_of, each)) for each in files]
        for sample in _interleaved(sources):
            taken.append(sample._replace(tokens=sample.tokens[:left]))
            if (left := left - len(sample.tokens)) <= 0:
                break
        return taken

    def _samples_of(self, example: Example) -> Iterator[Sample]:
        if self._start is None:
            return self._causal(example)
        if isinstance(example, Conversation):
            return self._answers(example)
        return self._passages(example)

    def _causal(self, example: Example) -> Iterator[Sample]:
        if isinstance(example, Document):
            pieces: Iterable[list[int]] = self._encoder.document(example)
        else:
            pieces = [unmarked(each).tolist() for each in self._encoder.conversation(example)[-1:]]
        # A first position draws the attention, and in use it always holds the start token.
        opening = self._encoder.opening
        for row in _rows(pieces, self._written - len(opening)):
            yield Sample(row if row[: len(opening)] == opening else opening + row)

    def _answers(self, conversation: Conversation) -> Iterator[Sample]:
        texts = [message["content"] for message in conversation.messages]
        for index, message in enumerate(conversation.messages):
            if is_answer(message) and texts[index].strip():
                prompt = self._encode("\n".join(texts[:index]))
                yield self._pair(prompt, self._encode(texts[index])[: self._written - 1])

    def _passages(self, document: Document) -> Iterator[Sample]:
        """In turn, a passage is continued from its first third, and has its blanks filled."""
        for passage in _rows(map(self._encode, document.pieces), min(_PASSAGE, self._written)):
            if next(self._fills_blanks):
                yield self._with_blanks(passage)
            else:
                yield self._pair(passage[: len(passage) // 3], passage[len(passage) // 3 :])

    def _with_blanks(self, passage: list[int]) -> Sample:
        source, target = [], []
        for sentinel in self._sentinels:
            gap, span = (self._random.randrange(1, 2 * mean) for mean in (_GAP, _SPAN))
            if len(passage) <= gap:
                break
            source += [*passage[:gap], sentinel]
            target += [sentinel, *passage[gap : gap + span]]
            passage = passage[gap + span :]
        return self._pair(source + passage, target)

    def _pair(self, source: list[int], target: list[int]) -> Sample:
        assert self._start is not None
        source = source[: self._longest - 1] + (self._end or [self._start])
        return Sample([self._start, *target][: self._longest], source)

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _interleaved(sources: Sequence[Iterator[Sample]]) -> Iterator[Sample]:
    """A few at a time, since each holds a file open."""
    for first in range(0, len(sources), _FILES_AT_A_TIME):
        for one_of_each in itertools.zip_longest(*sources[first : first + _FILES_AT_A_TIME]):
            yield from filter(None, one_of_each)


def _rows(pieces: Iterable[list[int]], length: int) -> Iterator[list[int]]:
    tokens = itertools.chain.from_iterable(pieces)
    while row := list(itertools.islice(tokens, length)):
        yield row
