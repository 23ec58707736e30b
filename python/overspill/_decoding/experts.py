"""Mixture-of-experts layers that read only the experts which their router chose.

It takes every layer that transformers' `use_experts_implementation` describes: stacked matrices,
and flags that say how they are applied.
"""

import inspect
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn import functional
from torch.utils.dlpack import to_dlpack
from transformers.integrations import moe

from .._native import Memory
from .._runtime.runtime import Runtime
from .._runtime.tracker import find_held
from .._torch import interop, opaque, private
from .._torch.override import ends_in_its_class
from .._torch.patches import is_stock
from .expert_pairs import apply_by_pairs, host_products, pair_products
from .expert_updates import Update, add_updates, apply_by_groups, call_opaquely
from .stacks import EncodedStack, Stack, stack_of

_FLAGS = "has_gate", "has_bias", "is_transposed", "is_concatenated"
_UNKNOWN_FLAGS = inspect.signature(moe.use_experts_implementation).parameters.keys() - {
    "experts_class",
    "experts_interface",
    "has_post_expert_norm",
    *_FLAGS,
}
_MOST_UNGROUPED_TOKENS = 2  # More share so many experts that grouping them by expert pays.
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


def is_as_shipped(layer: Any, forward: Callable[..., Any]) -> bool:
    """Whether `forward` would run transformers' own code, with PyTorch's own products."""
    return (
        all(itertools.starmap(is_stock, private.EXPERT_PRODUCTS))
        and _runs_stock_code(layer)
        and ends_in_its_class(forward, layer, "forward")
    )


