"""Mixture-of-experts layers that read only the experts which their router chose.

It takes every layer that transformers' `use_experts_implementation` describes: stacked matrices,
and flags that say how they are applied.
"""

import inspect
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn import functional
from torch.utils.dlpack import to_dlpack
from transformers.integrations import moe

from .._runtime.runtime import Runtime
from .._runtime.tracker import find_held, tracker_of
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
        likes = [tracker_of(getattr(layer, name)).weight.like for name in names]
        up, down = (like[0].contiguous() for like in likes)
        self._layouts = (
            interop.layout_of(up, runtime.device),
            interop.layout_of(down, runtime.device),
        )
        self._dtype = down.dtype
        self._width = down.shape[1 if layer.is_transposed else 0]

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
        inputs = hidden_states.to(self._dtype).contiguous()
        work = _ExpertPass(layer, self._names, inputs, top_k_index, self._width)
        runs_on_host = not (layer.is_transposed or torch.is_autocast_enabled("cpu"))
        is_served = self._runtime.handle.apply_experts(
            self._table,
            self._layouts,
            to_dlpack(top_k_index.to("cpu", torch.int64).contiguous()),
            (to_dlpack(inputs), to_dlpack(work.outputs))
            if inputs.is_cpu and runs_on_host
            else None,
            work.activate,
            work.compute,
            private.current_stream(inputs.device),
        )
        if not is_served:
            return None
        weighted = work.finish().view(tokens, chosen, -1) * top_k_weights.unsqueeze(-1)
        return weighted.sum(dim=1).to(hidden_states.dtype)


class _ExpertPass:
    """PyTorch's part of one call of a layer. A row is one choice of one token.

    The engine calls `activate` or `compute` for each batch of experts, with DLPack capsules.
    """

    def __init__(
        self,
        layer: Any,
        names: tuple[str, str],
        inputs: torch.Tensor,
        choices: torch.Tensor,
        width: int,
    ) -> None:
        self._layer = layer
        self._inputs = inputs
        self._experts = choices.reshape(-1)  # By row. Any number past the last stands for none.
        self._rows_per_token = choices.shape[1]
        # Copies, since fetching one in the middle of the pass could move the cache.
        self._biases = [getattr(layer, f"{name}_bias").clone() for name in names if layer.has_bias]
        self.outputs = inputs.new_zeros((len(self._experts), width))

    def activate(self, rows: NDArray[np.int64], projected: Any) -> Any:
        """For a batch whose products are the engine's."""
        inner = self._activated(torch.from_dlpack(projected), rows)
        return to_dlpack(inner.to(self.outputs.dtype).contiguous())

    def compute(
        self, rows: NDArray[np.int64], counts: list[int], ups: list[Any], downs: list[Any]
    ) -> None:
        """`rows` has `counts` for each expert in turn."""
        indices = torch.from_numpy(rows).to(self._inputs.device, non_blocking=True)
        projected = self._products(self._inputs[indices // self._rows_per_token], counts, ups)
        outputs = self._products(self._activated(projected, indices), counts, downs)
        self.outputs[indices] = outputs.to(self.outputs.dtype)

    def finish(self) -> torch.Tensor:
        outputs = self.outputs
        if self._biases:
            padded = functional.pad(self._biases[1], (0, 0, 0, 1))
            outputs += padded[self._experts.clamp(max=len(padded) - 1)]
        if getattr(self._layer, "has_post_expert_norm", False):
            outputs = private.apply_post_expert_norm(self._layer, outputs, self._experts)
        return outputs

    def _activated(self, projected: torch.Tensor, rows: Any) -> torch.Tensor:
        layer = self._layer
        if self._biases:
            projected += self._biases[0][self._experts[rows]]
        return private.apply_gate(layer, projected) if layer.has_gate else layer.act_fn(projected)

    def _products(
        self, inputs: torch.Tensor, counts: list[int], matrices: list[Any]
    ) -> torch.Tensor:
        product: Any = torch.matmul if self._layer.is_transposed else functional.linear
        pairs = zip(inputs.split(counts), matrices, strict=True)
        return torch.cat([product(rows, torch.from_dlpack(each)) for rows, each in pairs])
