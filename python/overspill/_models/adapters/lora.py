"""Adding a new LoRA adapter, through PEFT. Callers check that it is installed."""

import copy
import os
import re
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ..._base.errors import first_line
from ..._decoding.experts import stack_names
from ..._native import Error
from ..towers import towers
from .batched_experts import batched_stack_names
from .token_rows import compute_by_rows, tables_to_train, trained_rows

# A state-space layer hands these weights to its kernel, and does not call their layers.
_BYPASSED_IN_MAMBA = "out_proj", "dt_proj"
# A dense layer's names for what experts keep in one stack.
_JOINED, _HALVES = "gate_up_proj", ("gate_proj", "up_proj")


def add_lora(
    model: Any,
    rank: int,
    alpha: float,
    targets: Sequence[str],
    tokens: Sequence[int] = (),
    selective: bool = True,
    experts: bool = True,
) -> Any:
    """Without `targets`, adapts every linear layer and expert that can take it, but not the head.

    The rows of `tokens` in the embeddings and the head are trained in full. Unless `selective`,
    layers that training would never change get an adapter too. Unless `experts`, only PEFT
    says which of those get one.
    """
    import peft

    modules = {f".{name}": module for name, module in model.named_modules()}
    unfit, choices = _unfit_layers(model), _choices(model)
    stacks = _stacks_of_experts(model) if experts else {}
    for target in (each for each in targets if each not in stacks):
        # PEFT passes over a misspelt one if any other matches.
        if not (found := [name[1:] for name in modules if name.endswith(f".{target}")]):
            raise Error(f"the model has no layer named {target}. {choices}")
        if unfit.issuperset(found):
            raise Error(f"{target} is not a plain linear layer, and LoRA needs one. {choices}")
    layers = [target for target in targets if any(name.endswith(f".{target}") for name in modules)]
    skipped = {_in_any_layer(name) for name in unfit}
    if selective and not targets:
        skipped |= {_in_any_layer(name) for name in _bypassed_layers(model)}
        skipped |= {rf"{re.escape(name)}(\..*)?" for name in towers(model)}
        skipped |= {rf"{re.escape(name)}\.\d+" for name in _lists_taken_for_layers(model)}
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=int(alpha) if alpha == int(alpha) else alpha,  # type: ignore[arg-type]
        target_modules=layers if targets else "all-linear",
        target_parameters=_chosen_stacks(stacks, targets, layers) or None,
        exclude_modules="|".join(sorted(skipped)) or None,
        trainable_token_indices=tables_to_train(model, tokens, targets),
    )
    # The adapter names its base, and must find it from any working directory.
    if os.path.exists(model.name_or_path):
        model.name_or_path = os.path.abspath(model.name_or_path)
    try:
        return wrap(model, config)
    except (ValueError, TypeError) as error:
        raise Error(
            f"PEFT cannot adapt these layers: {first_line(error).rstrip('(. ')}. {choices}"
        ) from error


def wrap(model: Any, config: Any) -> Any:
    """With a fresh adapter of PEFT's `config`."""
    import peft

    if model.config.model_type == "reformer":  # Its reversible layers hide from autograd otherwise.
        model.enable_input_require_grads()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out|You have passed exclude_modules")
        return compute_by_rows(peft.get_peft_model(model, config))


@torch.no_grad()
def add_token_rows(adapted: Any, tokens: Sequence[int]) -> Any:
    """The same adapter in a new wrapper, where it also trains the rows of `tokens`."""
    config = copy.deepcopy(adapted.active_peft_config)
    trained = {name: p for name, p in adapted.named_parameters() if p.requires_grad}
    earlier = trained_rows(adapted)
    adapted_already = [*adapted.targeted_module_names, *(config.modules_to_save or ())]
    base = adapted.unload()
    tokens = sorted({*tokens, *(token for own, _ in earlier.values() for token in own)})
    config.trainable_token_indices = {name: own for name, (own, _) in earlier.items()} | (
        tables_to_train(base, tokens, adapted_already) or {}
    )
    # These have changed the base already, and would do so again.
    once = config.init_lora_weights, config.layer_replication
    config.init_lora_weights, config.layer_replication = True, None
    adapted = wrap(base, config)
    config.init_lora_weights, config.layer_replication = once
    for name, parameter in adapted.named_parameters():
        if name in trained and "trainable_tokens" not in name:
            parameter.copy_(trained[name])
    for name, (own, rows) in trained_rows(adapted).items():
        if name in earlier:
            rows[[own.index(token) for token in earlier[name][0]]] = earlier[name][1].to(rows)
    return adapted


