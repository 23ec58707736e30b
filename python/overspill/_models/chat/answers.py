"""For one answer: the prompt that the model sees in use, and what it must then write.

Few templates mark their answers, and many render a turn differently once another follows. So each
answer is rendered as the last of its conversation, and compared with the prompt for its history.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..._native import FormatError
from .chat_template import ChatTemplate
from .message_form import INLINE_THOUGHT, MARKER, REASONING_FIELDS, Message, Messages, reasoning_of

_THOUGHT = r"[\w:]{0,20}(?:think|thought|reason)\w{0,20}[>\]▷]"
_OPENS_THOUGHT = re.compile(rf"([<\[◁])({_THOUGHT})(\s*)$", re.IGNORECASE)
_CLOSES_THOUGHT = re.compile(rf"[<\[◁]/{_THOUGHT}", re.IGNORECASE)
_THOUGHT_TAGS = re.compile(rf"(?:[<\[◁]/?{_THOUGHT}\s*){{1,2}}$", re.IGNORECASE)
_TAG_OR_CHARACTER = re.compile(r"<[^<>\s]{1,40}>|\[[^\[\]\s]{1,40}\]|.", re.DOTALL)
_BOUNDARY = MARKER.swapcase()  # The answer may hold the marker itself.
_NEAR_END = 200  # Characters of a prompt that can belong to the opening of its answer.


class Answer(NamedTuple):
    prompt: str
    text: str
    stop: str  # The token that follows the text.


class AnswerFinder:
    """Its errors call the answer "it"."""

    def __init__(
        self, template: ChatTemplate, tools: Any, variables: Mapping[str, Any] | None
    ) -> None:
        self._template = template
        self._tools = tools
        self._variables = variables

    def render(self, messages: Messages, prompt: bool = False) -> str:
        return self._template.render(
            messages, self._tools, prompt=prompt, variables=self._variables
        )

    def find(self, history: Messages, answer: Message) -> Answer:
        prompt = self.render(history, prompt=True) if history else self._opening()
        turn = self._turn(history, prompt, answer)
        inline = None if reasoning_of(answer) else INLINE_THOUGHT.match(answer["content"])
        if inline and _closings(turn) > _closings(answer["content"]):
            # The template looks for reasoning only in its field, and has added an empty thought.
            apart = {"reasoning_content": inline[1].strip(), "content": inline[2].lstrip()}
            found = self.find(history, answer | apart)
            if not holds(found.text, inline[1]):
                raise _thinking_is_off()
            return found
        tags = _THOUGHT_TAGS.search(prompt[-_NEAR_END:])
        prefilled = tags[0] if tags else ""
        opened = _OPENS_THOUGHT.search(prefilled)
        if not holds(prefilled + turn, answer["content"]):
            turn = self._with_content_as_given(history, prompt, answer, bool(opened))
        if opened:
            turn = _within_thought(turn, opened, reasoning_of(answer))
        elif prefilled and (reasoning_of(answer) or _CLOSES_THOUGHT.search(turn)):
            raise _thinking_is_off()
        closed = self._template.endings.close(turn, bool(answer.get("tool_calls")))
        if closed is None:
            raise FormatError(
                "neither the model's chat template nor its tokenizer has a token to end it with. "
                "Give the tokenizer an eos_token."
            )
        return Answer(prompt, *closed)

    def _opening(self) -> str:
        """The prompt for a conversation that the model starts. transformers renders none."""
        return self.render([{"role": "assistant", "content": MARKER}]).partition(MARKER)[0]

    def _turn(self, history: Messages, prompt: str, answer: Message) -> str:
        """What the template writes for the answer, less what the prompt has written of it."""
        whole = self.render([*history, answer])
        if whole.startswith(prompt):
            return whole[len(prompt) :]
        # The history is rendered otherwise, or the prompt starts the answer in a way of its own.
        # Either way, only what follows the last message's text can be compared.
        opening, turn = prompt, whole
        if history:
            marked = [*history[:-1], history[-1] | {"content": history[-1]["content"] + _BOUNDARY}]
            opening = self.render(marked, prompt=True).rpartition(_BOUNDARY)[2]
            turn = self.render([*marked, answer]).rpartition(_BOUNDARY)[2]
            if not (prompt.endswith(opening) and whole.endswith(turn)):
                raise _cannot_find()
        shared = 0
        for part in _TAG_OR_CHARACTER.findall(opening):
            if not turn.startswith(part, shared):
                break
            shared += len(part)
        if _THOUGHT_TAGS.sub("", opening[shared:]).strip():
            if reasoning_of(answer):
                raise _thinking_is_off()
            # The prompt has more than the turn, which is safe only if the content comes next.
            plain = self.render([*history, {"role": "assistant", "content": MARKER}])
            if not plain.partition(MARKER)[0].rstrip().endswith(opening[:shared].rstrip()):
                raise _cannot_find()
        return turn[shared:]

    def _with_content_as_given(
        self, history: Messages, prompt: str, answer: Message, is_in_thought: bool
    ) -> str:
        """Some templates cut the reasoning out of even the last answer's content."""
        lead, found, rest = self._turn(history, prompt, answer | {"content": MARKER}).partition(
            MARKER
        )
        if not found:
            beside = " beside a call to a tool" * bool(answer.get("tool_calls"))
            raise FormatError(
                f"the model's chat template leaves out its text{beside}. Remove that."
            )
        if is_in_thought:
            lead = ""
        elif _CLOSES_THOUGHT.search(lead):
            raise _thinking_is_off()
        return lead + str(answer["content"]) + rest


def holds(text: str, part: str) -> bool:
    """Spaces aside, which templates trim and add."""
    return part in text or "".join(part.split()) in "".join(text.split())


def _closings(text: str) -> int:
    return len(_CLOSES_THOUGHT.findall(text))


def _within_thought(turn: str, opened: re.Match[str], reasoning: str) -> str:
    """The prompt has opened a thought, so the model must close it, and not open it again."""
    bracket, name, space = opened.groups()
    if turn.lstrip().startswith(bracket + name):
        turn = turn.lstrip().removeprefix(bracket + name).removeprefix(space)
    closing = f"{bracket}/{name}"
    if closing not in turn:
        turn = space + closing + 2 * space + turn
    return turn if holds(turn.partition(closing)[0], reasoning) else reasoning.strip() + turn


def _thinking_is_off() -> FormatError:
    return FormatError(
        "it has reasoning, and the model's prompt turns thinking off. Turn it on in each row, as "
        'with "chat_template_kwargs": {"enable_thinking": true}, or remove the reasoning '
        f"(in {', '.join(REASONING_FIELDS)} or the content)."
    )


def _cannot_find() -> FormatError:
    return FormatError(
        "cannot tell where the model's chat template puts it. Give the conversation as text, "
        "already formatted."
    )
