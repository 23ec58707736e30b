"""Refusing settings that transformers accepts, and then hangs or fails on."""

import re
from collections.abc import Mapping
from typing import Any

from ..._native import FormatError

# By the pattern of a setting's name, its largest value. The smallest is 0.
_LARGEST = {
    r"(.*_)?(dropout(_rate|_prob|_p)?|pdrop)": 1,
    r"num_hidden_layers|num_layers|n_layers?|(en|de)coder_layers|num_decoder_layers": 10_000,
    r"(vocab|hidden|intermediate)_size": 2**31 - 1,
}


def check_limits(source: str, settings: Mapping[str, Any]) -> None:
    """`settings` is the content of a config.json."""
    classes = settings.get("architectures") or []
    if not isinstance(classes, list | tuple) or not all(isinstance(name, str) for name in classes):
        raise FormatError(f"architectures in the config.json of {source} must be a list of names")
    if "auto_map" in settings:  # Its own code may give these names other meanings.
        return
    for name, value in settings.items():
        for pattern, largest in _LARGEST.items():
            is_limited = isinstance(value, int | float) and re.fullmatch(pattern, name)
            if is_limited and not 0 <= value <= largest:
                raise FormatError(
                    f"the config.json of {source} gives {name} as {value}, and it must be from 0 "
                    f"to {largest:,}"
                )
    if isinstance(text := settings.get("text_config"), dict):
        check_limits(source, text)
