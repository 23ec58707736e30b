"""Loading a model's tokenizer, or standing in for one that it lacks."""

from pathlib import Path
from typing import Any

from .._base.console import say
from .._files.gguf.header import Gguf
from .._files.gguf.tokenizer import tokenizer_of
from .._models.loading.tokenizer import saved_tokenizer
from .._native import FormatError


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

    def convert_ids_to_tokens(self, token: int) -> str:
        return f"<0x{token % 256:02X}>"

    def get_vocab(self) -> dict[str, int]:
        return {}

    def save_pretrained(self, folder: Path) -> None:
        pass


def load_tokenizer(source: str | Gguf, vocabulary: int, may_be_absent: bool, **hub: Any) -> Any:
    try:
        return tokenizer_of(source) if isinstance(source, Gguf) else saved_tokenizer(source, **hub)
    except FormatError:
        if not may_be_absent:
            raise
    say("The model has no tokenizer, so each byte is a token.")
    return ByteTokenizer(vocabulary)
