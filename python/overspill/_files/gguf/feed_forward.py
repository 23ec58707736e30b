"""Where the weights of a layer's feed-forward block, or of its experts, lie in a GGUF file."""

from typing import Any

from ..encoded import Encoded
from .families import Family
from .tensors import Tensors, Weights


def feed_forward_weights(family: Family, config: Any, tensors: Tensors, layer: int) -> Weights:
    if family.router is None or layer < getattr(config, "first_k_dense_replace", 0):
        return _dense(config, tensors, "mlp", config.intermediate_size)
    count, hidden = getattr(config, family.expert_count), config.hidden_size
    inner = getattr(config, "moe_intermediate_size", None) or config.intermediate_size
    block = family.router.partition(".")[0]
    experts = _experts(family, tensors, count, inner, hidden)
    weights = tensors.linear(family.router, "ffn_gate_inp", (count, hidden), family.is_gpt_oss)
    weights |= {f"{block}.experts.{name}": weight for name, weight in experts.items()}
    if family.gates_shared_expert:
        shared = config.shared_expert_intermediate_size
        weights |= _dense(config, tensors, "mlp.shared_expert", shared, "_shexp")
        weights |= tensors.linear("mlp.shared_expert_gate", "ffn_gate_inp_shexp", (1, hidden))
    if family.routes_as_deepseek:
        shared = inner * config.n_shared_experts
        weights |= _dense(config, tensors, "mlp.shared_experts", shared, "_shexp")
        weights["mlp.gate.e_score_correction_bias"] = tensors.vector("exp_probs_b.bias", count)
    return weights


def _dense(config: Any, tensors: Tensors, block: str, inner: int, suffix: str = "") -> Weights:
    hidden, has_bias = config.hidden_size, getattr(config, "mlp_bias", False)
    return {
        **tensors.linear(f"{block}.gate_proj", f"ffn_gate{suffix}", (inner, hidden), has_bias),
        **tensors.linear(f"{block}.up_proj", f"ffn_up{suffix}", (inner, hidden), has_bias),
        **tensors.linear(f"{block}.down_proj", f"ffn_down{suffix}", (hidden, inner), has_bias),
    }


def _experts(
    family: Family, tensors: Tensors, count: int, inner: int, hidden: int
) -> dict[str, Encoded]:
    halves, shape = ("ffn_gate_exps", "ffn_up_exps"), (count, 2 * inner, hidden)
    if tensors.has("ffn_gate_up_exps.weight"):
        gate_up = tensors.matrix("ffn_gate_up_exps.weight", shape)
    else:
        bands = tuple(tensors.band(f"{half}.weight", (count, inner, hidden)) for half in halves)
        gate_up = Encoded(shape, bands, hidden)
    down = tensors.matrix("ffn_down_exps.weight", (count, hidden, inner))
    if not family.is_gpt_oss:
        return {"gate_up_proj": gate_up, "down_proj": down}
    # Its matrices have inputs for rows, and its gate and up alternate.
    bands = tuple(tensors.vectors(f"{half}.bias", (count, inner)) for half in halves)
    return {
        "gate_up_proj": _transposed(gate_up._replace(weave=(2, inner))),
        "gate_up_proj_bias": Encoded((count, 2 * inner), bands, inner, is_transposed=True),
        "down_proj": _transposed(down),
        "down_proj_bias": tensors.matrix("ffn_down_exps.bias", (count, hidden)),
    }


def _transposed(weight: Encoded) -> Encoded:
    count, rows, columns = weight.shape
    return weight._replace(shape=(count, columns, rows), is_transposed=True)
