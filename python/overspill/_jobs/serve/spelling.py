"""Single tokens as text and as bytes, for log probabilities."""

import functools
import re
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}
_ONE_BYTE = re.compile("<0x([0-9A-F]{2})>")


class Spelling:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        # Alone, a token may lose its leading space.
        self._lead = tokenizer.encode("a", add_special_tokens=False)
        self.bytes = functools.lru_cache(2**14)(self._bytes)

    def text(self, token: int) -> str:
        """Part of a character is written as OpenAI does, so that tokens stay distinct."""
        try:
            return self.bytes(token).decode()
        except UnicodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.bytes(token))

    def _bytes(self, token: int) -> bytes:
        decode = functools.partial(self.tokenizer.decode, clean_up_tokenization_spaces=False)
        text: str = decode([*self._lead, token])[len(decode(self._lead)) :]
        if "\ufffd" in text:
            piece = self.tokenizer.convert_ids_to_tokens(token)
            if found := _ONE_BYTE.fullmatch(piece):
                return bytes.fromhex(found[1])
            if _BYTE_OF.keys() >= set(piece):
                return bytes(_BYTE_OF[character] for character in piece)
        return text.encode()
