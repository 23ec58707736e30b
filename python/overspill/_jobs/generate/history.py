"""What has been said, and the prompt that it makes for the next reply."""

from typing import Any

from ..._base.console import say
from ..._data.values import is_text
from ..._native import Error
from ..language_model import LanguageModel

_Turn = tuple[str, dict[str, Any]]  # What the user said, and the message that answered it.
_ROOM_FOR_A_REPLY = 4  # Old turns make way until a reply has this fraction of the context.


class History:
    def __init__(self, source: LanguageModel, system: str | None, context: int | None) -> None:
        if system is not None and source.template is None:
            raise Error("--system needs a chat template, and this model has none")
        self._source = source
        self._context = context
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[_Turn] = []

    def add(self, message: str, reply: dict[str, Any]) -> None:
        """A model with an encoder was trained to take one input at a time."""
        if not self._source.has_encoder:
            self._turns.append((message, reply))

    def prompt_for(self, message: str, reply_tokens: int) -> list[int]:
        """Forgets the oldest turns if the context is full. Raises if `message` alone fills it."""
        alone = self._tokens([], message)
        if not alone:
            raise Error("the prompt is empty")
        self._source.check_token(max(alone))
        if self._context is None:
            return self._tokens(self._turns, message)
        if len(alone) >= self._context:
            raise Error(
                f"the prompt has {len(alone):,} tokens, and the model's context holds "
                f"{self._context:,}, the reply included. Shorten it."
            )
        most = self._context - min(reply_tokens, self._context // _ROOM_FOR_A_REPLY)
        before = len(self._turns)
        while len(tokens := self._tokens(self._turns, message)) > most and self._turns:
            del self._turns[0]
        if forgotten := before - len(self._turns):
            say(
                f"The context is full, so the oldest turns are forgotten ({forgotten} of {before})."
            )
        return tokens

    def _tokens(self, turns: list[_Turn], message: str) -> list[int]:
        template = self._source.template
        if template is None:
            text = "".join(f"{said}{reply['content']}\n" for said, reply in turns) + message
        else:
            messages: list[dict[str, Any]] = list(self._opening)
            for said, reply in turns:
                messages.append({"role": "user", "content": said})
                messages.append(reply)
            text = template.render([*messages, {"role": "user", "content": message}], prompt=True)
        if not is_text(text):
            raise Error("the prompt is not UTF-8 text")
        # A template writes its own start token.
        encode = self._source.tokenizer.encode
        return list(encode(text, add_special_tokens=template is None, verbose=False))
