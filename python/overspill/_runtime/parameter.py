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

from .._native import Access, BudgetError, Error, Memory
from .._tensors import tiled
from .._tensors.stored import Copy, StoredTensor, no_memory_message
from .._tensors.weight import Weight
from .._torch import interop, private
from .._torch.aliases import own_their_storage
from .._torch.enclosure import is_computing
from .._torch.patches import unpatched
from .._torch.tracebacks import dropping_locals
from .runtime import Lease, Runtime
from .tracker import Tracker, find_tracker, tracker_of

# What a parameter answers itself, since its values play no part.
_METADATA = frozenset(
    """
    __hash__ __len__ _backward_hooks _base _cdata _has_compatible_shallow_copy_type _is_view
    _post_accumulate_grad_hooks _version detach_ device dim dtype element_size get_device grad
    grad_dtype grad_fn is_complex is_cpu is_cuda is_floating_point is_inference is_leaf is_meta
    is_nested is_sparse layout ndim nelement numel register_hook register_post_accumulate_grad_hook
    requires_grad requires_grad_ retain_grad retains_grad shape size
    """.split()  # noqa: SIM905
)
_READS_MEMORY = frozenset({"numpy", "tolist", "__array__", "__dlpack__", "__format__", "__repr__"})
_GIVES_ADDRESS = frozenset({"data_ptr", "untyped_storage", "storage", "__cuda_array_interface__"})
# Threads in one block share its parameters, whose counts and memory must change together.
_binding = threading.RLock()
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
    with _binding:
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
        named, function, kwargs = function, unpatched(function), kwargs or {}
        if named in (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward):
            return _differentiate(function, args, kwargs)
        name = private.function_name(function)
        if name == "grad" and len(args) == 2:
            tracker_of(args[0]).gradient_was_assigned = args[1] is not None
        if name in _METADATA:
            with private.without_torch_function():
                return function(*args, **kwargs)
        if name in _GIVES_ADDRESS:
            return function(_addressable(args[0]), *args[1:], **kwargs)
        if name in _READS_MEMORY:
            return getattr(stand_in_for(args[0]), name)(*args[1:], **kwargs)
        if name == "to":
            args, kwargs = private.tree_map_only(torch.device, _one_cpu, (args, kwargs))
        return _call_with_stand_ins(function, args, kwargs)


private.hide_from_compiler(GuardedParameter)


def _one_cpu(device: torch.device) -> torch.device:
    """accelerate moves a model to cpu:0, for which PyTorch would copy every weight."""
    return interop.CPU if device.type == "cpu" else device


class _Track(torch.autograd.Function):
    """Gives a stored tensor whose gradient flows to the parameter."""

    @staticmethod
    def forward(context: Any, parameter: torch.Tensor) -> torch.Tensor:
        return tracker_of(parameter).stored.detach()

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> torch.Tensor:
        return gradients[0]


def stand_in_for(parameter: torch.Tensor) -> torch.Tensor:
    tracker = tracker_of(parameter)
    tracker.runtime.settle()
    if torch.is_grad_enabled() and parameter.requires_grad:
        tracked: torch.Tensor = _Track.apply(parameter)
        return tracked
    return tracker.stored.detach()


