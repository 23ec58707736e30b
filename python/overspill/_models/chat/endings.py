"""Finding the one token at which a model must stop, after an answer or a call to a tool."""

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ..._native import FormatError
from .message_form import MARKER, TRIAL_RESULT, TRIAL_TOOLS, Messages, trial_calls


class _Ending(NamedTuple):
    tail: str  # What the template writes after a last answer.
    lead: str  # What the model writes in its place, before the stop token.
    token: str  # Empty if the model has none.


class Endings:
    def __init__(
        self, tokenizer: Any, stops: Iterable[int], render: Callable[..., str], question: Messages
    ) -> None:
        """`stops` are those of the model's settings. `question` is one that `render` takes."""
        self._render = render
        self._question = question
        added = {index: str(token) for index, token in tokenizer.added_tokens_decoder.items()}
        self._ids = {text: index for index, text in added.items() if text.strip()}
        self._known = [added[index] for index in stops if added.get(index) in self._ids]
        self._default = str(tokenizer.eos_token or next(iter(self._known), ""))
        longest_first = sorted(self._ids, key=len, reverse=True)
        self.any_added = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    @property
    def token_ids(self) -> list[int]:
        """An answer's, and then a call's if that is another."""
        tokens = dict.fromkeys([self._of_text.token, self._of_call.token])
        return [self._ids[token] for token in tokens if token in self._ids]

    @property
    def of_answers(self) -> str:
        """The token that ends an answer with no call."""
        return self._of_text.token

    @functools.cached_property
    def stops(self) -> tuple[str, ...]:
        """Every token at which the trained model will stop."""
        return tuple(filter(None, [*self._known, self._of_text.token, self._of_call.token]))

    def close(self, turn: str, has_calls: bool) -> tuple[str, str] | None:
        """A rendered last turn, as its text and its stop token. None if it has no known end."""
        for ending in (self._of_call, self._of_text) if has_calls else (self._of_text,):
            if turn.endswith(ending.tail) and ending.token:
                return turn.removesuffix(ending.tail) + ending.lead, ending.token
        turn = turn.rstrip()
        return next(((turn.removesuffix(s), s) for s in self.stops if turn.endswith(s)), None)

    @functools.cached_property
    def _of_text(self) -> _Ending:
        exchange = [*self._question, {"role": "assistant", "content": MARKER}]
        tail = self._render(exchange).partition(MARKER)[2]
        between = self._after_marker([*exchange, self._question[-1]], prompt=True)
        tokens = list(self.any_added.finditer(tail))
        if not tokens:
            return self._by_next_turn(tail, between)
        # Some templates add a second end token after the whole conversation.
        tokens = [token for token in tokens if between.startswith(tail[: token.end()])] or tokens
        stop = next((token for token in tokens if token[0] in self._known), None)
        if stop is None:
            stop = tokens[0]
            # Some always open another answer. Otherwise, adjacent tokens close from the inside out.
            if not self._render(self._question, prompt=True).endswith(tail):
                for token in tokens[1:]:
                    stop = token if token.start() == stop.end() else stop
        return _Ending(tail, tail[: stop.start()], stop[0])

    @functools.cached_property
    def _of_call(self) -> _Ending:
        usual, exchange = self._of_text, [*self._question, trial_calls(1)]
        after = self._after_marker(exchange, TRIAL_TOOLS)
        has_end_token = bool(self.any_added.search(usual.tail))
        if not after or (has_end_token and after.endswith(usual.tail)):
            return usual
        last = next((t for t in self._ids if after.rstrip().endswith(t)), None)
        if last is not None:
            # A token that closes each of several calls cannot be the one to stop at.
            twice = self._after_marker([*self._question, trial_calls(2)], TRIAL_TOOLS)
            if last in self._known or (has_end_token and twice.count(last) < 2):
                return _Ending(after[after.rindex(last) :], "", last)
            if has_end_token and twice.endswith(usual.tail):
                # DeepSeek-R1's closes a list of calls only after the second.
                closing = twice.rpartition(last)[2].removesuffix(usual.tail)
                return _Ending(
                    after[after.rindex(last) :], last + closing + usual.lead, usual.token
                )
        if has_end_token:
            return _Ending("", "", usual.token)
        tail = usual.tail if after.endswith(usual.tail) else ""
        longer = self._after_marker([*exchange, TRIAL_RESULT], TRIAL_TOOLS, prompt=True)
        return self._by_next_turn(tail, longer.removeprefix(after.removesuffix(tail)))

    def _by_next_turn(self, tail: str, between: str) -> _Ending:
        """With no end token, a model may stop at the one that opens the next turn, as GLM does."""
        token = self.any_added.search(between)
        if token and token[0] in self._known and between[: token.start()].strip() == tail.strip():
            return _Ending(tail, between[: token.start()], token[0])
        return _Ending(tail, tail.rstrip(), self._default)

    def _after_marker(self, messages: Messages, tools: Any = None, prompt: bool = False) -> str:
        try:
            return self._render(messages, tools, prompt=prompt).partition(MARKER)[2]
        except FormatError:
            return ""
