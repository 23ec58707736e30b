"""Feed-forward layers that read only the neurons which fire, from a pack.

The model's own code still calls the layer's two or three `Linear` modules in turn. The first ones
postpone their work. The last does all of it if it is handed just what the pack stands for.
"""

import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from .._files.pack import PackedLayer
from .._runtime.lost_time import warn_of_slowness
from .._runtime.runtime import Runtime
from .._torch import opaque, private
from .._torch.override import ends_in_its_class, override, override_within
from .._torch.patches import is_stock
from .postponed import LayerCall, Postponed, Term, autocast_dtype
from .predictor import Predictor
from .replay.layer import ReplayedLayer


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
        handle, tokens = self._runtime.handle, given.shape[:-1].numel()
        is_splitting = handle.is_splitting(private.current_stream(given.device))
        splits = is_splitting and handle.splits_neurons(self._table, tokens)
        addresses = self._predictor.addresses() if splits and self._predictor else None
        apply = functools.partial(self._from_records, tuple(present), splits, addresses)
        capturable = splits and (addresses is not None or self._predictor is None)
        return opaque.call(apply, given, *present.values(), capturable=capturable)

    def _from_records(
        self,
        names: tuple[str, ...],
        splits: bool,
        addresses: Sequence[int] | None,
        given: torch.Tensor,
        *tensors: torch.Tensor,
    ) -> torch.Tensor:
        """All that a replay calls, so it also copes with records that are no longer served."""
        operands = dict(zip(names, tensors, strict=True))
        inputs = given.reshape(-1, given.shape[-1]).float().contiguous()
        scores = self._predictor(given, addresses) if self._predictor else operands["scores"]
        biases = operands.get("first_bias"), operands.get("up_bias")
        splits = splits and self._runtime.handle.splits_neurons(self._table, len(inputs))
        outputs = (self._split if splits else self._fetched)(inputs, _float_copy(scores), *biases)
        if outputs is None:
            return self._from_matrices(given).float()
        if (down_bias := operands.get("down_bias")) is not None:
            outputs += down_bias
        return outputs.view(given.shape)

    def _split(
        self, inputs: torch.Tensor, scores: torch.Tensor, *biases: torch.Tensor | None
    ) -> torch.Tensor | None:
        """It only launches kernels. The GPU and the cores each take the neurons that they hold."""
        wanted = self._predictor is not None, self._last_term is Term.GATED
        given = itertools.compress(biases, wanted)
        rest = (inputs.new_zeros(self._neurons) if each is None else each for each in given)
        operands = torch.cat([inputs.view(-1), scores.view(-1), *rest])
        totals = inputs.new_zeros((2, *inputs.shape), dtype=torch.float64)
        stream = private.current_stream(inputs.device)
        self._runtime.handle.split_neurons(
            self._table, len(inputs), operands.data_ptr(), totals.data_ptr(), stream
        )
        return (totals[0] + totals[1]).float()

    def _fetched(
        self, inputs: torch.Tensor, scores: torch.Tensor, *biases: torch.Tensor | None
    ) -> torch.Tensor | None:
        """None if the records are not served. The engine may overwrite the scores."""
        # A NaN counts as firing, so that it is passed on.
        uses = len(inputs) - (scores.view(len(inputs), -1) <= 0).sum(0, dtype=torch.int32)
        first_bias, up_bias = (0 if each is None else each.data_ptr() for each in biases)
        outputs = torch.zeros_like(inputs, dtype=torch.float64 if inputs.is_cuda else None)
        is_served = self._runtime.handle.apply_neurons(
            self._table,
            uses.cpu().numpy(),
            len(inputs),
            inputs.data_ptr(),
            scores.data_ptr(),
            first_bias,
            up_bias,
            outputs.data_ptr(),
            private.current_stream(inputs.device),
        )
        return outputs.float() if is_served else None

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
