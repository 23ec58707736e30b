"""AdamW's state as the engine holds it."""

import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .. import _native
from .._native import Access, Error, Field, FormatError, StorageError
from .._pickling import restore
from .._pool import Handle, OpenPool
from .._torch import interop, private
from .holder import Copy, Gone, Holder, Occupant, with_mirrors
from .mirror import Mirror, can_mirror
from .stored import StoredTensor
from .tiling import Tile, Tiling, like_field

# Larger state is saved to be streamed, since it may be resumed under any budget.
_PLAIN_PICKLE_BYTES = 2**24
EXTRA = "master_extra"
_MOMENTS = "exp_avg", "exp_avg_sq"
_FIELDS = {"exp_avg": Field.EXP_AVG, "exp_avg_sq": Field.EXP_AVG_SQ, EXTRA: Field.MASTER_EXTRA}

# For parameters that were never offloaded: their latest optimizer's pool, and a weak reference to
# its handle there.
host_states = WeakIdKeyDictionary()


class StateField(Occupant):
    """A moment, or the bits that complete the fp32 master. Operations work on a copy."""

    def __init__(self, tiling: Tiling, key: str) -> None:
        self.field = _FIELDS[key]
        super().__init__(key, tiling.like_field(self.field), tiling)
        self.count_when_left: int | None = None  # See `_Loaded`.

    def move_in(self, values: torch.Tensor | None) -> None:
        """Takes the engine's place. Without values, the caller fills that."""
        if (earlier := self.tiling.state.get(self.field)) is not None:
            earlier.move_out()
        if values is not None:
            self.overwrite(values)
        self.tiling.state[self.field] = self

    def move_out(self) -> None:
        if self.is_sharded:  # Only some ranks may still refer to it.
            reason = "it is sharded, and other state has taken its place. Keep to one optimizer."
            Gone(self, f"this optimizer state is gone: {reason}").take_over(self)
        else:
            try:
                self.leave_behind(list(self.tensors.values()))
            except StorageError:
                raise
            except Error as error:  # A failed `resume` has lost it already.
                Gone(self, str(error)).take_over(self)
        self.vacate()

    def vacate(self) -> None:
        if self.tiling.state.get(self.field) is self:
            del self.tiling.state[self.field]

    def in_a_file(self) -> torch.Tensor:
        return self.tiling.snapshot(self.field)

    def lasting(self) -> torch.Tensor:
        return self.in_a_file()

    def _to_expose(self) -> torch.Tensor:
        return self.in_a_file()

    def lease(self, access: Access) -> torch.Tensor:
        return self.lasting().to(self.device)

    def commit(self, whole: torch.Tensor) -> None:
        self.tiling.write(self.field, whole)

    def overwrite(self, values: torch.Tensor) -> None:
        self.commit(values)

    def reduce(self, values: torch.Tensor, protocol: Any) -> Any:
        if self.tiling.handle.state_bytes() <= _PLAIN_PICKLE_BYTES:
            return super().reduce(values, protocol)
        return restore, (values,)


class _Loaded(Mirror):
    """A moment that `load_state_dict` was given, which PyTorch would go on updating in place.

    It is left to any other optimizer that steps it, or the two would spoil each other's state.
    """

    def __init__(self, values: torch.Tensor, step: torch.Tensor, field: StateField) -> None:
        super().__init__(values.detach())
        self._step, self._count, self._field = step, int(step), weakref.ref(field)

    def accept(self) -> None:
        super().accept()
        self._count = int(self._step)

    def has_left(self) -> bool:
        if (has_left := int(self._step) > self._count) and (field := self._field()) is not None:
            field.count_when_left = self._count
        return has_left


def step_count(count: int) -> torch.Tensor:
    with private.inference_mode(False):
        dtype = torch.float32 if count < 2**24 else torch.float64
        return torch.tensor(count, dtype=dtype, device="cpu")