class RoutedExperts:
    """Wraps the forward method of such a layer, whose experts are encoded or are a table's.

    The stock code would decode a whole stack, so encoded experts also come here when they are
    resident, or when the pass needs gradients. Resident floats come here where `Stack` says so.
    """

    def __init__(
        self, layer: Any, names: tuple[str, str], runtime: Runtime, table: int | None
    ) -> None:
        self._layer = weakref.ref(layer)
        self._names = names
        self._up, self._down = (stack_of(getattr(layer, n), layer.is_transposed) for n in names)
        self._stacks = self._up, self._down
        self._is_encoded = EncodedStack in map(type, self._stacks)
        self._runtime = runtime
        self._table = table

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if len(args) + len(kwargs) == 3:
            if self.applies(forward):
                return self.call(*args, **kwargs)
            self._note_if_only_unserved(forward, args[0] if args else kwargs.get("hidden_states"))
        return forward(*args, **kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _note_if_only_unserved(self, forward: Callable[..., Any], inputs: Any) -> None:
        if type(inputs) is torch.Tensor and self._is_as_loaded(forward):
            self._note_whole_fetch(inputs.shape[:-1].numel())

    def _note_whole_fetch(self, tokens: int) -> None:
        if self._table is not None:
            self._runtime.handle.note_whole_fetch(self._table, tokens)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def call(
        self,
        hidden_states: torch.Tensor,
        top_k_index: torch.Tensor,
        top_k_weights: torch.Tensor,
        updates: Sequence[Update] = (),
    ) -> torch.Tensor:
        hidden_states = hidden_states.resolve_neg()  # The engine reads its memory as it is.
        operands = hidden_states, top_k_index, top_k_weights
        if torch.is_grad_enabled():
            return apply_by_groups(self._layer(), self._names, *operands, updates)
        stacks, handle = self._stacks, self._runtime.handle
        leases = self._lease_for_a_recording(top_k_index)
        products = leases and host_products(handle, stacks, leases, top_k_index)
        if products := products or pair_products(handle, stacks, top_k_index):
            inputs = hidden_states.to(self._down.dtype)
            outputs = apply_by_pairs(
                self._layer(), self._names, products, inputs, top_k_index, updates
            )
            return _weighted_sum(outputs, top_k_weights).to(hidden_states.dtype)
        return call_opaquely(self._run_or_fetch, operands, updates)

    def _lease_for_a_recording(self, choices: torch.Tensor) -> list[Memory] | None:
        """Both stacks, if a replay on the CPU could go straight to their products."""
        if opaque.listening.listener is None or not choices.is_cpu:
            return None
        stacks = self._stacks
        if (
            torch.is_autocast_enabled("cpu")
            or not (choices.numel() > 0 and len(choices) <= _MOST_UNGROUPED_TOKENS)
            or not all(stack.most_rows_on_host and stack.is_resident() for stack in stacks)
        ):
            return None
        leases = [lease for stack in stacks if (lease := stack.if_resident())]
        return leases if len(leases) == len(stacks) else None

    def _run_or_fetch(self, *operands: Any, updates: Sequence[Update] = ()) -> torch.Tensor:
        layer: Any = self._layer()
        result = self._run(layer, updates, *operands)
        if result is None and updates:
            return apply_by_groups(layer, self._names, *operands, updates=updates)  # type: ignore[misc]
        return type(layer).forward(layer, *operands) if result is None else result

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def applies(self, forward: Callable[..., Any]) -> bool:
        return self._is_as_loaded(forward) and (
            self._is_encoded or self._reads_records() or self._takes_resident_floats()
        )

    def _takes_resident_floats(self) -> bool:
        if not all(each.is_routed_if_resident() and each.is_resident() for each in self._stacks):
            return False
        layer: Any = self._layer()
        # Not in training, where a pass without gradients must agree with one that has them.
        return self._runtime.device.type == "cuda" or not (
            layer.training or torch.is_autocast_enabled("cpu") or private.transforms_functions()
        )

    def _is_as_loaded(self, forward: Callable[..., Any]) -> bool:
        """Not if PEFT, or the user, has put other weights or other code in the layer."""
        layer = self._layer()
        stacks = [getattr(layer, name) for name in self._names]
        return (
            not (
                private.transforms_functions() if self._is_encoded else private.takes_derivatives()
            )
            and private.operators_are_stock()
            and is_as_shipped(layer, forward)
            and stacks[0] is self._up.parameter()
            and stacks[1] is self._down.parameter()
            and all(map(find_held, stacks))
        )

    def _reads_records(self) -> bool:
        return self._table is not None and self._runtime.handle.reads_records(self._table)

    def _run(
        self,
        layer: Any,
        updates: Sequence[Update],
        hidden_states: torch.Tensor,
        top_k_index: torch.Tensor,
        top_k_weights: torch.Tensor,
    ) -> torch.Tensor | None:
        """None if another thread has just made the engine stop serving these records."""
        if len(top_k_index) == 0:
            return torch.zeros_like(hidden_states)
        up, down = self._up, self._down
        inputs = hidden_states.to(down.dtype).contiguous()
        work = _ExpertPass(layer, self._names, self._stacks, inputs, top_k_index, updates)
        most_rows = min(up.most_rows_on_host, down.most_rows_on_host)
        on_host = inputs.is_cpu and not torch.is_autocast_enabled("cpu")

        def apply(experts: int | tuple[int, tuple[Memory, Memory] | None]) -> bool:
            return self._runtime.handle.apply_experts(
                experts,
                up.form,
                down.form,
                to_dlpack(top_k_index.to("cpu", torch.int64).contiguous()),
                (to_dlpack(inputs), to_dlpack(work.outputs), interop.DTYPES[down.dtype], most_rows)
                if on_host
                else None,
                work.activate,
                work.compute,
                private.current_stream(inputs.device),
            )

        table = self._table
        if not (table is not None and apply(table)):
            if not (self._is_encoded or self._takes_resident_floats()):
                return None
            self._note_whole_fetch(len(inputs))
            # There may be no room to fetch one beside the other.
            ups, downs = up.if_resident(), down.if_resident()
            apply((up.experts, (ups, downs) if ups and downs else None))
        return _weighted_sum(work.finish(), top_k_weights).to(hidden_states.dtype)


def _weighted_sum(outputs: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return (outputs.view(*weights.shape, -1) * weights.unsqueeze(-1)).sum(dim=1)


class _ExpertPass:
    """PyTorch's part of one call of a layer. A row is one choice of one token.

    The engine calls `activate` or `compute` for each batch of experts.
    """

    def __init__(
        self,
        layer: Any,
        names: tuple[str, str],
        stacks: tuple[Stack, Stack],
        inputs: torch.Tensor,
        choices: torch.Tensor,
        updates: Sequence[Update],
    ) -> None:
        self._layer = layer
        self._stacks = stacks
        self._inputs = inputs
        self._experts = choices.reshape(-1)  # By row. Any number past the last stands for none.
        self._rows_per_token = choices.shape[1]
        # Copies, since fetching one in the middle of the pass could move the cache.
        self._biases = [getattr(layer, f"{name}_bias").clone() for name in names if layer.has_bias]
        self.outputs = inputs.new_zeros((len(self._experts), stacks[1].form.rows))
        self._updates = updates
        if updates:  # They are applied to all rows at once, before and after the experts.
            count = len(self._experts)
            added = inputs.new_zeros((count, stacks[0].form.rows))
            self._added = add_updates(added, inputs, self._experts, updates, 0)
            self._inner = inputs.new_zeros((count, stacks[1].form.columns))

    def activate(self, rows: NDArray[np.int64], projected: Any) -> Any:
        """For a batch whose products are the engine's. Values cross as DLPack capsules."""
        inner = self._activated(torch.from_dlpack(projected), rows)
        return to_dlpack(inner.to(self.outputs.dtype).contiguous())

    def compute(
        self,
        rows: NDArray[np.int64],
        counts: list[int],
        experts: list[int],
        ups: list[Memory],
        downs: list[Memory],
    ) -> None:
        """`rows` has `counts` for each expert in turn."""
        indices = interop.upload(torch.from_numpy(rows), self._inputs.device)
        up, down = self._stacks
        inputs = self._inputs[indices // self._rows_per_token]
        projected = up.products(inputs, counts, experts, ups)
        outputs = down.products(self._activated(projected, indices), counts, experts, downs)
        self.outputs[indices] = outputs.to(self.outputs.dtype)

    def finish(self) -> torch.Tensor:
        outputs = self.outputs
        if self._updates:
            add_updates(outputs, self._inner, self._experts, self._updates, 1)
        if self._biases:
            padded = functional.pad(self._biases[1], (0, 0, 0, 1))
            outputs += padded[self._experts.clamp(max=len(padded) - 1)]
        if getattr(self._layer, "has_post_expert_norm", False):
            outputs = private.apply_post_expert_norm(self._layer, outputs, self._experts)
        return outputs

    def _activated(self, projected: torch.Tensor, rows: Any) -> torch.Tensor:
        layer = self._layer
        if self._updates:
            projected += self._added[rows]
        if self._biases:
            projected += self._biases[0][self._experts[rows]]
        inner = private.apply_activation(layer, projected)
        if self._updates:
            self._inner[rows] = inner.to(self._inner.dtype)
        return inner
