"""Loading a model's tokenizer."""

import json
import os
from pathlib import Path
from typing import Any

import transformers

from ..._base.errors import first_line
from ..._files.gguf.location import find_gguf
from ..._files.gguf.tokenizer import tokenizer_of
from ..._files.model.adapter import find_adapter_base
from ..._files.model.hub import EVEN_OFFLINE, find_file, hub_arguments
from ..._native import FormatError

_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
    "tekken.json",
    "vocab.json",
    "vocab.txt",
)


def load_tokenizer(
    source: str | os.PathLike[str], *, gguf_file: str | None = None, **kwargs: Any
) -> Any:
    """The transformers tokenizer, with its chat template, of any model that `load` takes.

    A GGUF model's comes from its header, so no weights are downloaded.

    Args:
        kwargs: Passed on to `AutoTokenizer.from_pretrained`, or to a GGUF model's tokenizer.
    """
    source, hub = os.path.expanduser(source), hub_arguments(kwargs)
    gguf = find_gguf(source, gguf_file, **hub)
    adapter = find_adapter_base(source, **hub) if gguf is None else None
    if adapter is not None and not has_saved_tokenizer(source, **hub):
        source, kwargs = adapter.base, kwargs | {"revision": None}
        gguf = find_gguf(source, **hub_arguments(kwargs))
    if gguf is None:
        return saved_tokenizer(source, **kwargs)
    return tokenizer_of(gguf, **{name: kwargs[name] for name in kwargs.keys() - hub.keys()})


def has_saved_tokenizer(source: str, **hub: Any) -> bool:
    return any(find_file(source, name, **EVEN_OFFLINE, **hub) for name in _FILES)


def saved_tokenizer(source: str, **kwargs: Any) -> Any:
    """One that has files of its own."""
    kwargs.setdefault("trust_remote_code", False)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, **kwargs)
        tokenizer.encode("a")  # Some of its settings are not looked at until then.
        tokenizer.chat_template = tokenizer.chat_template or _processors_template(source, kwargs)
        # Given only a config, transformers may make one that knows nothing but special tokens.
        if len(tokenizer) > len(tokenizer.all_special_ids) + 1:
            return tokenizer
        cause = "its files are missing"
    except Exception as error:  # The tokenizers library raises this very class.
        cause = first_line(error)
    raise FormatError(f"cannot load the tokenizer of {source}: {cause}")


def _processors_template(source: str, kwargs: dict[str, Any]) -> Any:
    """Older multimodal models keep their chat template in a file that only a processor reads."""
    path = find_file(source, "chat_template.json", **hub_arguments(kwargs))
    return path and json.loads(Path(path).read_bytes())["chat_template"]
