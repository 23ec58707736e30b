"""Feed-forward layers that read only the neurons which fire, from a pack.

The model's own code still calls the layer's two or three `Linear` modules in turn. The first ones
postpone their work. The last does all of it if it is handed just what the pack stands for.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from .._files.pack import PackedLayer
from .._native import Access
from .._runtime.lost_time import warn_of_slowness
from .._runtime.runtime import Runtime
from .._tensors.float_products import are_vectors, multiply_vectors
from .._torch import interop, opaque, private
from .._torch.override import ends_in_its_class, override, override_within
from .._torch.patches import is_stock
from .postponed import LayerCall, Postponed, Term, autocast_dtype
from .replay.layer import ReplayedLayer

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
        if are_vectors(inputs, matrix.shape[1]) and inputs.numel() <= most * matrix.shape[1]:
            return multiply_vectors(self._runtime.handle, inputs, matrix)
        return functional.linear(inputs, matrix.to(inputs.dtype))

    def _fetch(self, part: int) -> torch.Tensor:
        stream = private.current_stream(self._runtime.device)
        memory = self._runtime.handle.fetch_weight(self._first + part, Access.READ, stream, False)
        return interop.as_tensor(memory, self._layouts[part])


class WholeLayerWarning:
    """Given once for a model."""

    def __init__(self) -> None:
        self._is_given = False

    def give(self, layer: str, cause: str) -> None:
        if not self._is_given:
            self._is_given = True
            warn_of_slowness(
                f"{layer} cannot use the pack, because {cause}. While that lasts, the model's "
                "feed-forward layers are read whole, which is right but slower."
            )


class SparseStep(functools.partial[Any]):
    """Wraps one matrix of a sparse layer. Any other wrapper of ours must go within it."""


class _Current(threading.local):
    call: LayerCall | None = None  # Set while this thread is in the layer, and may use the pack.
    first: Callable[..., Any]  # The first matrix's own forward method.


class SparseLayer:
    def __init__(
        self,
        model: nn.Module,
        layer: PackedLayer,
        runtime: Runtime,
        table: int,
        predictor: Predictor | None,
        warning: WholeLayerWarning,
    ) -> None:
        """Wraps the forward methods of the layer's modules."""
        self._runtime = runtime
        self._table = table
        self._predictor = predictor
        self._warning = warning
        self._name = layer.name
        self._neurons = layer.neurons
        self._last_term = Term.FIRING if layer.up is None else Term.GATED
        self._current = _Current()
        parent = model.get_submodule(layer.name)
        self._names = [path and path.rpartition(".")[2] for path in (layer.first, layer.up)]
        self._down_name = layer.down.rpartition(".")[2]
        self._parent = weakref.ref(parent)
        # In OPT it is a whole decoder layer, and a replay of that needs none of this.
        override_within(parent, "forward", self._whole, ReplayedLayer)
        for path, step in (
            (layer.first, self._first),
            (layer.up, self._up),
            (layer.down, self._down),
        ):
            if path is not None:
                override(model.get_submodule(path), "forward", SparseStep(step))
        self._as_loaded = [weakref.ref(each) for each in _identity_of(self._linears(parent))]

    def _linears(self, parent: nn.Module) -> list[nn.Module]:
        return [getattr(parent, name) for name in (*self._names, self._down_name) if name]

    def _is_as_packed(self, parent: nn.Module) -> bool:
        """An adapter, a hook or a new weight would be passed over. The engine watches values."""
        linears = self._linears(parent)
        now = _identity_of(linears)
        between = (each for each in parent.children() if isinstance(each, nn.ReLU | nn.Dropout))
        return (
            len(now) == len(self._as_loaded)
            and all(each is then() for each, then in zip(now, self._as_loaded, strict=True))
            and all(type(each).forward is nn.Linear.forward for each in linears)
            and all(ends_in_its_class(each.forward, each, "forward") for each in linears)
            and not any(map(private.has_hooks, (*linears, *between)))
        )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _whole(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        parent, call, outer = self._parent(), LayerCall(), vars(self._current).copy()
        is_evaluating = parent is not None and not parent.training
        is_as_packed = parent is not None and is_evaluating and self._is_as_packed(parent)
        self._current.call = call if is_as_packed else None
        try:
            result = forward(*args, **kwargs)
        finally:
            vars(self._current).clear()
            vars(self._current).update(outer)
        if is_evaluating and not (call.followed_formula or private.takes_derivatives()):
            self._warning.give(self._name, _why_whole(is_as_packed))
        call.compute_all()  # A hook may have kept some.
        return result

    def _first(self, forward: Callable[..., Any], /, input: torch.Tensor) -> Any:
        if self._current.call is not None:
            self._current.first = forward
        return self._postpone(Term.FIRST, forward, input)

    def _up(self, forward: Callable[..., Any], /, input: torch.Tensor) -> Any:
        return self._postpone(Term.UP, forward, input)

    def _postpone(self, term: Term, forward: Callable[..., Any], input: torch.Tensor) -> Any:
        call = self._current.call
        if call is None or type(input) is not torch.Tensor or not (input.numel() and _is_plain()):
            return forward(input)
        inputs, shape = input.clone(), (*input.shape[:-1], self._neurons)
        return call.postpone(term, inputs, shape, _product_dtype(input), lambda: forward(inputs))

    def _down(self, forward: Callable[..., Any], /, input: torch.Tensor) -> Any:
        if not isinstance(input, Postponed):
            return forward(input)
        if input.call is self._current.call and input.term is self._last_term and _is_plain():
            input.call.followed_formula = True
            # Asked only now, since fetching the layer's block may have moved the weights.
            if self._runtime.handle.reads_records(self._table):
                return self._apply_neurons(input.inputs).to(_product_dtype(input))
        input.call.compute_all()
        return forward(input)

    def _apply_neurons(self, given: torch.Tensor) -> torch.Tensor:
        """The whole layer, in fp32."""
        parent, (first, up) = self._parent(), self._names
        operands = {
            "scores": None if self._predictor else self._current.first(given),
            "first_bias": _bias_of(parent, first if self._predictor else None),
            "up_bias": _bias_of(parent, up),
            "down_bias": _bias_of(parent, self._down_name),
        }
        present = {name: each for name, each in operands.items() if each is not None}
        apply = functools.partial(self._from_records, tuple(present))
        return opaque.call(apply, given, *present.values(), capturable=False)

    def _from_records(
        self, names: tuple[str, ...], given: torch.Tensor, *tensors: torch.Tensor
    ) -> torch.Tensor:
        """All that a replay calls, so it also copes with records that are no longer served."""
        operands = dict(zip(names, tensors, strict=True))
        inputs = given.reshape(-1, given.shape[-1]).float().contiguous()
        # The engine overwrites them.
        scores = _float_copy(self._predictor(given) if self._predictor else operands["scores"])
        # A NaN counts as firing, so that it is passed on.
        uses = len(inputs) - (scores.view(len(inputs), -1) <= 0).sum(0, dtype=torch.int32)
        first_bias, up_bias = map(operands.get, ("first_bias", "up_bias"))
        outputs = torch.zeros_like(inputs)
        if not self._runtime.handle.apply_neurons(
            self._table,
            uses.cpu().numpy(),
            len(inputs),
            inputs.data_ptr(),
            scores.data_ptr(),
            0 if first_bias is None else first_bias.data_ptr(),
            0 if up_bias is None else up_bias.data_ptr(),
            outputs.data_ptr(),
            private.current_stream(inputs.device),
        ):
            return self._from_matrices(given).float()
        if (down_bias := operands.get("down_bias")) is not None:
            outputs += down_bias
        return outputs.view(given.shape)

    def _from_matrices(self, given: torch.Tensor) -> torch.Tensor:
        self._current.call = None  # So that they do not postpone it again.
        parent: Any = self._parent()
        first, *up, down = self._linears(parent)
        inner = first.forward(given).relu()
        inner = inner * up[0].forward(given) if up else inner
        # T5 may keep its last matrix in fp32.
        outputs: torch.Tensor = down.forward(inner.to(down.weight.dtype))
        return outputs


def _is_plain() -> bool:
    return (
        not private.takes_derivatives()
        and private.operators_are_stock()
        and is_stock(nn.Linear, "forward")
        and is_stock(functional, "relu")
        and is_stock(torch, "relu")
        and is_stock(functional, "dropout")
    )


def _why_whole(is_as_packed: bool) -> str:
    if not _is_plain():
        return "it runs under a PyTorch mode, or a patch of linear, relu or dropout"
    if not is_as_packed:
        return "it has an adapter, a hook or a replaced part"
    return "its code does something other than the pack's formula"


def _product_dtype(inputs: torch.Tensor) -> torch.dtype:
    return autocast_dtype(inputs) or inputs.dtype


def _identity_of(modules: list[nn.Module]) -> list[Any]:
    forwards = [vars(module).get("forward", type(module).forward) for module in modules]
    weights = [each for m in modules if isinstance(m, nn.Linear) for each in (m.weight, m.bias)]
    return [*modules, *forwards, *(each for each in weights if each is not None)]


def _float_copy(values: torch.Tensor) -> torch.Tensor:
    return values.to(torch.float32, copy=True, memory_format=torch.contiguous_format)


def _bias_of(parent: Any, name: str | None) -> torch.Tensor | None:
    bias = getattr(parent, name).bias if name else None
    return None if bias is None else _float_copy(bias)
