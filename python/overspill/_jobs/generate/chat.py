"""Talking with a model, a line at a time."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from typing import TextIO

from ..._base.console import say
from ..._models.chat.replies import Reply
from ..._native import Error
from .history import History
from .writer import Writer


def chat(history: History, writer: Writer, reply_tokens: int, screen: TextIO) -> list[Reply]:
    replies = []
    for message in _messages(screen):
        try:
            prompt = history.prompt_for(message, reply_tokens)
        except Error as error:
            # At a keyboard the message can be typed again, and the chat is worth keeping.
            if not sys.stdin.isatty():
                raise
            say(f"overspill: {error}")
            continue
        replies.append(writer.reply(prompt))
        history.add(message, replies[-1].message)
    return replies


def _messages(screen: TextIO) -> Iterator[str]:
    is_typed = sys.stdin.isatty()
    if is_typed:
        say("Type a message. Ctrl-C ends a reply, and Ctrl-D the chat.")
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # Gives `input` editing and history.
    while True:
        try:
            # Editing works only on the real standard output. Marks stay out of a file.
            with contextlib.redirect_stdout(screen if screen.isatty() else sys.stderr):
                message = input("> " if is_typed else "")
        except (EOFError, KeyboardInterrupt):
            if is_typed:
                say("")
            return
        except UnicodeError:
            raise Error("standard input is not UTF-8 text") from None
        if message := message.removeprefix("\ufeff").strip():
            yield message
