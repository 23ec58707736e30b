"""How a chat template sets a model's reasoning apart from its answer.

Most models come with no `response_template`, so the marks are found by rendering a message whose
reasoning and answer are known.
"""

import dataclasses
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from ..._native import FormatError
from .chat_template import ChatTemplate
from .message_form import REASONING_FIELDS

# For templates that never write reasoning, and at most remove it.
_COMMON_MARKS = (
    ("<think>", "</think>"),
    ("<|channel>thought", "<channel|>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
)
_MARK = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_QUESTION = [{"role": "user", "content": "?"}]
_THOUGHT, _ANSWER = "\ue000thought\ue001", "\ue000answer\ue001"


class SplitReply(NamedTuple):
    reasoning: str
    answer: str


@dataclasses.dataclass(frozen=True)
class Marks:
    """A reply is `opening`, reasoning, `closing`, `header` and the answer.

    With a header, it is a series of blocks, as in gpt-oss: each has a header of its own that says
    what it is, and ends in `closing`.
    """

    opening: str
    closing: str
    header: str = ""
    field: str | None = None  # Of a message, if the template writes reasoning back.

    def split(self, text: str, is_whole: bool) -> SplitReply:
        """Until the text is whole, what may be the start of a mark is left out."""
        if not is_whole:
            starts = (self.closing[:length] for length in range(len(self.closing) - 1, 0, -1))
            text = text.removesuffix(next(filter(text.endswith, starts), ""))
        if self.header:
            return self._split_blocks(text, is_whole)
        start = text.lstrip()
        if start.startswith(self.opening):
            reasoning, _, answer = start.removeprefix(self.opening).partition(self.closing)
            return SplitReply(reasoning.strip(), answer.lstrip())
        return SplitReply("", text if is_whole or not self.opening.startswith(start) else "")

    def _split_blocks(self, text: str, is_whole: bool) -> SplitReply:
        ends = [(_MARK.findall(each) or [each])[-1] for each in (self.opening, self.header)]
        header_end = re.compile("|".join(map(re.escape, ends)))
        label = self.opening.removesuffix(ends[0]) or self.opening
        thoughts: list[str] = []
        answers: list[str] = []
        for index, block in enumerate(text.split(self.closing)):
            if found := header_end.search(block):
                is_thought = label in block[: found.end()]
                (thoughts if is_thought else answers).append(block[found.end() :].strip())
            elif index == 0 and is_whole and not self._begins_a_header(block.strip()):
                answers.append(block)  # The model ignores its format.
        return SplitReply(*("\n\n".join(filter(None, each)) for each in (thoughts, answers)))

    def _begins_a_header(self, text: str) -> bool:
        return self.opening.startswith(text) or text in self.header


def find_marks(template: ChatTemplate, source: str, added_tokens: Collection[str]) -> Marks | None:
    """`source` is the template's own text. None if the model shows no sign of reasoning."""
    for field in REASONING_FIELDS:
        if marks := _rendered_marks(template, field):
            return marks
    for pair in _COMMON_MARKS:
        if any(mark in source or mark in added_tokens for mark in pair):
            return Marks(*pair)
    return None


def _rendered_marks(template: ChatTemplate, field: str) -> Marks | None:
    message: dict[str, Any] = {"role": "assistant", "content": _ANSWER, field: _THOUGHT}
    try:
        prompt = template.render(_QUESTION, prompt=True)
        before, _, after = template.render([*_QUESTION, message]).partition(_THOUGHT)
    except FormatError:
        return None
    between, has_answer, _ = after.partition(_ANSWER)
    closing, marks_before = _MARK.search(between), list(_MARK.finditer(before))
    if not (has_answer and closing and marks_before):
        return None
    header = between[closing.end() :].strip()
    opening = before[len(prompt) :].strip() if before.startswith(prompt) else ""
    # Otherwise the prompt has opened the reasoning itself, or skipped it.
    opening = opening or before[marks_before[-1].start() :].strip()
    return Marks(opening, closing[0], header if _MARK.search(header) else "", field)
