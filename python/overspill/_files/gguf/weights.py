"""Where each parameter of the transformers model lies in a GGUF file."""

import math
import weakref
from typing import Any

from ..._native import FormatError, MatrixForm
from ..encoded import FLOAT_ENCODINGS, Band, Encoded, Plane
from .config import EMBEDDINGS, config_of
from .families import Family, family_of
from .header import Gguf, GgufTensor
from .rope import DIVISORS

_PLAIN = (1, 1)
_found = weakref.WeakKeyDictionary[Gguf, dict[str, Encoded]]()


def weights_of(gguf: Gguf) -> dict[str, Encoded]:
    """By the parameters' names. Raises unless the file has just the tensors that its model does."""
    if gguf not in _found:
        _found[gguf] = _find_weights(gguf)
    return _found[gguf]


def _find_weights(gguf: Gguf) -> dict[str, Encoded]:
    family, config, tensors = family_of(gguf), config_of(gguf), _Tensors(gguf)
    table = config.vocab_size, config.hidden_size
    weights = {
        "model.embed_tokens.weight": tensors.matrix(EMBEDDINGS, table),
        "model.norm.weight": tensors.vector("output_norm.weight", config.hidden_size),
    }
    if not config.tie_word_embeddings:
        weights["lm_head.weight"] = tensors.matrix("output.weight", table)
    feed_forward = _dense if family.router is None else _experts
    for layer in range(config.num_hidden_layers):
        tensors.prefix = f"blk.{layer}."
        own = _attention(family, config, tensors) | feed_forward(family, config, tensors)
        weights |= {f"model.layers.{layer}.{name}": weight for name, weight in own.items()}
    tensors.check_all_taken()
    return weights


class _Tensors:
    """Hands out those of a file whose names start with `prefix`."""

    def __init__(self, gguf: Gguf) -> None:
        self.prefix = ""
        self._gguf = gguf
        self._left = {name: each for name, each in gguf.tensors.items() if name != DIVISORS}

    def has(self, name: str) -> bool:
        return self.prefix + name in self._left

    def unfuse(self, name: str, rows: dict[str, int], columns: tuple[int, ...]) -> None:
        """Puts tensors with these names and counts of rows in the place of one."""
        fused = self._take(name, (sum(rows.values()), *columns))
        path, offset_bytes = fused.plane
        for part, count in rows.items():
            if self.has(part):
                raise FormatError(
                    f"{self._gguf.name} has both {fused.name} and {self.prefix}{part}"
                )
            plane, shape = Plane(path, offset_bytes), (count, *columns)
            self._left[self.prefix + part] = fused._replace(plane=plane, shape=shape)
            offset_bytes += MatrixForm([(fused.encoding, count)], math.prod(columns), _PLAIN).bytes

    def band(self, name: str, shape: tuple[int, ...]) -> Band:
        tensor = self._take(name, shape)
        return Band(tensor.encoding, shape[-2], (tensor.plane,))

    def vectors(self, name: str, shape: tuple[int, ...]) -> Band:
        """Each is a matrix of one row."""
        tensor = self._take(name, shape)
        return Band(tensor.encoding, 1, (tensor.plane,))

    def matrix(self, name: str, shape: tuple[int, ...], weave: tuple[int, int] = _PLAIN) -> Encoded:
        return Encoded(shape, (self.band(name, shape),), shape[-1], weave)

    def vector(self, name: str, size: int, weave: tuple[int, int] = _PLAIN) -> Encoded:
        band = self.vectors(name, (size,))
        if weave == _PLAIN:
            return Encoded((size,), (band,), size)
        return Encoded((size,), (band._replace(rows=size),), 1, weave)  # A weave moves rows.

    def linear(
        self,
        module: str,
        name: str,
        shape: tuple[int, int],
        has_bias: bool,
        weave: tuple[int, int] = _PLAIN,
    ) -> dict[str, Encoded]:
        weights = {f"{module}.weight": self.matrix(f"{name}.weight", shape, weave)}
        if has_bias:
            weights[f"{module}.bias"] = self.vector(f"{name}.bias", shape[0], weave)
        return weights

    def check_all_taken(self) -> None:
        if self._left:
            raise FormatError(
                f"{self._gguf.name} has the tensor {min(self._left)}, which is no part of the "
                f"{family_of(self._gguf).architecture} model that its metadata describes"
            )

    def _take(self, name: str, shape: tuple[int, ...]) -> GgufTensor:
        name = self.prefix + name
        if (tensor := self._left.pop(name, None)) is None:
            raise FormatError(f"{self._gguf.name} has no tensor {name}")
        if _trimmed(tensor.shape) != _trimmed(shape):
            raise FormatError(
                f"{name} in {self._gguf.name} has shape {list(tensor.shape)}, but its metadata "
                f"needs {list(shape)}"
            )
        if len(shape) == 1 and tensor.encoding not in FLOAT_ENCODINGS:
            raise FormatError(
                f"{name} in {self._gguf.name} is in {tensor.encoding}, and a vector must be in a "
                "float type"
            )
        return tensor


