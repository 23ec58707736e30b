"""Where each parameter of the transformers model lies in a GGUF file."""

from typing import Any

from ..._native import FormatError
from ..encoded import Band, Encoded
from .config import EMBEDDINGS, config_of
from .families import Family, family_of
from .header import Gguf, GgufTensor
from .rope import DIVISORS

_PLAIN = (1, 1)


def weights_of(gguf: Gguf) -> dict[str, Encoded]:
    """By the parameters' names. Raises unless the file has just the tensors that its model does."""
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
        self._left = set(gguf.tensors) - {DIVISORS}

    def has(self, name: str) -> bool:
        return self.prefix + name in self._gguf.tensors

    def band(self, name: str, shape: tuple[int, ...]) -> Band:
        tensor = self._take(name, shape)
        return Band(tensor.encoding, shape[-2], (tensor.plane,))

    def column(self, name: str, shape: tuple[int, ...]) -> Band:
        """Each value is a row, so that a weave can move it."""
        tensor = self._take(name, shape)
        if tensor.encoding not in ("F32", "F16", "BF16"):
            raise FormatError(
                f"{tensor.name} in {self._gguf.name} is in {tensor.encoding}, and a bias must be "
                "in a float type"
            )
        return Band(tensor.encoding, shape[-1], (tensor.plane,))

    def matrix(self, name: str, shape: tuple[int, ...], weave: tuple[int, int] = _PLAIN) -> Encoded:
        return Encoded(shape, (self.band(name, shape),), shape[-1], weave)

    def vector(self, name: str, size: int, weave: tuple[int, int] = _PLAIN) -> Encoded:
        if weave != _PLAIN:
            return Encoded((size,), (self.column(name, (size,)),), 1, weave)
        tensor = self._take(name, (size,))
        return Encoded((size,), (Band(tensor.encoding, 1, (tensor.plane,)),), size)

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
        if (tensor := self._gguf.tensors.get(name)) is None:
            raise FormatError(f"{self._gguf.name} has no tensor {name}")
        if _trimmed(tensor.shape) != _trimmed(shape):
            raise FormatError(
                f"{name} in {self._gguf.name} has shape {list(tensor.shape)}, but its metadata "
                f"needs {list(shape)}"
            )
        self._left.remove(name)
        return tensor


def _trimmed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """llama.cpp's tools leave out leading dimensions of 1."""
    return _trimmed(shape[1:]) if shape[:1] == (1,) else shape


def _attention(family: Family, config: Any, tensors: _Tensors) -> dict[str, Encoded]:
    hidden, head, has_bias = config.hidden_size, config.head_dim, config.attention_bias
    queries, keys = config.num_attention_heads * head, config.num_key_value_heads * head
    weave = (head // 2, 2) if family.interleaves_heads else _PLAIN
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
    if tensors.has("ffn_gate_up_exps.weight"):
        gate_up = tensors.matrix("ffn_gate_up_exps.weight", (count, 2 * inner, hidden))
    else:
        bands = tuple(tensors.band(f"{half}.weight", (count, inner, hidden)) for half in halves)
        gate_up = Encoded((count, 2 * inner, hidden), bands, hidden)
    own = {
        "gate_up_proj": gate_up,
        "down_proj": tensors.matrix("ffn_down_exps.weight", (count, hidden, inner)),
    }
    if family.is_gpt_oss:  # Its matrices have inputs for rows, and its gate and up alternate.
        weave = 2, inner
        bands = tuple(tensors.column(f"{half}.bias", (count, inner)) for half in halves)
        own = {
            "gate_up_proj": _transposed(gate_up._replace(weave=weave)),
            "gate_up_proj_bias": Encoded((count, 2 * inner), bands, 1, weave),
            "down_proj": _transposed(own["down_proj"]),
            "down_proj_bias": tensors.matrix("ffn_down_exps.bias", (count, hidden)),
        }
    block = family.router.partition(".")[0]
    router = tensors.linear(family.router, "ffn_gate_inp", (count, hidden), family.is_gpt_oss)
    return router | {f"{block}.experts.{name}": weight for name, weight in own.items()}


def _transposed(weight: Encoded) -> Encoded:
    count, rows, columns = weight.shape
    return weight._replace(shape=(count, columns, rows), is_transposed=True)
