"""The classes that a parameter takes while it is offloaded. It keeps its identity throughout."""

from __future__ import annotations

import itertools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from typing import Any

import torch
from torch import nn

from .._native import Error
from .._tensors.stored import Copy, StoredTensor
from .._tensors.weight import Weight
from .._torch import private
from .._torch.aliases import own_their_storage
from .._torch.enclosure import is_computing
from .._torch.patches import unpatched
from .guard import call_guarded, stand_in_for
from .runtime import Runtime
from .tracker import tracker_of

# Threads in one block share its parameters, whose counts and memory must change together.
rebinding = threading.RLock()
_RECENT = 8  # An assignment looks at this many earlier ones, and leaves the rest to the next pass.


class OffloadedParameter(nn.Parameter):
    """Inside its block's forward pass: an ordinary tensor over leased memory, at no extra cost."""

    @property
    def data(self) -> torch.Tensor:
        tracker = tracker_of(self)
        if not tracker.visits:
            return StoredTensor(tracker.weight)
        # It has a version counter of its own, which is read when the block ends.
        tracker.data_aliases.append(private.get_data(self))
        return tracker.data_aliases[-1]

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        _assign(self, values)

    def set_(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        if len(args) != 1 or kwargs or not isinstance(args[0], torch.Tensor):
            raise Error(f"{tracker_of(self).weight.name} is offloaded, so set_ takes only a tensor")
        _assign(self, args[0])
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return nn.Parameter(self.data.clone(), self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        values = tracker_of(self).weight.lasting()
        return nn.Parameter(values, self.requires_grad).__reduce_ex__(protocol)


class SharedParameter(OffloadedParameter):
    """While other tensors refer to its memory: an ordinary tensor, outside the budgets."""

    @property
    def data(self) -> torch.Tensor:
        return private.get_data(self)

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        _assign(self, values)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter(self.data, self.requires_grad).__reduce_ex__(protocol)


def share(parameter: nn.Parameter, values: torch.Tensor) -> None:
    """Puts `values` under the parameter, until `take_back` finds that nothing else has them."""
    tracker = tracker_of(parameter)
    _leave_group(parameter)
    groups, storage = tracker.runtime.shared, private.storage_identity(values)
    groups.setdefault(storage, weakref.WeakValueDictionary())[id(parameter)] = parameter
    private.set_data(parameter, values)
    tracker.is_shared, parameter.__class__ = True, SharedParameter


def _leave_group(parameter: torch.Tensor) -> None:
    tracker = tracker_of(parameter)
    if tracker.is_shared:
        storage = private.storage_identity(private.get_data(parameter))
        if group := tracker.runtime.shared.get(storage):
            group.pop(id(parameter), None)


def hand_to_engine(parameter: torch.Tensor) -> None:
    """Brings the engine's copy of a shared parameter up to date."""
    StoredTensor(tracker_of(parameter).weight).copy_(private.get_data(parameter))


def take_back(runtime: Runtime, among: Iterable[torch.Tensor] | None = None) -> None:
    """Offloads the shared parameters that all others have let go of."""
    if runtime.shared:
        shared = (p for p in among or () if isinstance(p, SharedParameter))
        storages = (private.storage_identity(private.get_data(p)) for p in shared)
        _take_back_from(runtime, runtime.shared if among is None else storages)


def _take_back_from(runtime: Runtime, storages: Iterable[int]) -> None:
    with rebinding:
        for storage in list(storages):
            group = runtime.shared.get(storage)
            if group and own_their_storage(parameters := list(group.values())):
                while parameters:
                    _take_back(parameters.pop(), group)
            if not group:
                runtime.shared.pop(storage, None)


def _take_back(parameter: torch.Tensor, group: MutableMapping[int, torch.Tensor]) -> None:
    tracker = tracker_of(parameter)
    if tracker.is_shared:
        if private.is_saved_for_backward(parameter):
            return
        hand_to_engine(parameter)
        tracker.forget_writes(parameter)
        tracker.is_shared, parameter.__class__ = False, GuardedParameter
        private.set_data(parameter, tracker.placeholder)
    del group[id(parameter)]


def _assign(parameter: nn.Parameter, values: torch.Tensor) -> None:
    """`parameter.data = values`. During a pass, or if it is sharded, it takes a copy."""
    if values is parameter:
        return
    tracker, values = tracker_of(parameter), values.detach()
    name = tracker.weight.name
    if isinstance(values, StoredTensor) and isinstance(values.holder, Weight):
        if values.holder is not tracker.weight:
            raise Error(
                f"{name} and {values.holder.name} are offloaded, so they cannot share memory. Copy "
                "the values with copy_, or tie them by assigning the parameter itself."
            )
        if values.is_whole and not tracker.is_shared:
            return
    elif isinstance(values, StoredTensor) and isinstance(values.holder, Copy):
        values = values.fetch()
    resized = values.shape != parameter.shape
    if (values.dtype, values.device) != (parameter.dtype, parameter.device) or (
        resized and tracker.visits
    ):
        raise Error(
            f"{name} is offloaded, so its dtype and device are fixed, as is its shape while it "
            "runs. Convert the model before offloading it, or pass dtype and device to load."
        )
    tracker.detach_aliases()
    tracker.weight.keep_casts()
    # A backward pass that saved the old values must not be given the new.
    tracker.count_change(parameter)
    if resized:
        _release(parameter, values.clone() if isinstance(values, StoredTensor) else values)
        return
    if tracker.is_shared and isinstance(values, StoredTensor):
        values = values.clone()
    StoredTensor(tracker.weight).copy_(values)
    is_lasting = type(values) is torch.Tensor and not (values.is_inference() or is_computing())
    if tracker.runtime.can_share and is_lasting and not tracker.visits:
        # Or a loop over the parameters would bring in the whole model.
        _take_back_from(
            tracker.runtime, itertools.islice(reversed(tracker.runtime.shared), _RECENT)
        )
        share(parameter, values)


def _release(parameter: nn.Parameter, values: torch.Tensor) -> None:
    """Makes it an ordinary parameter again."""
    warnings.warn(
        f"{tracker_of(parameter).weight.name} was resized, so it now stays in memory, outside the "
        "budgets. To offload it again, save the model and load that.",
        stacklevel=4,
    )
    parameter.grad = None
    _leave_group(parameter)
    del vars(parameter)["_overspill"]
    parameter.__class__ = nn.Parameter
    private.set_data(parameter, values)


class GuardedParameter(OffloadedParameter):
    """Anywhere else: each operation is handed a stored tensor in its place."""

    # These end in the same method of a plain copy, where a patch of `Tensor` can act.
    def numpy(self, *args: Any, **kwargs: Any) -> Any:
        return stand_in_for(self).numpy(*args, **kwargs)

    def tolist(self) -> Any:
        return stand_in_for(self).tolist()

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        return call_guarded(cls, function, unpatched(function), args, kwargs or {})


private.hide_from_compiler(GuardedParameter)
