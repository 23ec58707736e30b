"""A causal language model's loss, computed without ever holding all the logits."""

from __future__ import annotations

import contextlib
import functools
import inspect
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers.loss import loss_utils

from ..._native import Error
from ..._torch import private
from ..._torch.override import override
from ..._torch.patches import is_stock, unpatched
from .cross_entropy import summed_cross_entropy

_Model = TypeVar("_Model", bound=nn.Module)
_Head = Callable[[torch.Tensor], torch.Tensor]

# Logits in a chunk. A 16-bit one takes about 4 bytes in all on a GPU, and 14 on a CPU.
CHUNK_LOGITS = {"cuda": 2**28, "cpu": 2**24}
# What models do to logits before the loss, such as capping them. All act on each one alone.
_ELEMENTWISE = {"contiguous", "div", "float", "mul", "tanh", "to", "__rmul__", "__truediv__"}
_METADATA = {"device", "dim", "dtype", "ndim", "shape", "size"}


def chunked_loss(model: _Model) -> _Model:
    """Makes a causal language model compute its loss in chunks of rows, and returns the model.

    A call with `labels` then gives `logits=None`. Other calls are unchanged. It works on any
    transformers model, offloaded or not, and on a PEFT model around one.
    """
    inner: Any = getattr(model, "get_base_model", lambda: model)()
    if getattr(inner, "get_output_embeddings", lambda: None)() is None:
        raise Error(f"chunked_loss takes a causal language model, not a {type(inner).__name__}")
    if inner not in _chunked:
        _chunked.add(inner)
        override(inner, "forward", functools.partial(_forward, weakref.ref(inner)))
    return model


_chunked: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class _Logits(torch.Tensor):
    """Stands for `head(hidden)`. Any use but the loss computes it in full, so is still right."""

    hidden: torch.Tensor
    head: _Head
    _full: torch.Tensor | None = None

    @staticmethod
    def __new__(
        cls: type[_Logits],
        hidden: torch.Tensor,
        head: _Head,
        shape: Sequence[int],
        dtype: torch.dtype,
    ) -> _Logits:
        # A plan counts meta tensors as memory, so this one has a single element.
        like = torch.empty((), dtype=dtype, device="meta").expand(shape)
        logits = private.make_wrapper(cls, like, hidden.device)
        logits.hidden, logits.head = hidden, head
        # A custom autograd function takes it as it is, and its gradient would end here.
        if torch.is_grad_enabled():
            with private.without_torch_function():
                logits.requires_grad_().register_hook(_refuse_gradient)
        return logits

    def __init__(self, *_: Any) -> None:
        self._with_gradients = torch.is_grad_enabled()

    def in_full(self) -> torch.Tensor:
        if self._full is None:
            warnings.warn(
                "This model has a loss of its own, so chunked_loss has no effect.", stacklevel=1
            )
            with torch.set_grad_enabled(self._with_gradients):
                self._full = self.head(self.hidden)
        return self._full

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        function, kwargs = unpatched(function), kwargs or {}
        name = private.function_name(function)
        if name in _METADATA:
            with private.without_torch_function():
                return function(*args, **kwargs)
        others = private.tree_leaves((args[1:], kwargs))
        if (
            name in _ELEMENTWISE
            and not any(isinstance(other, torch.Tensor) for other in others)
            and args[0]._with_gradients == torch.is_grad_enabled()
        ):
            logits = args[0]
            sample = function(
                torch.empty(0, dtype=logits.dtype, device=logits.device), *args[1:], **kwargs
            )
            return cls(
                logits.hidden,
                lambda rows: function(logits.head(rows), *args[1:], **kwargs),
                logits.shape,
                sample.dtype,
            )
        args, kwargs = private.tree_map_only(cls, cls.in_full, (args, kwargs))
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, operator: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise Error(f"this model passes its logits to {operator}, so it cannot use chunked_loss")


def _refuse_gradient(_: torch.Tensor) -> None:
    raise Error(
        "this model passes its logits to an autograd function, so it cannot use chunked_loss"
    )


def _forward(
    reference: Callable[[], Any], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    model = reference()
    given = inspect.signature(forward).bind_partial(*args).arguments | kwargs
    if given.get("labels") is None:
        return forward(*args, **kwargs)
    stock_loss = model.loss_function
    chunked: list[bool] = []
    with (
        _replacing(
            model.get_output_embeddings(), "forward", _deferring(model.get_output_embeddings())
        ),
        _replacing(model, "_loss_function", functools.partial(_loss, stock_loss, chunked)),
    ):
        outputs = forward(*args, **kwargs)

    def settled(value: Any) -> Any:
        if not isinstance(value, _Logits):
            return value
        return None if chunked else value.in_full()

    if isinstance(outputs, tuple):
        return tuple(map(settled, outputs))
    return type(outputs)(**{key: settled(value) for key, value in outputs.items()})


@contextlib.contextmanager
def _replacing(owner: object, name: str, value: Any) -> Iterator[None]:
    earlier = {name: vars(owner)[name]} if name in vars(owner) else {}
    vars(owner)[name] = value
    try:
        yield
    finally:
        del vars(owner)[name]
        vars(owner).update(earlier)


def _deferring(head: nn.Module) -> Any:
    forward = head.forward

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def defer(hidden: torch.Tensor) -> torch.Tensor:
        # No rows show the logits' width and dtype, and cost nothing.
        with torch.no_grad():
            sample = forward(hidden.flatten(0, -2)[:0])
        shape = *hidden.shape[:-1], sample.shape[-1]
        return _Logits(hidden, forward, shape, sample.dtype)

    return defer


def _is_mean_cross_entropy(loss: Callable[..., Any]) -> bool:
    """A patch may add a term that is no sum over rows."""
    return (
        loss is loss_utils.ForCausalLMLoss
        and is_stock(loss_utils, "ForCausalLMLoss")
        and is_stock(loss_utils, "fixed_cross_entropy")
        and is_stock(functional, "cross_entropy")
    )


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _loss(stock: Callable[..., Any], chunked: list[bool], /, *args: Any, **kwargs: Any) -> Any:
    if not _is_mean_cross_entropy(stock):
        return stock(*args, **kwargs)
    call = inspect.signature(stock).bind(*args, **kwargs)
    call.apply_defaults()
    logits, labels, ignored = (
        call.arguments[k] for k in ("logits", "shift_labels", "ignore_index")
    )
    if not isinstance(logits, _Logits):
        return stock(*args, **kwargs)
    chunked.append(True)
    if labels is None:
        labels = functional.pad(call.arguments["labels"], (0, 1), value=ignored)[..., 1:]
    labels = labels.reshape(-1).to(logits.device)

    def summed(rows: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        loss: torch.Tensor = summed_cross_entropy(logits.head(rows), targets, ignored)
        return loss

    step = max(1, CHUNK_LOGITS[logits.device.type] // logits.shape[-1])
    chunks = list(zip(logits.hidden.flatten(0, -2).split(step), labels.split(step), strict=True))
    # The last chunk is the first that the backward pass needs, so it is kept.
    sums = [checkpoint(summed, *chunk, use_reentrant=False) for chunk in chunks[:-1]]
    total = torch.stack([*sums, summed(*chunks[-1])]).sum()
    count = call.arguments["num_items_in_batch"]
    return total / torch.as_tensor((labels != ignored).sum() if count is None else count).to(
        total.device
    )
