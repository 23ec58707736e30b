"""Stopping the clock of a chat template, since some print the date."""

import datetime
from typing import Any

_CODES = [
    f"%{flag}{letter}" for letter in "aAbBcCdDeFgGhHIjklmMpPrRsSTuUVwWxXyYzZf" for flag in ("", "-")
]
# transformers hands a template only plain data, so this hides its function with a macro.
_MACRO = (
    "{% macro strftime_now(format) %}{% for part in format.split('%%') %}"
    "{% set text = namespace(value=part) %}"
    "{% for code, value in fixed_time.items() %}"
    "{% set text.value = text.value.replace(code, value) %}"
    "{% endfor %}"
    "{{ text.value }}{{ '' if loop.last else '%' }}"
    "{% endfor %}{% endmacro %}\n"
)


class AtFixedTime:
    """A tokenizer for whose chat template it is always `now`."""

    def __init__(self, tokenizer: Any, now: datetime.datetime) -> None:
        self._tokenizer = tokenizer
        self._values = {code: now.strftime(code) for code in _CODES}

    def apply_chat_template(self, messages: Any, tools: Any = None, **options: Any) -> Any:
        template = self._tokenizer.get_chat_template(options.get("chat_template"), tools)
        if "strftime_now" in template:
            options |= {"chat_template": _MACRO + template, "fixed_time": self._values}
        return self._tokenizer.apply_chat_template(messages, tools=tools, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)
