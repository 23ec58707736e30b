"""The real models whose shapes are given random weights, and the GGUF tensors that they have."""

import dataclasses
import math
from typing import NamedTuple

import gguf


@dataclasses.dataclass(frozen=True)
class Shape:
    architecture: str
    layers: int
    hidden: int
    inner: int
    heads: int
    key_heads: int
    head_size: int
    vocabulary: int
    encoding: str = "BF16"
    experts: int = 0
    experts_used: int = 0
    expert_encoding: str | None = None  # If it differs.
    tied: bool = False

    def narrowed(self) -> "Shape":
        """A few megabytes a layer, to try a command with."""
        sizes = {"hidden": 256, "inner": 256, "heads": 8, "key_heads": 2, "vocabulary": 4096}
        return dataclasses.replace(self, **sizes, experts=self.experts and 32)


_QWEN = Shape("qwen3moe", 48, 2048, 768, 32, 4, 128, 151_936, "Q4_K", 128, 8)
SHAPES = {
    "qwen3-30b-q4k": _QWEN,
    "qwen3-30b-bf16": dataclasses.replace(_QWEN, layers=24, encoding="BF16"),
    "gpt-oss-120b": Shape("gpt-oss", 24, 2880, 2880, 64, 8, 64, 201_088, "Q8_0", 128, 4, "MXFP4"),
    "llama-8b": Shape("llama", 32, 4096, 14336, 32, 8, 128, 128_256),
    "llama-1b": Shape("llama", 16, 2048, 8192, 32, 8, 64, 128_256, tied=True),
}
EMBEDDING = "token_embd.weight"


class Tensor(NamedTuple):
    name: str
    sizes: tuple[int, ...]
    encoding: str

    @property
    def block(self) -> tuple[int, int]:
        """Its values and its bytes."""
        return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.encoding]]

    @property
    def bytes(self) -> int:
        values, size = self.block
        return math.prod(self.sizes) // values * size


def tensors_of(shape: Shape) -> list[Tensor]:
    tables = [EMBEDDING] if shape.tied else [EMBEDDING, "output.weight"]
    tensors = [Tensor(name, (shape.vocabulary, shape.hidden), shape.encoding) for name in tables]
    tensors.append(Tensor("output_norm.weight", (shape.hidden,), "F32"))
    layer = _layer(shape)
    for index in range(shape.layers):
        tensors += [each._replace(name=f"blk.{index}.{each.name}") for each in layer]
    return tensors


def _layer(shape: Shape) -> list[Tensor]:
    hidden, inner, is_gpt_oss = shape.hidden, shape.inner, shape.architecture == "gpt-oss"
    queries, keys = shape.heads * shape.head_size, shape.key_heads * shape.head_size
    attention = {
        "q": (queries, hidden),
        "k": (keys, hidden),
        "v": (keys, hidden),
        "output": (hidden, queries),
    }
    matrices = {f"attn_{name}": (sizes, shape.encoding) for name, sizes in attention.items()}
    for name, sizes in (
        ("gate", (inner, hidden)),
        ("up", (inner, hidden)),
        ("down", (hidden, inner)),
    ):
        if shape.experts:
            encoding = shape.expert_encoding or shape.encoding
            matrices[f"ffn_{name}_exps"] = (shape.experts, *sizes), encoding
        else:
            matrices[f"ffn_{name}"] = sizes, shape.encoding
    if shape.experts:
        matrices["ffn_gate_inp"] = (shape.experts, hidden), "F32"
    vectors = {"attn_norm": hidden, "post_attention_norm" if is_gpt_oss else "ffn_norm": hidden}
    if shape.architecture == "qwen3moe":
        vectors |= {"attn_q_norm": shape.head_size, "attn_k_norm": shape.head_size}
    if is_gpt_oss:
        vectors["attn_sinks"] = shape.heads
    tensors = [Tensor(f"{name}.weight", (size,), "F32") for name, size in vectors.items()]
    for name, (sizes, encoding) in matrices.items():
        tensors.append(Tensor(f"{name}.weight", sizes, encoding))
        if is_gpt_oss:
            tensors.append(Tensor(f"{name}.bias", sizes[:-1], "F32"))
    return tensors
