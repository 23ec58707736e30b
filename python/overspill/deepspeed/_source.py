"""Reading the text of a DeepSpeed config."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._native import FormatError

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]

# Strings are matched first, so that nothing inside one is taken for a comment or a comma.
_STRING = r'("(?:[^"\\\n]|\\.)*")'
_COMMENT = re.compile(_STRING + r"|(?://|#)[^\n]*|/\*[\s\S]*?\*/")
_TRAILING_COMMA = re.compile(_STRING + r"|,(?=\s*[}\]])")


def read_source(source: ConfigSource) -> tuple[str, Mapping[str, Any]]:
    """A name for messages, and the contents. Comments and trailing commas are allowed."""
    if isinstance(source, Mapping):
        return "the DeepSpeed config", source
    if not isinstance(source, str | os.PathLike):
        raise FormatError(f"a DeepSpeed config is a path or a dictionary, not {source!r}")
    name = os.fspath(source)

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        keys = [key for key, _ in pairs]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise FormatError(f"{name} gives {repeated[0]} twice in one block. Remove one.")
        return dict(pairs)

    try:
        data = Path(os.path.expanduser(name)).read_bytes()
        text = data.decode(json.detect_encoding(data))
        text = _TRAILING_COMMA.sub(_blank, _COMMENT.sub(_blank, text))
        contents = json.loads(text, object_pairs_hook=without_repeats)
    except OSError as error:
        raise FormatError(f"cannot read the DeepSpeed config {name}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise FormatError(f"{name} is not UTF-8 (byte {error.start}). Save it as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise FormatError(
            f"{name} is not JSON: {error.msg} at line {error.lineno}, column {error.colno}"
        ) from None
    if not isinstance(contents, dict):
        raise FormatError(f"{name} must hold one JSON object, in braces")
    return name, contents


def _blank(match: re.Match[str]) -> str:
    """Keeps strings, and blanks the rest so that errors keep their line and column."""
    return match[1] or re.sub(r"[^\n]", " ", match[0])
