"""The model's small files, which a pack holds so that it can stand for the model."""

from pathlib import Path

from transformers.utils import cached_file

from ..._files.model.checkpoint import first_line
from ..._native import FormatError

_NAMES = (
    "config.json",
    "generation_config.json",
    "added_tokens.json",
    "chat_template.jinja",
    "merges.txt",
    "sentencepiece.bpe.model",
    "source.spm",
    "special_tokens_map.json",
    "spiece.model",
    "target.spm",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)


def read_copies(source: str, revision: str | None) -> dict[str, bytes]:
    copies = {}
    for name in _NAMES:
        try:
            path = cached_file(
                source, name, revision=revision, _raise_exceptions_for_missing_entries=False
            )
            if path is not None:
                copies[name] = Path(path).read_bytes()
        except OSError as error:
            raise FormatError(f"cannot get {name} of {source}: {first_line(error)}") from error
    return copies
