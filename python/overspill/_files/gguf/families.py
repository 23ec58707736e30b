"""The architectures that are read from GGUF, and how their layers differ."""

from typing import NamedTuple

from .header import Gguf
from .metadata import Metadata


class Family(NamedTuple):
    architecture: str  # As the file names it.
    stem: str  # Of its classes' names in transformers.
    interleaves_heads: bool = False  # The two halves of each query and key head alternate.
    norms_heads: bool = False
    router: str | None = None  # Within a layer. The experts are its siblings.
    second_norm: str = "ffn_norm"

    @property
    def is_gpt_oss(self) -> bool:
        return self.architecture == "gpt-oss"


_FAMILIES = {
    family.architecture: family
    for family in (
        Family("llama", "Llama", interleaves_heads=True),
        Family("qwen3", "Qwen3", norms_heads=True),
        Family("qwen3moe", "Qwen3Moe", norms_heads=True, router="mlp.gate"),
        Family("granite", "Granite", interleaves_heads=True),
        Family(
            "granitemoe", "GraniteMoe", interleaves_heads=True, router="block_sparse_moe.router"
        ),
        Family("gpt-oss", "GptOss", router="mlp.router", second_norm="post_attention_norm"),
    )
}


def family_of(gguf: Gguf) -> Family:
    general = Metadata(gguf, "general.")
    if general.text("type", "model") != "model":  # Such as an adapter.
        raise general.unsupported("type")
    if (architecture := general.text("architecture")) not in _FAMILIES:
        raise general.unsupported("architecture", ", ".join(_FAMILIES))
    return _FAMILIES[architecture]
