"""LoRA on experts whose own code multiplies by each whole stack, as Llama 4's does."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ..._torch import private

_STACKS = "gate_up_proj", "down_proj"


class Term(NamedTuple):
    """It adds `scale * left @ right` to the layer's parameter of that name."""

    name: str
    left: torch.Tensor
    right: torch.Tensor
    scale: float


def multiplies_in_batches(layer: nn.Module) -> bool:
    """Only transformers' own: another's could pass a stack to code that no mode sees."""
    forward: Any = type(layer).forward
    return (
        getattr(forward, "__module__", "").startswith("transformers.")
        and hasattr(forward, "__code__")
        and "bmm" in forward.__code__.co_names
    )


def batched_stack_names(layer: nn.Module) -> list[str]:
    """Those that an adapter can have as targets, if it is such a layer."""
    own = private.own_parameters(layer) if multiplies_in_batches(layer) else {}
    return [name for name in _STACKS if (stack := own.get(name)) is not None and stack.dim() == 3]


def run_with_terms(
    layer: nn.Module, terms: Sequence[Term], operands: Sequence[torch.Tensor]
) -> torch.Tensor:
    with _AddingTerms(layer, terms):
        return type(layer).forward(layer, *operands)  # type: ignore[no-any-return]


class _AddingTerms(torch.overrides.TorchFunctionMode):
    """To the products with a stack. Any other use of its values gets the full update."""

    def __init__(self, layer: nn.Module, terms: Sequence[Term]) -> None:
        super().__init__()
        self._terms = [(getattr(layer, term.name), term) for term in terms]

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.bmm and not kwargs:
            inputs = self._updated(args[0])
            outputs = torch.bmm(inputs, args[1])
            for term in self._terms_for(args[1]):
                outputs = outputs.baddbmm(inputs @ term.left, term.right, alpha=term.scale)
            return outputs
        if private.function_name(function) not in ("shape", "size", "dtype", "device"):
            args, kwargs = private.tree_map_only(torch.Tensor, self._updated, (args, kwargs))
        return function(*args, **kwargs or {})

    def _terms_for(self, tensor: torch.Tensor) -> list[Term]:
        return [term for stack, term in self._terms if stack is tensor]

    def _updated(self, tensor: torch.Tensor) -> torch.Tensor:
        for term in self._terms_for(tensor):
            tensor = tensor.baddbmm(term.left, term.right, alpha=term.scale)
        return tensor
