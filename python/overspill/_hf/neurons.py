"""Feed-forward layers that read only the neurons which fire, from a pack.

The model's own code still calls the layer's two or three `Linear` modules in turn. The first gives
the neurons' scores, and the last does the rest of the work, ignoring what was made of them.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from .. import _interop as interop
from .. import _torch_private as private
from .._native import Access
from .._override import override
from .._pack import PackedLayer
from .._runtime import Runtime
from .products import are_few_vectors, multiply_vectors

# The kernel reads the matrix for each. With many more, widening it once for PyTorch is the faster.
_MOST_TOKENS_FOR_VECTOR_PRODUCTS = 32


class Predictor:
    """Scores neurons with two thin matrices and a bias, which are the engine's from `first` on."""

    def __init__(self, runtime: Runtime, first: int, layer: PackedLayer) -> None:
        self._runtime = runtime
        self._first = first
        shapes = (layer.rank, layer.width), (layer.neurons, layer.rank), (layer.neurons,)
        likes = (
            torch.empty(shape, dtype=part.dtype, device="meta")
            for shape, part in zip(shapes, (layer.a, layer.b, layer.c), strict=True)
        )
        self._layouts = [interop.layout_of(like, runtime.device) for like in likes]

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        """Holds one at a time, which is all that the smallest budget has room for."""
        return self._multiply(self._multiply(inputs, 0), 1).add_(self._fetch(2))

    def _multiply(self, inputs: torch.Tensor, part: int) -> torch.Tensor:
        matrix = self._fetch(part)
        most = 1 if matrix.dtype == inputs.dtype else _MOST_TOKENS_FOR_VECTOR_PRODUCTS
        if are_few_vectors(inputs, matrix.shape[1], most):
            return multiply_vectors(self._runtime.engine, inputs, matrix)
        return functional.linear(inputs, matrix.to(inputs.dtype))

    def _fetch(self, part: int) -> torch.Tensor:
        stream = private.current_stream(self._runtime.device)
        memory = self._runtime.engine.fetch_weight(self._first + part, Access.READ, stream, False)
        return interop.as_tensor(memory, self._layouts[part])


class _Call(threading.local):
    """How far this thread is through the layer."""

    is_sparse = False
    inputs: torch.Tensor
    scores: torch.Tensor


class SparseLayer:
    def __init__(
        self,
        model: nn.Module,
        layer: PackedLayer,
        runtime: Runtime,
        table: int,
        predictor: Predictor | None,
    ) -> None:
        """Wraps the forward methods of the layer's modules."""
        self._runtime = runtime
        self._table = table
        self._predictor = predictor
        self._call = _Call()
        parent = model.get_submodule(layer.name)
        self._names = [path and path.rpartition(".")[2] for path in (layer.first, layer.up)]
        self._down_name = layer.down.rpartition(".")[2]
        self._parent = weakref.ref(parent)
        override(parent, "forward", self._whole)
        for path, step in (
            (layer.first, self._first),
            (layer.up, self._up),
            (layer.down, self._down),
        ):
            if path is not None:
                override(model.get_submodule(path), "forward", step)
        self._as_loaded = [weakref.ref(each) for each in _identity_of(self._parts(parent))]

    def _parts(self, parent: nn.Module) -> list[nn.Module]:
        """The modules that the layer's result depends on."""
        linears = [getattr(parent, name) for name in (*self._names, self._down_name) if name]
        between = [child for child in parent.children() if type(child) in (nn.ReLU, nn.Dropout)]
        return [*linears, *between]

    def _is_as_packed(self, parent: nn.Module) -> bool:
        """An adapter, a hook or a new weight would be passed over. The engine watches values."""
        parts = self._parts(parent)
        now = _identity_of(parts)
        return (
            len(now) == len(self._as_loaded)
            and all(each is then() for each, then in zip(now, self._as_loaded, strict=True))
            and not any(part.training or private.has_hooks(part) for part in parts)
        )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _whole(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        parent = self._parent()
        self._call.is_sparse = (
            parent is not None
            and not (parent.training or private.takes_derivatives())
            and self._is_as_packed(parent)
        )
        try:
            return forward(*args, **kwargs)
        finally:
            vars(self._call).clear()

    def _first(self, forward: Callable[..., Any], /, input: torch.Tensor) -> Any:
        call = self._call
        # Asked only now, since fetching the layer's block may have moved the weights.
        call.is_sparse = (
            call.is_sparse and input.numel() > 0 and self._runtime.engine.reads_records(self._table)
        )
        if not call.is_sparse:
            return forward(input)
        call.inputs, call.scores = input, (self._predictor or forward)(input)
        return call.scores

    def _up(self, forward: Callable[..., Any], /, input: torch.Tensor) -> Any:
        return self._call.scores if self._call.is_sparse else forward(input)

    def _down(self, forward: Callable[..., Any], /, input: torch.Tensor) -> Any:
        call, parent = self._call, self._parent()
        if not call.is_sparse:
            return forward(input)
        inputs = call.inputs.reshape(-1, call.inputs.shape[-1]).float().contiguous()
        scores = _float_copy(call.scores.reshape(len(inputs), -1))
        # A NaN counts as firing, so that it is passed on.
        uses = len(inputs) - (scores <= 0).sum(0, dtype=torch.int32)
        first, up = self._names
        first_bias, up_bias, down_bias = (
            _bias_of(parent, name)
            for name in (first if self._predictor else None, up, self._down_name)
        )
        outputs = torch.zeros_like(inputs)
        self._runtime.engine.apply_neurons(
            self._table,
            uses.cpu().numpy(),
            len(inputs),
            inputs.data_ptr(),
            scores.data_ptr(),
            0 if first_bias is None else first_bias.data_ptr(),
            0 if up_bias is None else up_bias.data_ptr(),
            outputs.data_ptr(),
            private.current_stream(inputs.device),
        )
        if down_bias is not None:
            outputs += down_bias
        return outputs.to(input.dtype).view(call.inputs.shape)


def _identity_of(modules: list[nn.Module]) -> list[Any]:
    forwards = [vars(module).get("forward", type(module).forward) for module in modules]
    weights = [each for m in modules if isinstance(m, nn.Linear) for each in (m.weight, m.bias)]
    return [*modules, *forwards, *(each for each in weights if each is not None)]


def _float_copy(values: torch.Tensor) -> torch.Tensor:
    return values.to(torch.float32, copy=True, memory_format=torch.contiguous_format)


def _bias_of(parent: Any, name: str | None) -> torch.Tensor | None:
    bias = getattr(parent, name).bias if name else None
    return None if bias is None else _float_copy(bias)