def _trimmed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """llama.cpp's tools leave out leading dimensions of 1."""
    return _trimmed(shape[1:]) if shape[:1] == (1,) else shape


def _attention(family: Family, config: Any, tensors: _Tensors) -> dict[str, Encoded]:
    hidden, head, has_bias = config.hidden_size, config.head_dim, config.attention_bias
    queries, keys = config.num_attention_heads * head, config.num_key_value_heads * head
    weave = (head // 2, 2) if family.interleaves_heads else _PLAIN
    for kind, columns in ("weight", (hidden,)), ("bias", ()):
        if tensors.has(f"attn_qkv.{kind}"):
            rows = {f"attn_q.{kind}": queries, f"attn_k.{kind}": keys, f"attn_v.{kind}": keys}
            tensors.unfuse(f"attn_qkv.{kind}", rows, columns)
    weights = {
        "input_layernorm.weight": tensors.vector("attn_norm.weight", hidden),
        **tensors.linear("self_attn.q_proj", "attn_q", (queries, hidden), has_bias, weave),
        **tensors.linear("self_attn.k_proj", "attn_k", (keys, hidden), has_bias, weave),
        **tensors.linear("self_attn.v_proj", "attn_v", (keys, hidden), has_bias),
        **tensors.linear("self_attn.o_proj", "attn_output", (hidden, queries), has_bias),
        "post_attention_layernorm.weight": tensors.vector(f"{family.second_norm}.weight", hidden),
    }
    if family.norms_heads:
        weights["self_attn.q_norm.weight"] = tensors.vector("attn_q_norm.weight", head)
        weights["self_attn.k_norm.weight"] = tensors.vector("attn_k_norm.weight", head)
    if family.is_gpt_oss:
        weights["self_attn.sinks"] = tensors.vector("attn_sinks.weight", config.num_attention_heads)
    return weights


def _dense(family: Family, config: Any, tensors: _Tensors) -> dict[str, Encoded]:
    hidden, inner = config.hidden_size, config.intermediate_size
    has_bias = getattr(config, "mlp_bias", False)
    return {
        **tensors.linear("mlp.gate_proj", "ffn_gate", (inner, hidden), has_bias),
        **tensors.linear("mlp.up_proj", "ffn_up", (inner, hidden), has_bias),
        **tensors.linear("mlp.down_proj", "ffn_down", (hidden, inner), has_bias),
    }


def _experts(family: Family, config: Any, tensors: _Tensors) -> dict[str, Encoded]:
    assert family.router is not None
    count = config.num_experts if family.stem == "Qwen3Moe" else config.num_local_experts
    hidden = config.hidden_size
    inner = getattr(config, "moe_intermediate_size", config.intermediate_size)
    halves = "ffn_gate_exps", "ffn_up_exps"
    bands = tuple(tensors.band(f"{half}.weight", (count, inner, hidden)) for half in halves)
    gate_up = Encoded((count, 2 * inner, hidden), bands, hidden)
    own = {
        "gate_up_proj": gate_up,
        "down_proj": tensors.matrix("ffn_down_exps.weight", (count, hidden, inner)),
    }
    if family.is_gpt_oss:  # Its matrices have inputs for rows, and its gate and up alternate.
        bands = tuple(tensors.vectors(f"{half}.bias", (count, inner)) for half in halves)
        own = {
            "gate_up_proj": _transposed(gate_up._replace(weave=(2, inner))),
            "gate_up_proj_bias": Encoded((count, 2 * inner), bands, inner, is_transposed=True),
            "down_proj": _transposed(own["down_proj"]),
            "down_proj_bias": tensors.matrix("ffn_down_exps.bias", (count, hidden)),
        }
    block = family.router.partition(".")[0]
    router = tensors.linear(family.router, "ffn_gate_inp", (count, hidden), family.is_gpt_oss)
    return router | {f"{block}.experts.{name}": weight for name, weight in own.items()}


def _transposed(weight: Encoded) -> Encoded:
    count, rows, columns = weight.shape
    return weight._replace(shape=(count, columns, rows), is_transposed=True)
