"""Loading a model's tokenizer, or standing in for one that it lacks."""

import json
from pathlib import Path
from typing import Any

import transformers

from .._base.console import say
from .._base.errors import first_line
from .._files.model.hub import EVEN_OFFLINE, find_file
from .._native import FormatError

_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
    "tekken.json",
    "vocab.json",
    "vocab.txt",
)


class ByteTokenizer:
    """For random weights with only a config."""

    bos_token_id = eos_token_id = chat_template = None

    def __init__(self, vocabulary: int) -> None:
        self._vocabulary = vocabulary
        self.added_tokens_decoder: dict[int, Any] = {}

    def encode(self, text: str, **_: Any) -> list[int]:
        return [byte % self._vocabulary for byte in text.encode()]

    def decode(self, tokens: list[int], **_: Any) -> str:
        return bytes(token % 256 for token in tokens).decode(errors="replace")

    def get_vocab(self) -> dict[str, int]:
        return {}

    def save_pretrained(self, folder: Path) -> None:
        pass


def has_tokenizer(source: str, **hub: Any) -> bool:
    return any(find_file(source, name, **EVEN_OFFLINE, **hub) for name in _FILES)


def load_tokenizer(source: str, vocabulary: int, may_be_absent: bool, **hub: Any) -> Any:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            source, trust_remote_code=False, **hub
        )
        tokenizer.encode("a")  # Some of its settings are not looked at until then.
        tokenizer.chat_template = tokenizer.chat_template or _processors_template(source, hub)
        # Given only a config, transformers may make one that knows nothing but special tokens.
        if len(tokenizer) > len(tokenizer.all_special_ids) + 1:
            return tokenizer
        cause = "its files are missing"
    except Exception as error:  # The tokenizers library raises this very class.
        cause = first_line(error)
    if not may_be_absent:
        raise FormatError(f"cannot load the tokenizer of {source}: {cause}")
    say("The model has no tokenizer, so each byte is a token.")
    return ByteTokenizer(vocabulary)


def _processors_template(source: str, hub: dict[str, Any]) -> Any:
    """Older multimodal models keep their chat template in a file that only a processor reads."""
    path = find_file(source, "chat_template.json", **hub)
    return path and json.loads(Path(path).read_bytes())["chat_template"]