def check_loadable(adapted: Any) -> None:
    """PEFT renames an adapter's tensors as it would the model's, and for some models loses them."""
    import peft

    own = {name: p.detach() for name, p in adapted.named_parameters() if p.requires_grad}
    saved = peft.get_peft_model_state_dict(adapted, dict(own), save_embedding_layers=False)
    result: Any = peft.set_peft_model_state_dict(adapted, saved)
    if lost := own.keys() & result.missing_keys:
        layers = {_layer_of(adapted, name) for name in lost}
        adapted_layers = {_layer_of(adapted, name) for name in own if ".lora_" in name}
        others = ",".join(sorted(adapted_layers - layers))
        raise Error(
            f"PEFT could not load this adapter again, because it does not find the tensors of "
            f"{', '.join(sorted(layers))} in this model. "
            + (f"Give --lora-targets {others}." if others else "Try other layers, or no --lora.")
        )


def _stacks_in(module: nn.Module) -> Sequence[str]:
    return stack_names(module) or batched_stack_names(module)


def _stacks_of_experts(model: nn.Module) -> dict[str, set[str]]:
    """Their names in PEFT's `target_parameters`, by each name that a target may give them."""
    found: dict[str, set[str]] = {}
    for path, module in model.named_modules():
        for name in _stacks_in(module):
            short = f"{path.rpartition('.')[2]}.{name}"
            for target in (name, short, *_HALVES * (name == _JOINED)):
                found.setdefault(target, set()).add(short)
    return found


def _chosen_stacks(
    stacks: dict[str, set[str]], targets: Sequence[str], layers: list[str]
) -> list[str]:
    """`layers` are the targets that name modules."""
    halves = [half for half in _HALVES if half in targets]
    if len(halves) == 1 and halves[0] not in layers:
        raise Error(f"the experts join {' and '.join(_HALVES)}. Give --lora-targets both.")
    chosen = set(targets or stacks).difference(halves if len(halves) == 1 else ())
    return sorted({name for target in chosen for name in stacks.get(target, ())})


def _layer_of(adapted: nn.Module, tensor: str) -> str:
    """As a target would name it."""
    path, is_lora, _ = tensor.partition(".lora_")
    stack = getattr(adapted.get_submodule(path), "parameter_name", None) if is_lora else None
    return path.rpartition(".")[2] if stack in (None, "weight") else str(stack)


def _in_any_layer(name: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\\\.)", r"\\d+", re.escape(name))


def _unfit_layers(model: nn.Module) -> set[str]:
    """Those that only inherit from Linear, such as routers that also return their choices."""
    layers = {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear)}
    samples = {type(m): m for m in layers.values() if type(m).forward is not nn.Linear.forward}
    unfit = {kind for kind, sample in samples.items() if not _acts_as_linear(sample)}
    return {name for name, layer in layers.items() if type(layer) in unfit}


@torch.no_grad()
def _acts_as_linear(layer: nn.Linear) -> bool:
    weight = layer.weight
    dtype = weight.dtype if weight.is_floating_point() else torch.float32
    try:
        result = layer(torch.zeros(1, 3, layer.in_features, dtype=dtype, device=weight.device))
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        if isinstance(error, Error | torch.OutOfMemoryError):
            raise
        return False
    return isinstance(result, torch.Tensor) and result.shape == (1, 3, layer.out_features)


def _bypassed_layers(model: nn.Module) -> set[str]:
    return {
        f"{name}.{part}"
        for name, module in model.named_modules()
        if hasattr(module, "A_log") and hasattr(module, "D")
        for part in _BYPASSED_IN_MAMBA
        if hasattr(module, part)
    }


def _lists_taken_for_layers(model: nn.Module) -> set[str]:
    """PEFT may shorten a linear layer's name to `0`, which the first of any list has too."""
    numbered = [
        (name.rpartition(".")[0], isinstance(module, nn.Linear))
        for name, module in model.named_modules()
        if name.rpartition(".")[2].isdecimal()
    ]
    with_linear = {name for name, is_linear in numbered if is_linear}
    others = {name for name, _ in numbered} - with_linear if with_linear else set()
    return {name for name in others if not name.startswith(tuple(towers(model)))}


def _choices(model: Any) -> str:
    kinds = {
        name.rpartition(".")[2]
        for name, module in model.named_modules()
        if type(module).__name__.endswith(("Linear", "Linear4bit", "Conv1D"))
    }
    kinds.update(name for module in model.modules() for name in _stacks_in(module))
    names = sorted(kind for kind in kinds if not kind.isdecimal())  # A number names any layer.
    return f"Give --lora-targets some of: {', '.join(names)}."
