"""Mixture-of-experts layers that read only the experts which their router chose.

It takes every layer that transformers' `use_experts_implementation` describes: stacked matrices,
and flags that say how they are applied.
"""

import inspect
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers.integrations import moe

from .._native import Memory
from .._runtime.runtime import Runtime
from .._runtime.tracker import find_held, find_tracker
from .._torch import interop, private
from .._torch.override import ends_in_its_class
from .._torch.patches import is_stock

_FLAGS = "has_gate", "has_bias", "is_transposed", "is_concatenated"
_UNKNOWN_FLAGS = inspect.signature(moe.use_experts_implementation).parameters.keys() - {
    "experts_class",
    "experts_interface",
    "has_post_expert_norm",
    *_FLAGS,
}
_STOCK_IMPLEMENTATIONS = None, "auto", "eager", "batched_mm", "grouped_mm"
# With more tokens for each expert than this, PyTorch's matrix products are the faster.
_MOST_TOKENS_FOR_VECTOR_PRODUCTS = 2

_Ready = Sequence[tuple[int, Sequence[Memory]]]


def _runs_stock_code(layer: Any) -> bool:
    code = getattr(type(layer).forward, "__code__", None)
    return (
        code is not None
        and code.co_filename == moe.use_experts_implementation.__code__.co_filename
        and all(hasattr(layer, flag) for flag in _FLAGS)
        and private.experts_implementation(layer.config) in _STOCK_IMPLEMENTATIONS
    )


def stack_names(module: nn.Module) -> tuple[str, str] | None:
    """The names of its two stacks of matrices, if it is such a layer."""
    if not _runs_stock_code(module) or any(getattr(module, flag, False) for flag in _UNKNOWN_FLAGS):
        return None
    names = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
    stacks: list[Any] = [private.own_parameters(module).get(name) for name in names]
    if any(stack is None or stack.dim() != 3 for stack in stacks):
        return None
    return names if len({(len(stack), stack.dtype) for stack in stacks}) == 1 else None


class RoutedExperts:
    """Wraps the forward method of such a layer, whose experts are one of the engine's tables."""

    def __init__(
        self,
        layer: nn.Module,
        names: tuple[str, str],
        runtime: Runtime,
        table: int,
    ) -> None:
        self._layer = weakref.ref(layer)
        self._names = names
        self._stacks = [weakref.ref(getattr(layer, name)) for name in names]
        self._runtime = runtime
        self._table = table

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        applies = len(args) + len(kwargs) == 3 and self._applies(forward)
        result = self._run(self._layer(), *args, **kwargs) if applies else None
        return forward(*args, **kwargs) if result is None else result

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _applies(self, forward: Callable[..., Any]) -> bool:
        """Not if an adapter, or the user, has put other weights or other code in the layer."""
        layer = self._layer()
        stacks = [getattr(layer, name) for name in self._names]
        return (
            not private.takes_derivatives()
            and private.operators_are_stock()
            and all(itertools.starmap(is_stock, private.EXPERT_PRODUCTS))
            and _runs_stock_code(layer)
            and ends_in_its_class(forward, layer, "forward")
            and all(now is loaded() for now, loaded in zip(stacks, self._stacks, strict=True))
            and all(map(find_held, stacks))
            and self._runtime.handle.reads_records(self._table)
        )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _run(
        self,
        layer: Any,
        hidden_states: torch.Tensor,
        top_k_index: torch.Tensor,
        top_k_weights: torch.Tensor,
    ) -> torch.Tensor | None:
        """None if another thread has just made the engine stop serving these records."""
        tokens, chosen = top_k_index.shape
        if tokens == 0:
            return torch.zeros_like(hidden_states)
        handle, experts = self._runtime.handle, top_k_index.reshape(-1)
        up, down = (
            _Projection(self._runtime, layer, name, part) for part, name in enumerate(self._names)
        )
        # A row is one choice of one token. Any number past the last expert stands for none.
        by_expert = experts.argsort(stable=True)
        uses = experts.bincount(minlength=up.experts)[: up.experts].tolist()
        starts = [0, *itertools.accumulate(uses)]
        inputs = hidden_states.to(up.dtype)
        outputs = inputs.new_zeros((len(experts), down.outputs))
        stream = private.current_stream(inputs.device)
        with handle.request_records(self._table, uses, tokens, stream) as request:
            if not request:
                return None
            while ready := handle.next_records(request):
                rows = torch.cat([by_expert[starts[i] : starts[i + 1]] for i, _ in ready])
                counts = [uses[i] for i, _ in ready]
                inner = up(inputs[rows // chosen], ready, counts)
                inner = private.apply_gate(layer, inner) if layer.has_gate else layer.act_fn(inner)
                outputs[rows] = down(inner, ready, counts).to(outputs.dtype)
        if getattr(layer, "has_post_expert_norm", False):
            outputs = private.apply_post_expert_norm(layer, outputs, experts)
        weighted = outputs.view(tokens, chosen, -1) * top_k_weights.unsqueeze(-1)
        return weighted.sum(dim=1).to(hidden_states.dtype)


class _Projection:
    """One of a layer's stacks."""

    def __init__(self, runtime: Runtime, layer: Any, name: str, part: int) -> None:
        tracker = find_tracker(getattr(layer, name))
        assert tracker is not None
        self._runtime = runtime
        self._part = part
        self._is_transposed: bool = layer.is_transposed
        self.experts, *self._shape = tracker.weight.like.shape
        self.outputs = self._shape[1 if self._is_transposed else 0]
        self.dtype = tracker.weight.like.dtype
        # A copy, since fetching it in the middle of a request could move the cache.
        self._bias = getattr(layer, f"{name}_bias").clone() if layer.has_bias else None

    def __call__(self, inputs: torch.Tensor, ready: _Ready, counts: list[int]) -> torch.Tensor:
        """`inputs` has `counts` rows for each expert in turn."""
        matrices = [parts[self._part] for _, parts in ready]
        if (
            inputs.is_cpu
            and inputs.dtype == self.dtype
            and len(inputs) <= _MOST_TOKENS_FOR_VECTOR_PRODUCTS * len(ready)
            and not (self._is_transposed or torch.is_autocast_enabled("cpu"))
        ):
            outputs = self._vector_products(inputs.contiguous(), _repeat(matrices, counts))
        else:
            outputs = self._matrix_products(inputs.split(counts), matrices)
        if self._bias is not None:
            outputs += self._bias[_repeat([expert for expert, _ in ready], counts)]
        return outputs

    def _vector_products(self, inputs: torch.Tensor, matrices: list[Memory]) -> torch.Tensor:
        outputs = inputs.new_empty((len(inputs), self.outputs))
        self._runtime.handle.multiply(
            interop.DTYPES[self.dtype],
            matrices,
            self.outputs,
            self._shape[1],
            inputs.view(len(matrices), self._shape[1]).data_ptr(),
            outputs.data_ptr(),
        )
        return outputs

    def _matrix_products(
        self, inputs: Sequence[torch.Tensor], matrices: list[Memory]
    ) -> torch.Tensor:
        like = torch.empty(self._shape, dtype=self.dtype, device="meta")
        layout = interop.layout_of(like, self._runtime.device)
        product: Any = torch.matmul if self._is_transposed else functional.linear
        pairs = zip(inputs, matrices, strict=True)
        return torch.cat([product(rows, interop.as_tensor(each, layout)) for rows, each in pairs])


def _repeat(values: Sequence[Any], counts: Sequence[int]) -> list[Any]:
    return [value for value, count in zip(values, counts, strict=True) for _ in range(count)]
