"""Running a module with its weights resident."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from .._native import Memory
from .._tensors.encoded import EncodedWeight
from .._tensors.rows import reads_rows
from .._torch import cast_cache, private
from .._torch.enclosure import is_outermost
from .._torch.native_calls import in_a_transform
from .._torch.opaque import unrecorded
from .._torch.tracebacks import drop_our_locals
from .binding import bind, note_autocast, unbind, watch_extensions
from .guard import stand_in_for
from .parameter import take_back
from .recomputation import recompute_in
from .runtime import Lease, Runtime
from .saved_weights import Resident, aliased_weight, saving_by_reference
from .tracker import find_held, tracker_of


class Block:
    """Wraps the forward method of a module whose weights move as a unit."""

    def __init__(
        self, runtime: Runtime, index: int, module: nn.Module, parameters: Sequence[nn.Parameter]
    ) -> None:
        self._runtime = runtime
        self._index = index
        self.module = weakref.ref(module)
        self.parameters = parameters

    def has(self, parameters: Sequence[nn.Parameter]) -> bool:
        return list(map(id, parameters)) == list(map(id, self.parameters))

    # A compiler skips this frame and the two below it, and sees only the module's own forward.
    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if in_a_transform():  # It allows no saved-tensor hooks, so the weights stay guarded.
            return forward(*args, **kwargs)
        visit = _Visit(self._runtime)
        try:
            try:
                visit.enter(self._index, self)
                return visit.own(forward(*args, **kwargs))
            finally:
                visit.leave()
        except BaseException as error:
            drop_our_locals(error)
            visit.leave()  # Ctrl-C may have cut the first call short.
            raise


class Lookup(Block):
    """An embedding layer's block, which leaves the table where it is while the engine decodes."""

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._reads_rows():
            return forward(*args, **kwargs)
        return super().__call__(forward, *args, **kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _reads_rows(self) -> bool:
        tracker = find_held(self.parameters[0]) if len(self.parameters) == 1 else None
        return tracker is not None and reads_rows(tracker.weight)


class _Visit:
    """One call of a block. It can be left however far entering it got, and left again."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @unrecorded
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._resident: Resident = {}
        self._leases: list[tuple[nn.Parameter, Lease]] = []
        self._encoded: list[EncodedWeight] = []
        self._enclosing_hooks = private.enclosing_saved_tensor_hooks()
        self._cache = cast_cache.in_use(runtime.device)
        self._parameters: Sequence[nn.Parameter] = ()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @unrecorded
    def enter(self, index: int, block: Block) -> None:
        # A program may call only parts of its model, so this does what a whole pass begins with.
        if is_outermost() and not private.in_backward():
            self._runtime.notice_new_parameters()
        self._parameters = parameters = block.parameters
        if self._runtime.shared and not private.in_backward():
            take_back(self._runtime, parameters)
        self._runtime.begin_use()
        leases = self._runtime.fetch_block(index)
        for parameter, lease in zip(parameters, leases, strict=True):
            # It is fetched when it is used, or it has memory of its own.
            if (isinstance(lease, Memory) and not lease) or not (tracker := find_held(parameter)):
                continue
            if isinstance(tracker.weight, EncodedWeight) and isinstance(lease, Memory):
                # It stays guarded, and each use decodes these bytes.
                self._encoded.append(tracker.weight)
                tracker.weight.lent[self] = lease, tracker.weight.tiling.stream
                continue
            if self._cache is not None:
                if tracker.weight.is_outdated_in(self._cache):
                    continue  # It stays guarded, so that a cast of it is seen.
                private.keep_from_cast_cache(parameter)
            self._leases.append((parameter, lease))
            self._resident[bind(parameter, lease, self)] = parameter
        watch_extensions()
        if torch.is_grad_enabled():
            recompute_in(block)
            private.push_saved_tensor_hooks(saving_by_reference(self._resident))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @unrecorded
    def own(self, result: Any) -> Any:
        """A returned view of a weight, such as positions, would keep all of it resident."""
        if type(result) in (tuple, list):
            return type(result)(map(self.own, result))
        parameter = aliased_weight(result, self._resident)
        if parameter is None or parameter is result or parameter.dtype != result.dtype:
            return result
        whole = stand_in_for(parameter) if result.requires_grad else tracker_of(parameter).stored
        return whole.as_strided(result.shape, result.stride(), result.storage_offset())

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @unrecorded
    def leave(self) -> None:
        private.restore_saved_tensor_hooks(self._enclosing_hooks)
        if self._cache is not None:
            note_autocast(self._parameters, self._cache)
        # A traceback keeps this object, and must not keep the leases with it.
        while self._leases:
            unbind(*self._leases[-1], self)
            del self._leases[-1]
        for weight in self._encoded:
            weight.lent.pop(self, None)
