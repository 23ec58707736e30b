"""The model's small files, which a pack holds so that it can stand for the model."""

from ..._files.model.hub import read_files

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
    return read_files(source, _NAMES, revision=revision)