def _is_a_count(step: Any) -> bool:
    """Whether it can go on as one, in place."""
    return (
        type(step) is torch.Tensor
        and (step.dtype, step.device, step.dim()) == (torch.float32, interop.CPU, 0)
        and not (step.is_inference() or step.requires_grad)
    )


def _whole_holder(values: Any) -> Holder | None:
    return values.holder if isinstance(values, StoredTensor) and values.is_whole else None


def _tensor_of(holder: Holder) -> torch.Tensor:
    with private.inference_mode(False):
        return StoredTensor(holder)


def _mirrored_by(values: torch.Tensor) -> Holder | None:
    """The state of which it is already a mirror."""
    return next(
        (
            holder
            for holder in with_mirrors()
            for mirror in holder.mirrors
            if isinstance(mirror, _Loaded) and mirror.values.is_set_to(values)
        ),
        None,
    )


class StateHome:
    """Where one optimizer's state for one parameter is updated."""

    def __init__(self, tiling: Tiling) -> None:
        self.tiling = tiling
        self.seen_version = -1  # Of a parameter that was never offloaded, after its last update.

    def was_edited(self, parameter: torch.Tensor) -> bool:
        """Whether a parameter that was never offloaded has changed since its last update."""
        return self.seen_version not in (-1, private.version(parameter))

    def still_fits(self, parameter: torch.Tensor) -> bool:
        """Whether a parameter that was never offloaded is laid out as it was."""
        like = self.tiling.like
        return parameter.device == self.tiling.device and (
            (parameter.shape, parameter.stride(), parameter.dtype)
            == (like.shape, like.stride(), like.dtype)
        )

    def start(self) -> dict[str, torch.Tensor]:
        """New state, for the caller to fill. The master belongs to the weight, and so it stays."""
        state = {}
        for key in self._keys():
            if key != EXTRA or (field := self.tiling.state.get(Field.MASTER_EXTRA)) is None:
                (field := StateField(self.tiling, key)).move_in(None)
            state[key] = _tensor_of(field)
        return state

    def holds(self, state: Mapping[str, torch.Tensor]) -> bool:
        """False if any of its tensors has been replaced, or has left the engine."""
        return all(self._holds(key, state.get(key)) for key in self._keys())

    def take(self, state: dict[str, Any]) -> None:
        """Brings `state` into the engine. Whatever else refers to its tensors goes on following."""
        for key in self._keys():
            self._take(state, key, is_shared=True)

    def load(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """As `take`, for a state dict. Only what PyTorch would not have copied follows."""
        state, step = dict(saved), saved["step"]
        found = {key: self._to_share(key, saved[key]) for key in _MOMENTS}
        is_shared = _is_a_count(step) and all(each is not None for each in found.values())
        state |= found if is_shared else {"step": step_count(int(step))}
        for key in self._keys():
            values = state.get(key)
            self._take(state, key, is_shared and isinstance(values, StoredTensor))
            if is_shared and key != EXTRA and type(values) is torch.Tensor:
                field = state[key].holder
                field.add_mirror(_Loaded(values, step, field))
        self.tiling.has_master_extra = EXTRA in self._keys()
        self.seen_version = -1
        return state

    def pull(self, state: dict[str, Any]) -> None:
        for field in _fields_with_mirrors(state):
            field.pull()
            if (count := field.count_when_left) is not None:
                state["step"], field.count_when_left = step_count(count), None

    def note_step(self, state: dict[str, Any], count: int) -> None:
        self.tiling.has_master_extra = self.tiling.like.dtype != torch.float32
        if count < 2**24 and _is_a_count(state.get("step")):
            state["step"].fill_(count)
        else:
            state["step"] = step_count(count)
        for field in _fields_with_mirrors(state):
            field.push()

    def _to_share(self, key: str, values: torch.Tensor) -> torch.Tensor | None:
        if type(values) is torch.Tensor:
            like = self.tiling.like
            is_kept = (values.dtype, values.device) == (like.dtype, self.tiling.device)
            if not is_kept or self.tiling.is_sharded or not can_mirror(values):
                return None
            if (holder := _mirrored_by(values)) is not None:
                holder.pull()
            if (holder := _mirrored_by(values)) is None:
                return values
            values = _tensor_of(holder)
        source = _whole_holder(values)
        is_near = isinstance(source, StateField) and source.tiling.handle is self.tiling.handle
        return values if is_near or type(source) is Copy else None

    def _take(self, state: dict[str, Any], key: str, is_shared: bool) -> None:
        if self._holds(key, values := state.get(key)):
            return
        field = StateField(self.tiling, key)
        like, is_shared = field.like, is_shared and not field.is_sharded
        if values is None or (key == EXTRA and values.dtype != like.dtype):
            values = torch.zeros((), dtype=like.dtype).expand(like.shape)
        field.move_in(values)
        source = _whole_holder(values) if is_shared else None
        form = values.dtype, values.device, values.stride()
        if isinstance(source, Copy | StateField) and form == (
            like.dtype,
            field.device,
            like.stride(),
        ):
            field.take_over(source)
            if isinstance(source, StateField):
                source.vacate()
        else:
            state[key] = _tensor_of(field)
            if is_shared:
                field.follow(values)
        self.tiling.has_master_extra |= key == EXTRA
        self.seen_version = -1

    def _holds(self, key: str, values: torch.Tensor | None) -> bool:
        holder = _whole_holder(values)
        return holder is not None and holder is self.tiling.state.get(_FIELDS[key])

    def _keys(self) -> list[str]:
        return _keys_for(self.tiling.like.dtype)


def _fields_with_mirrors(state: Mapping[str, Any]) -> list[StateField]:
    holders = (getattr(values, "holder", None) for values in state.values())
    return [
        each
        for each in holders
        if isinstance(each, StateField) and (each.mirrors or each.count_when_left is not None)
    ]


def _keys_for(dtype: torch.dtype) -> list[str]:
    return [key for key in _FIELDS if key != EXTRA or dtype != torch.float32]


def likes_of_state(like: torch.Tensor, moments_dtype: torch.dtype) -> dict[str, torch.Tensor]:
    return {key: like_field(like, _FIELDS[key], moments_dtype) for key in _keys_for(like.dtype)}


def check_saved_state(
    state: Mapping[str, torch.Tensor], parameter: torch.Tensor, name: str
) -> None:
    for key in ("step", "exp_avg", "exp_avg_sq"):
        if key not in state:
            raise FormatError(f"the optimizer state of {name} has no {key}. Is it AdamW's?")
    for key in _FIELDS:
        if key in state and state[key].shape != parameter.shape:
            raise FormatError(
                f"the saved {key} of {name} has shape {list(state[key].shape)}, but the "
                f"parameter has {list(parameter.shape)}. Load state saved from the same model."
            )
    if not 0 <= float(state["step"]) < math.inf:
        raise FormatError(f"the optimizer state of {name} has step {state['step']}")


def engine_can_update(parameter: torch.Tensor) -> bool:
    """For a parameter that was never offloaded."""
    return (
        parameter.dtype in interop.DTYPES
        and parameter.numel() > 0
        and private.is_dense(parameter.detach())
    )


def host_homes(
    parameters: Sequence[torch.Tensor], moments_dtype: torch.dtype, pool: OpenPool
) -> dict[torch.Tensor, StateHome]:
    """Homes on the host for the state of parameters that stay where they are (ZeRO-Offload)."""
    specs = [
        _native.ParameterSpec(f"parameter {i}", p.numel(), interop.DTYPES[p.dtype], [], True)
        for i, p in enumerate(parameters)
    ]
    handle = Handle(pool, specs)
    handle.prepare_training(range(len(specs)), True, interop.DTYPES[moments_dtype])
    homes = {}
    for index, parameter in enumerate(parameters):
        like = torch.empty_like(parameter, device="meta")
        homes[parameter] = StateHome(Tiling(handle, [Tile(index, None)], like, pool.device, {}))
        homes[parameter].tiling.moments_dtype = moments_dtype
        host_states[parameter] = pool, weakref.ref(handle)
    return homes
