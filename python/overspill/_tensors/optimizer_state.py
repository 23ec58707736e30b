"""Bringing an optimizer's state for one parameter into the engine."""

import math
import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .. import _native
from .._native import Field, FormatError
from .._pool import Handle, OpenPool
from .._torch import interop, private
from .holder import Copy, Holder
from .mirror import can_mirror
from .state_field import EXTRA, FIELDS, LoadedMoment, StateField, mirrored_by
from .stored import StoredTensor
from .tiling import Tile, Tiling, like_field

_MOMENTS = "exp_avg", "exp_avg_sq"

# For parameters that were never offloaded: their latest optimizer's pool, and a weak reference to
# its handle there.
host_states = WeakIdKeyDictionary()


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


def _warn_of_parting() -> None:
    warnings.warn(
        "Another optimizer has stepped with the state that this one loaded. This one goes on from "
        "its own copy, where in plain PyTorch both would update the same tensors. Give "
        "load_state_dict a copy.deepcopy of the state.",
        stacklevel=1,
    )


def _whole_holder(values: Any) -> Holder | None:
    return values.holder if isinstance(values, StoredTensor) and values.is_whole else None


def _tensor_of(holder: Holder) -> torch.Tensor:
    with private.inference_mode(False):
        return StoredTensor(holder)


class StateHome:
    """Where one optimizer's state for one parameter is updated."""

    def __init__(self, tiling: Tiling, parameter: torch.Tensor) -> None:
        self.tiling = tiling
        tiling.parameter_id = id(parameter)
        self.seen_version = -1  # Of a parameter that was never offloaded, after its last update.
        # A count that was loaded and not kept, which PyTorch would share, and its value then.
        self._left_behind: tuple[weakref.ref[torch.Tensor], int] | None = None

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
        self._left_behind = None
        if not is_shared and _is_a_count(step):
            self._left_behind = weakref.ref(step), int(step)
        for key in self._keys():
            values = state.get(key)
            self._take(state, key, is_shared and isinstance(values, StoredTensor))
            if is_shared and key != EXTRA and type(values) is torch.Tensor:
                field = state[key].holder
                field.add_mirror(LoadedMoment(values, step, field))
        self.tiling.has_master_extra = EXTRA in self._keys()
        self.seen_version = -1
        return state

    def pull(self, state: dict[str, Any]) -> None:
        if self._left_behind is not None:
            step, loaded_at = self._left_behind[0](), self._left_behind[1]
            if step is None or int(step) > loaded_at:
                self._left_behind = None
                if step is not None:
                    _warn_of_parting()
        for field in _fields_with_mirrors(state):
            field.pull()
            if (count := field.count_when_left) is not None:
                state["step"], field.count_when_left = step_count(count), None
                _warn_of_parting()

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
            if (holder := mirrored_by(values)) is not None:
                holder.pull()
            if (holder := mirrored_by(values)) is None:
                return values
            values = _tensor_of(holder)
        source = _whole_holder(values)
        is_near = isinstance(source, StateField) and (
            source.tiling.handle is self.tiling.handle
            or source.tiling.parameter_id == self.tiling.parameter_id
        )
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
        return holder is not None and holder is self.tiling.state.get(FIELDS[key])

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
    return [key for key in FIELDS if key != EXTRA or dtype != torch.float32]


def likes_of_state(like: torch.Tensor, moments_dtype: torch.dtype) -> dict[str, torch.Tensor]:
    return {key: like_field(like, FIELDS[key], moments_dtype) for key in _keys_for(like.dtype)}


def check_saved_state(
    state: Mapping[str, torch.Tensor], parameter: torch.Tensor, name: str
) -> None:
    for key in ("step", "exp_avg", "exp_avg_sq"):
        if key not in state:
            raise FormatError(f"the optimizer state of {name} has no {key}. Is it AdamW's?")
    for key in FIELDS:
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
        tiling = Tiling(handle, [Tile(index, None)], like, pool.device, {})
        tiling.moments_dtype = moments_dtype
        homes[parameter] = StateHome(tiling, parameter)
        host_states[parameter] = pool, weakref.ref(handle)
    return homes
