"""Showing a reply as it comes: the answer on one stream, and reasoning on standard error."""

import sys
from typing import TextIO

from rich.console import Console

from ..._base.console import printable
from ..._models.chat.reasoning import SplitReply


class Screen:
    def __init__(self, answers: TextIO) -> None:
        self._answers = answers
        self._aside = Console(stderr=True)
        self._is_reasoning = False

    def show(self, parts: SplitReply) -> None:
        if parts.reasoning:
            label = "" if self._is_reasoning else "Reasoning: "
            self._aside.out(
                label + printable(parts.reasoning), style="dim", highlight=False, end=""
            )
            self._is_reasoning = True
        if parts.answer:
            self._write(parts.answer)

    def end_reply(self) -> None:
        self._write("\n")

    def _write(self, text: str) -> None:
        if self._is_reasoning:
            print("\n", file=sys.stderr, flush=True)
            self._is_reasoning = False
        # A file or a program is given the model's very characters.
        is_read = self._answers.isatty() or self._answers is sys.stderr
        print(printable(text) if is_read else text, end="", file=self._answers, flush=True)
