"""Running PEFT's LoRA on stacked experts, to which PEFT itself would add a full-size update."""

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..._decoding.expert_updates import Update, apply_by_groups, call_opaquely
from ..._decoding.experts import RoutedExperts, is_as_shipped, stack_names
from ..._torch import private
from ..._torch.override import arounds_of, ends_in_its_class, override
from .batched_experts import Term, multiplies_in_batches, run_with_terms


def take_over(wrapper: nn.Module) -> None:
    """`wrapper` is PEFT's for one parameter."""
    if not any(isinstance(each, _AdaptedExperts) for each in arounds_of(wrapper, "forward")):
        override(wrapper, "forward", _AdaptedExperts(wrapper))


def terms_of(wrapper: Any) -> list[Term] | None:
    """Those of the wrappers from this one inwards. None if their own code must run."""
    layer, kind, terms = wrapper.get_base_layer(), type(wrapper), []
    while wrapper is not layer:
        inner = wrapper.base_layer
        if (
            type(wrapper) is not kind
            or wrapper.get_param().dim() != 3
            or (wrapper.merged and wrapper.disable_adapters)
            or private.has_hooks(inner)
            or not ends_in_its_class(inner.forward, inner, "forward")
        ):
            return None
        is_off = wrapper.merged or wrapper.disable_adapters
        for adapter in () if is_off else filter(wrapper.r.__contains__, wrapper.active_adapters):
            terms.append(Term(wrapper.parameter_name, *_factors(wrapper, adapter)))
        wrapper = inner
    return terms


def _factors(wrapper: Any, adapter: str) -> Any:
    """PEFT makes several views of each and then a cast, which are quicker in the other order."""
    dtype, twin = wrapper.get_param().dtype, _Twin(wrapper)
    for name in "lora_A", "lora_B":
        cast = getattr(wrapper, name)[adapter].weight.to(dtype)
        setattr(twin, name, {adapter: types.SimpleNamespace(weight=cast)})
    return type(wrapper).get_delta_factors(twin, adapter)


class _Twin:
    """Has the wrapper's attributes, but for those that it is given."""

    def __init__(self, wrapper: nn.Module) -> None:
        self._wrapper = wrapper

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapper, name)


def updates_of(wrapper: Any, names: tuple[str, str]) -> list[Update] | None:
    """The same, for a layer that has these stacks."""
    terms, is_transposed = terms_of(wrapper), wrapper.get_base_layer().is_transposed
    if terms is None or any(term.name not in names for term in terms):
        return None
    return [
        Update(names.index(name), scale, *((left, right) if is_transposed else (right.mT, left.mT)))
        for name, left, right, scale in terms
    ]


class _AdaptedExperts:
    def __init__(self, wrapper: nn.Module) -> None:
        self._wrapper = weakref.ref(wrapper)

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = self._result(forward, *args) if not kwargs else None
        return forward(*args, **kwargs) if result is None else result

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _result(self, forward: Callable[..., Any], *operands: torch.Tensor) -> torch.Tensor | None:
        wrapper: Any = self._wrapper()
        layer = wrapper.get_base_layer()
        names = stack_names(layer)
        if (
            not (is_as_shipped(layer, layer.forward) if names else multiplies_in_batches(layer))
            or private.transforms_functions()
            or not private.operators_are_stock()
            or not ends_in_its_class(forward, wrapper, "forward")
        ):
            return None
        if names is None:
            return run_with_terms(layer, terms, operands) if (terms := terms_of(wrapper)) else None
        if len(operands) != 3 or not (updates := updates_of(wrapper, names)):
            return None
        for routed in arounds_of(layer, "forward"):
            if isinstance(routed, RoutedExperts) and routed.applies(layer.forward):
                return routed.call(*operands, updates=updates)  # type: ignore[no-any-return]
        whole = functools.partial(_from_whole_stacks, weakref.ref(layer), names)
        return call_opaquely(whole, operands, updates)


def _from_whole_stacks(layer: Callable[[], Any], *args: Any, **kwargs: Any) -> torch.Tensor:
    return apply_by_groups(layer(), *args, **kwargs)
