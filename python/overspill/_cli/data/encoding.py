"""Turning examples into tokens, and saying which of them count in the loss."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._hf.chat_template import ChatTemplate, Span
from ..._hf.prefix import shared_length
from ..._native import FormatError
from .examples import Conversation, Document, Message, is_answer
from .records import Tally
from .values import is_text

# A token that does not count in the loss is held as its complement, and so is negative.
Marked = NDArray[np.int32]


def unmarked(tokens: Marked) -> Marked:
    return np.where(tokens < 0, ~tokens, tokens)


class Encoder:
    def __init__(self, tokenizer: Any, template: ChatTemplate | None) -> None:
        self._tokenizer = tokenizer
        self._template = template
        start, end = tokenizer.bos_token_id, tokenizer.eos_token_id
        self._before = [start] if tokenizer.encode("a")[:1] == [start] else []
        self._after = [] if end is None else [end]

    def document(self, document: Document) -> Iterator[list[int]]:
        """Its tokens, some at a time. There are none if it is blank."""
        started = False
        for piece in document.pieces:
            yield ([] if started else self._before) + self._encode(piece)
            started = True
        if started:
            yield self._after

    def conversation(self, conversation: Conversation, tally: Tally | None = None) -> Marked:
        """Its tokens, up to the last that counts. There are none if it has no answer."""
        messages = conversation.messages
        answers = [index for index, message in enumerate(messages) if is_answer(message)]
        if not any(messages[i]["content"].strip() or "tool_calls" in messages[i] for i in answers):
            return np.empty(0, np.int32)
        try:
            tokens = self._with_answers_marked(conversation, answers, tally or Tally())
        except FormatError as error:
            raise FormatError(f"{conversation.where}: {error}") from error
        return up_to_last_target(tokens)

    def _with_answers_marked(
        self, conversation: Conversation, answers: list[int], tally: Tally
    ) -> Marked:
        if self._template is not None:
            # Some templates end only a last answer, and what follows it cannot change the loss.
            messages = conversation.messages[: answers[-1] + 1]
            text, spans = self._template.render_with_spans(messages, answers, conversation.tools)
            if not _has_all_of(text, [messages[index] for index in answers]):
                note = "The chat template drops part of an answer, such as reasoning, in {} rows"
                tally.add(note, conversation.where)
            return self._mark(text, spans)
        if conversation.as_plain_text is None:
            raise FormatError(
                "this is a conversation, and the model has no chat template. Use its instruct or "
                "chat release, or put a chat_template.jinja in its folder."
            )
        prompt, completion = conversation.as_plain_text
        text = prompt + completion
        body = self._mark(text, [(len(prompt), len(text))])
        return np.array([*(~token for token in self._before), *body, *self._after], np.int32)

    def _mark(self, text: str, spans: list[Span]) -> Marked:
        """The text is tokenized whole, as it is in use. A token counts if it overlaps a span."""
        if not is_text(text):
            raise FormatError("it holds half of a character (an unpaired \\ud800 to \\udfff)")
        if getattr(self._tokenizer, "is_fast", False):
            encoded = self._tokenizer(
                text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
            )
            tokens = encoded.input_ids
            starts, ends = np.array(encoded.offset_mapping).reshape(-1, 2).T
        else:
            tokens = self._encode(text)
            spans = [
                (self._shared(tokens, text[:a]), self._shared(tokens, text[:b])) for a, b in spans
            ]
            starts = np.arange(len(tokens))
            ends = starts + 1
        counts = np.zeros(len(tokens), bool)
        for start, end in spans:
            counts |= (ends > start) & (starts < end)
        values = np.array(tokens, np.int32)
        return np.where(counts, values, ~values)

    def _shared(self, tokens: list[int], prefix: str) -> int:
        """How many of the tokens lie within `prefix`, for a tokenizer that gives no offsets."""
        return shared_length(tokens, self._encode(prefix))

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _has_all_of(text: str, answers: list[Message]) -> bool:
    """Spaces aside, which templates trim."""
    dense = "".join(text.split())
    parts = (
        each.get(key) for each in answers for key in ("content", "reasoning_content", "thinking")
    )
    return all("".join(part.split()) in dense for part in parts if isinstance(part, str))


def up_to_last_target(tokens: Marked) -> Marked:
    """What follows it cannot change the loss. The first token is never predicted."""
    targets = np.flatnonzero(tokens[1:] >= 0)
    return tokens[: targets[-1] + 2 if len(targets) else 0]
