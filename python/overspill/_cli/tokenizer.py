"""Loading a model's tokenizer, or standing in for one that it lacks."""

from pathlib import Path
from typing import Any

import transformers

from .._model_files.checkpoint import first_line
from .._native import FormatError
from .console import say


class ByteTokenizer:
    """For random weights with only a config."""

    bos_token_id = eos_token_id = chat_template = None

    def __init__(self, vocabulary: int) -> None:
        self._vocabulary = vocabulary

    def encode(self, text: str, **_: Any) -> list[int]:
        return [byte % self._vocabulary for byte in text.encode()]

    def decode(self, tokens: list[int], **_: Any) -> str:
        return bytes(token % 256 for token in tokens).decode(errors="replace")

    def save_pretrained(self, folder: Path) -> None:
        pass


def load_tokenizer(source: str, vocabulary: int, may_be_absent: bool, **hub: Any) -> Any:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            source, trust_remote_code=False, **hub
        )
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
