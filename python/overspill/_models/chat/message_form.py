"""Templates disagree on how a message is spelled. A few trials find what one of them takes."""

import functools
import itertools
import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..._native import FormatError

Message = dict[str, Any]
Messages = Sequence[Message]
MARKER = "zQ7marker7Qz"  # Stands in for a text. No template looks for it, or escapes it.
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
INLINE_THOUGHT = re.compile(r"\s*<think>(.*?)</think>(.*)", re.DOTALL)  # And what follows it.

_TEXT = {"type": "string", "description": "Any."}
_PARAMETERS = {"type": "object", "properties": {"key": _TEXT}, "required": ["key"]}
TRIAL_TOOLS = [
    {"type": "function", "function": {"name": "f", "description": "F.", "parameters": _PARAMETERS}}
]
TRIAL_RESULT = {"role": "tool", "name": "f", "content": "!"}


def trial_calls(count: int) -> Message:
    call = {"type": "function", "function": {"name": "f", "arguments": {"key": MARKER}}}
    return {"role": "assistant", "content": "", "tool_calls": [call] * count}


def reasoning_of(message: Message) -> str:
    return next((str(message[name]) for name in REASONING_FIELDS if message.get(name)), "")


class _CallForm(NamedTuple):
    needs_ids: bool = False
    needs_null_content: bool = False
    needs_text_arguments: bool = False


class MessageForm:
    def __init__(self, render: Callable[[Messages, Any, bool], str], source: str) -> None:
        """`render` takes messages, tools, and whether to add a prompt. `source` is its Jinja."""
        self._render = render
        self._knows_developer = "developer" in source
        self._needs_parts = False
        # The shortest conversation that the template takes.
        self.question: list[Message] = [{"role": "user", "content": "?"}]
        exchange = [*self.question, {"role": "assistant", "content": MARKER}]
        if MARKER in self._try(exchange):
            return
        system = {"role": "system", "content": "."}
        if MARKER in self._try([system, *exchange]):
            self.question.insert(0, system)
        else:
            self._needs_parts = MARKER in self._try(list(map(_in_parts, exchange)))

    def convert(self, messages: Messages) -> list[Message]:
        has_calls = any(message.get("tool_calls") for message in messages)
        return self._convert(messages, self._call_form if has_calls else _CallForm())

    @functools.cached_property
    def _call_form(self) -> _CallForm:
        for form in itertools.starmap(_CallForm, itertools.product((False, True), repeat=3)):
            text = self._try(self._convert([*self.question, trial_calls(1)], form), TRIAL_TOOLS)
            # A template that expects text would print an object as Python does.
            if MARKER in text and "{'key'" not in text:
                return form
        return _CallForm()

    def _convert(self, messages: Messages, form: _CallForm) -> list[Message]:
        converted = [dict(message) for message in messages]
        for message in converted:
            if message["role"] == "developer" and not self._knows_developer:
                message["role"] = "system"
            if reasoning := reasoning_of(message):
                message |= dict.fromkeys(REASONING_FIELDS, reasoning)
            if calls := message.get("tool_calls"):
                message["tool_calls"] = [_call(call, form.needs_text_arguments) for call in calls]
                if form.needs_null_content and not message.get("content"):
                    message["content"] = None
        if form.needs_ids:
            _add_ids(converted)
        return list(map(_in_parts, converted)) if self._needs_parts else converted

    def _try(self, messages: Messages, tools: Any = None) -> str:
        try:
            return self._render(messages, tools, False)
        except FormatError:
            return ""


def _in_parts(message: Message) -> Message:
    if not isinstance(message.get("content"), str):
        return message
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _call(call: dict[str, Any], as_text: bool) -> dict[str, Any]:
    arguments = call["function"].get("arguments") or {}
    if as_text and not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    elif isinstance(arguments, str) and not as_text:
        arguments = json.loads(arguments)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _add_ids(messages: Messages) -> None:
    """Results answer calls in order. Mistral's templates take only ids of nine characters."""
    numbers, waiting = itertools.count(1), []
    for message in messages:
        if calls := message.get("tool_calls"):
            waiting = [call.setdefault("id", f"call{next(numbers):05}") for call in calls]
        elif message["role"] == "tool" and waiting:
            message.setdefault("tool_call_id", waiting.pop(0))
