"""Showing the first example, so that the user can check what will be learned."""

import itertools
import textwrap
from typing import Any

from .encoding import Marked

_CHARACTERS = 300  # Of each stretch that counts in the loss, or does not.
_STRETCHES = 8


def describe(sample: list[Marked], tokenizer: Any) -> str:
    texts, left = [], _STRETCHES
    for sequence in sample:
        parts = _stretches(sequence, tokenizer)
        texts.append("".join(parts[:left]) + " …" * (len(parts) > left))
        if (left := left - len(parts)) < 0:
            break
    shown = "\n  Its next sequence:\n".join(textwrap.indent(t, "    ", bool) for t in texts)
    return f"The first example. The loss covers what is in ⟦ ⟧:\n{shown}"


def _stretches(sequence: Marked, tokenizer: Any) -> list[str]:
    parts = []
    for counts, stretch in itertools.groupby(sequence.tolist(), lambda token: token >= 0):
        text = tokenizer.decode([max(token, ~token) for token in stretch])
        if len(text) > _CHARACTERS:
            text = f"{text[: _CHARACTERS // 2]} … {text[-_CHARACTERS // 2 :]}"
        parts.append(f"⟦{text}⟧" if counts else text)
    return parts
