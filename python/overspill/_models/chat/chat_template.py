"""A model's chat template: what it renders, and how its answers end."""

import functools
import inspect
import re
from collections.abc import Iterable, Mapping
from typing import Any

import transformers

from ..._base.errors import first_line
from ..._native import FormatError
from .endings import Endings
from .message_form import MARKER, TRIAL_TOOLS, MessageForm, Messages, trial_calls
from .prefix import shared_length

_TAGS = re.compile(r"(<[^<>\s]*>|\s)*")
_WITH_NULLS = "{% set messages = messages_with_nulls %}"


class ChatTemplate:
    def __init__(self, tokenizer: Any, stop_tokens: Iterable[int]) -> None:
        self._tokenizer = tokenizer
        self._stop_tokens = list(stop_tokens)

    def render(
        self,
        messages: Messages,
        tools: Any = None,
        *,
        prompt: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """With `prompt`, it ends with the opening of an answer.

        `variables` are the template's own, such as `enable_thinking`.
        """
        for name in _arguments_of_transformers().intersection(variables or ()):
            raise FormatError(f'"{name}" is not a variable of the chat template. Remove it.')
        return self._render(self._form.convert(messages), tools, prompt, **variables or {})

    def is_prompt(self, text: str) -> bool:
        """Whether the text has already been through this template, and asks for an answer."""
        _, found, rest = text.rpartition(self._after_question or MARKER)
        return bool(found) and bool(_TAGS.fullmatch(rest))

    @property
    def question(self) -> Messages:
        """The shortest conversation that it takes."""
        return self._form.question

    @functools.cached_property
    def endings(self) -> Endings:
        return Endings(self._tokenizer, self._stop_tokens, self.render, self._form.question)

    @property
    def end_tokens(self) -> list[int]:
        """The tokens that end answers, which a base model's settings may not stop at."""
        return self.endings.token_ids

    @property
    def end_token(self) -> int | None:
        return next(iter(self.end_tokens), None)

    @functools.cached_property
    def calls_unlisted_tools(self) -> bool:
        """Whether it writes calls, but never the tools on offer, as DeepSeek-V3's does."""
        exchange = [*self._form.question, trial_calls(1)]
        try:
            text = self.render(exchange, TRIAL_TOOLS)
            return MARKER in text and text == self.render(exchange)
        except FormatError:
            return False

    @functools.cached_property
    def _after_question(self) -> str:
        """What comes between a question and its answer, if plain text could not hold that."""
        *before, question = self._form.question
        asked = [*before, question | {"content": MARKER}]
        try:
            prompt = self.render(asked, prompt=True).rpartition(MARKER)[2]
            turn = self.render([*asked, {"role": "assistant", "content": "."}])
        except FormatError:
            return ""
        # Whether a thought is opened after it depends on the template's variables.
        text = prompt[: shared_length(prompt, turn.rpartition(MARKER)[2])]
        text = text.removesuffix("<").strip()  # Where one opens a tag, and the other closes it.
        return text if self.endings.any_added.search(text) else ""

    @functools.cached_property
    def _form(self) -> MessageForm:
        return MessageForm(self._render, str(self._tokenizer.chat_template))

    def _render(self, messages: Messages, tools: Any, prompt: bool, /, **variables: Any) -> str:
        try:
            # transformers drops a null content, by which some templates tell a call.
            if any(message.get("content", "") is None for message in messages):
                source = _WITH_NULLS + self._tokenizer.get_chat_template(tools=tools)
                variables |= {"chat_template": source, "messages_with_nulls": messages}
            return str(
                self._tokenizer.apply_chat_template(
                    messages, tools=tools, tokenize=False, add_generation_prompt=prompt, **variables
                )
            )
        except Exception as error:  # A template can raise anything.
            raise FormatError(
                f"the model's chat template refuses this conversation: {first_line(error)}"
            ) from error


@functools.cache
def _arguments_of_transformers() -> set[str]:
    """A row of data must not set these, since one of them replaces the template."""
    method = transformers.PreTrainedTokenizerBase.apply_chat_template
    return set(inspect.signature(method).parameters) - {"documents"}