@dropping_locals
def _call_with_stand_ins(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    originals: dict[int, torch.Tensor] = {}

    def replace(parameter: torch.Tensor) -> torch.Tensor:
        stand_in = stand_in_for(parameter)
        vars(stand_in)["is_operand"] = private.function_name(function) != "detach"
        originals[id(stand_in)] = parameter
        return stand_in

    if torch.is_grad_enabled() and args and _changes_in_place(function):
        _refuse_if_trainable(args[0])
    args, kwargs = private.tree_map_only(GuardedParameter, replace, (args, kwargs))
    result = tiled.replacement_for(function)(*args, **kwargs)
    return originals.get(id(result), result)


def _changes_in_place(function: Callable[..., Any]) -> bool:
    name = getattr(function, "__name__", "")
    is_method = (
        hasattr(torch.Tensor, name) and getattr(function, "__module__", "") != "torch.nn.init"
    )
    return name == "__setitem__" or (is_method and name.endswith("_") and not name.endswith("__"))


def _refuse_if_trainable(tensor: Any) -> None:
    """As autograd would, if the stand-in were a leaf."""
    if isinstance(tensor, GuardedParameter) and tensor.requires_grad:
        raise RuntimeError(
            "a leaf Variable that requires grad is being used in an in-place operation."
        )


def _addressable(parameter: torch.Tensor) -> torch.Tensor:
    """Real memory for code that works on raw addresses, such as a fused optimizer's kernel."""
    tracker = tracker_of(parameter)
    weight = tracker.weight
    if is_computing():
        return weight.for_a_kernel()
    if weight.tiling.is_tiled:
        raise Error(no_memory_message(weight.name))
    access = Access.MAY_WRITE if parameter.requires_grad else Access.READ
    try:
        return weight.tiling.keep_addressed("parameter", lambda: weight.lease(access))
    except BudgetError:
        tracker.runtime.begin_use()
        raise BudgetError(
            f"there is no room for the raw address of {weight.name} beside those already taken. "
            "To read all the weights, use state_dict(); otherwise raise the budget."
        ) from None


def _differentiate(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Names parameters by their place in the graph, so that guards stay on during the pass."""

    def edge(parameter: torch.Tensor) -> Any:
        with private.without_torch_function():
            return torch.autograd.graph.get_gradient_edge(parameter)

    args, kwargs = private.tree_map_only(GuardedParameter, edge, (args, kwargs))
    return function(*args, **kwargs)


def _capture_gradient(parameter: torch.Tensor) -> None:
    tracker, gradient = find_tracker(parameter), parameter.grad
    if tracker is None or gradient is None or not tracker.takes(gradient):
        return
    parameter.grad = tracker.take_gradient(gradient)
    tracker.gradient_was_assigned = False


def adopt(
    parameter: nn.Parameter, runtime: Runtime, weight: Weight, kind: type[Tracker] = Tracker
) -> None:
    """Makes `parameter` stand for `weight`, and drops the memory that it had."""
    gradient, parameter.grad = parameter.grad, None
    tracker = kind(runtime, weight, parameter)
    private.set_data(parameter, tracker.placeholder)
    # The hook is there for a frozen parameter too, in case it is unfrozen.
    requires_grad = parameter.requires_grad
    parameter.requires_grad_(True).register_post_accumulate_grad_hook(_capture_gradient)
    parameter.requires_grad_(requires_grad)
    vars(parameter)["_overspill"] = tracker
    parameter.__class__ = GuardedParameter
    if gradient is not None:
        parameter.grad = gradient.to(weight.device)


def bind(parameter: nn.Parameter, lease: Lease, visit: object) -> int:
    """Puts leased memory under the parameter until `visit` unbinds it, and returns its address."""
    tracker = tracker_of(parameter)
    # An inference tensor would not count writes.
    with private.inference_mode(False):
        values = (
            interop.as_tensor(lease, tracker.weight.layout) if isinstance(lease, Memory) else lease
        )
    with _binding:
        tracker.visits.add(visit)
        tracker.weight.make_casts(lambda: values)
        if _is_guarded(parameter):
            private.set_data(parameter, values)
            parameter.__class__ = OffloadedParameter
    return values.data_ptr()


def _is_guarded(parameter: nn.Parameter) -> bool:
    return type(parameter) is GuardedParameter


def unbind(parameter: nn.Parameter, lease: Lease, visit: object) -> None:
    """Does what is left to do, after a `bind` or an `unbind` that was cut short."""
    tracker = tracker_of(parameter)
    with _binding:
        if tracker.visits == {visit}:
            parameter.__class__ = GuardedParameter
            private.set_data(parameter, tracker.placeholder)
            tracker.notice_writes(parameter)
            tracker.weight.drop_casts()
            gave_data = bool(tracker.data_aliases)
            tracker.data_aliases.clear()
            if isinstance(lease, Memory) and lease.shared():
                # Writes through an escaped `data` would leave no trace, so they are assumed.
                also = tracker.weight.lease(Access.MAY_WRITE) if gave_data else None
                tracker.runtime.watch(tracker.notice_late_writes, lease, also)
        tracker.visits.discard(visit)
