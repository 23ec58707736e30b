"""Finding the answers in what a chat template renders.

Most templates do not mark them, and many render a turn differently once another follows. So an
answer is found by rendering the conversation again with a marker in its place. Searching for its
text would go wrong whenever that is trimmed, rewritten, or also said by the user.
"""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any

from .._model_files.checkpoint import first_line
from .._native import FormatError
from .prefix import shared_length

_Messages = Sequence[dict[str, Any]]
Span = tuple[int, int]
_MARKER = "\ue000answer\ue001"  # Private-use characters, which no template looks for.


class ChatTemplate:
    def __init__(self, tokenizer: Any, stop_tokens: Iterable[int]) -> None:
        self._tokenizer = tokenizer
        added = {index: str(token) for index, token in tokenizer.added_tokens_decoder.items()}
        self._added = {text: index for index, text in added.items() if text.strip()}
        self._stops = {added[index] for index in stop_tokens if index in added}
        longest_first = sorted(self._added, key=len, reverse=True)
        self._any_added = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def render(self, messages: _Messages, tools: Any = None, *, prompt: bool = False) -> str:
        """With `prompt`, it ends with the opening of an answer."""
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    list(messages), tools=tools, tokenize=False, add_generation_prompt=prompt
                )
            )
        except Exception as error:  # A template can raise anything.
            raise FormatError(
                f"the model's chat template refuses this conversation: {first_line(error)}"
            ) from error

    @property
    def end_token(self) -> int | None:
        """The token that ends an answer, which a base model's settings may not stop at."""
        tokens = self._any_added.findall(self._closing(self._tail))
        return self._added[tokens[-1]] if tokens else None

    def render_with_spans(
        self, messages: _Messages, answers: Sequence[int], tools: Any = None
    ) -> tuple[str, list[Span]]:
        """The text, and what the model has to write in it for each of `messages[answers]`."""
        text = self.render(messages, tools)
        spans = []
        for index in answers:
            before, after = self._around(messages, index, tools)
            start = self._start(text, before, messages[:index], tools)
            end = self._end(text, after, messages[: index + 1], tools)
            if start is None or end is None or end < start:
                raise _cannot_find(index)
            if messages[index].get("tool_calls"):
                self._check_call(text, end, messages, index, tools)
            closing = self._closing(text[end:])
            if not closing and not text[end:].strip():
                # The template has no end token, and the model must still learn to stop.
                closing = self._tokenizer.eos_token or ""
                text = text[:end] + closing
            spans.append((start, end + len(closing)))
        return text, spans

    def _around(self, messages: _Messages, index: int, tools: Any) -> tuple[str, str]:
        marked = list(messages)
        marked[index] = {"role": "assistant", "content": _MARKER}
        try:
            parts = self.render(marked, tools).split(_MARKER)
        except FormatError:
            # A tool's result may be refused without the call before it.
            if not messages[index].get("tool_calls"):
                raise _cannot_find(index) from None
            parts = self.render(marked[: index + 1], tools).split(_MARKER)
        if len(parts) != 2:
            raise _cannot_find(index)
        return parts[0], parts[1]

    def _start(self, text: str, before: str, earlier: _Messages, tools: Any) -> int | None:
        """Where the prompt for this answer ends, or failing that, where its content starts."""
        if earlier and self._opening:
            prompt = self.render(earlier, tools, prompt=True)
            if text.startswith(prompt):
                return len(prompt)
        start = shared_length(text, before)
        # They may part within this turn, as where an empty thought stands in for a real one.
        within_turn = start == len(before) or (
            earlier and text[:start].startswith(self.render(earlier, tools))
        )
        return start if within_turn else None

    def _end(self, text: str, after: str, so_far: _Messages, tools: Any) -> int | None:
        """Where the answer's content ends."""
        is_last = len(after) <= len(self._tail)
        if text.endswith(after) and not (is_last and so_far[-1].get("tool_calls")):
            return len(text) - len(after)
        # Calls to tools may end with a token of their own.
        turns = self.render(so_far, tools)
        tokens = list(self._any_added.finditer(turns))
        if text.startswith(turns) and tokens and not turns[tokens[-1].end() :].strip():
            return tokens[-1].start()
        return None

    def _check_call(self, text: str, end: int, messages: _Messages, index: int, tools: Any) -> None:
        """Some templates drop calls to tools, and some put the results inside the answer."""
        earlier, message = messages[:index], messages[index]
        bare = {key: value for key, value in message.items() if key != "tool_calls"}
        with_call = self.render([*earlier, message], tools)
        try:
            is_dropped = self.render([*earlier, bare], tools) == with_call
        except FormatError:  # It refuses a message with neither content nor a call.
            is_dropped = False
        if is_dropped:
            raise FormatError("the model's chat template leaves out calls to tools")
        later = [
            m | {"content": _MARKER} if m["role"] == "tool" else m for m in messages[index + 1 :]
        ]
        if shared_length(text, self.render([*earlier, message, *later], tools)) < end:
            raise _cannot_find(index)

    def _closing(self, following: str) -> str:
        """The start of what follows an answer, up to and including its end token."""
        at = len(following) - len(following.lstrip())
        ends = []
        while token := self._any_added.match(following, at):
            at = token.end()
            if token[0] in self._stops:
                return following[:at]
            ends.append(at)
        if ends and self._tail.strip():
            return following[: ends[0]]
        shared = following[: shared_length(following, self._tail)]
        token = self._any_added.search(shared)
        return shared[: token.end()] if token else shared.rstrip()

    @functools.cached_property
    def _opening(self) -> bool:
        """Whether the template adds anything when asked for a prompt."""
        question = [{"role": "user", "content": "?"}]
        return self.render(question, prompt=True) != self.render(question)

    @functools.cached_property
    def _tail(self) -> str:
        """What follows the last answer."""
        messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARKER}]
        return self.render(messages).partition(_MARKER)[2]


def _cannot_find(index: int) -> FormatError:
    return FormatError(
        f"cannot tell where the model's chat template puts message {index + 1}. Give the "
        "conversation as text, already formatted."
    )
