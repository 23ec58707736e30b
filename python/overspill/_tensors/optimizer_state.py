"""AdamW's state as the engine holds it."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .. import _native
from .._native import Access, Engine, Error, Field, FormatError
from .._pickling import restore
from .._torch import interop, private
from .stored import Holder, StoredTensor
from .tiling import Tile, Tiling, like_field

# Larger state is saved to be streamed, since it may be resumed under any budget.
_PLAIN_PICKLE_BYTES = 2**24
EXTRA = "master_extra"
_FIELDS = {"exp_avg": Field.EXP_AVG, "exp_avg_sq": Field.EXP_AVG_SQ, EXTRA: Field.MASTER_EXTRA}

# For parameters that were never offloaded, the engine of their latest optimizer.
host_state_engines = WeakIdKeyDictionary()


class StateField(Holder):
    """A moment, or the bits that complete the fp32 master. Operations work on a copy."""

    def __init__(self, home: "StateHome", key: str) -> None:
        super().__init__(key, home.tiling.like_field(_FIELDS[key]), home.tiling.device)
        self.home = home
        self.field = _FIELDS[key]

    def addressable(self) -> torch.Tensor:
        return self.home.current_tiling().keep_addressed(self.name, self.lasting)

    def lasting(self) -> torch.Tensor:
        return self.home.current_tiling().snapshot(self.field)

    def lease(self, access: Access) -> torch.Tensor:
        return self.lasting().to(self.device)

    def commit(self, whole: torch.Tensor) -> None:
        self.home.current_tiling().write(self.field, whole)

    def reduce(self, values: torch.Tensor, protocol: Any) -> Any:
        if self.home.tiling.handle.state_bytes() <= _PLAIN_PICKLE_BYTES:
            return super().reduce(values, protocol)
        return restore, (values,)


class StateHome:
    """One optimizer's claim on one parameter's state."""

    def __init__(self, tiling: Tiling) -> None:
        self.tiling = tiling
        self.superseded = False
        self.seen_version = -1  # Of a parameter that was never offloaded, after its last update.

    def current_tiling(self) -> Tiling:
        if self.superseded:
            raise Error(
                "this optimizer's state is gone: another overspill.AdamW has taken over its "
                "parameters. Keep to one optimizer for each parameter."
            )
        return self.tiling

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

    def tensors(self) -> dict[str, torch.Tensor]:
        """Live views of the state, which hold no memory."""
        self.tiling.has_master_extra = EXTRA in self._keys()
        with private.inference_mode(False):
            return {key: StoredTensor(StateField(self, key)) for key in self._keys()}

    def holds(self, state: Mapping[str, torch.Tensor]) -> bool:
        """False if any of its tensors has been replaced."""
        return all(self._already_holds(key, state.get(key)) for key in self._keys())

    def write(self, state: Mapping[str, torch.Tensor]) -> None:
        for key in self._keys():
            like = self.tiling.like_field(_FIELDS[key])
            values = state.get(key)
            if values is None or (key == EXTRA and values.dtype != like.dtype):
                values = torch.zeros((), dtype=like.dtype).expand(like.shape)
            if not self._already_holds(key, values):
                self.tiling.write(_FIELDS[key], values)
        self.seen_version = -1

    def _already_holds(self, key: str, values: torch.Tensor | None) -> bool:
        field = values.holder if isinstance(values, StoredTensor) and values.is_whole else None
        return isinstance(field, StateField) and (field.home.tiling, field.name) == (
            self.tiling,
            key,
        )

    def _keys(self) -> list[str]:
        return _keys_for(self.tiling.like.dtype)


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
    parameters: Sequence[torch.Tensor], moments_dtype: torch.dtype
) -> dict[torch.Tensor, StateHome]:
    """Homes on the host for the state of parameters that stay where they are (ZeRO-Offload)."""
    by_device = defaultdict(list)
    for parameter in parameters:
        by_device[interop.resolve_device(parameter.device)].append(parameter)
    homes = {}
    for device, group in by_device.items():
        specs = [
            _native.ParameterSpec(f"parameter {i}", p.numel(), interop.DTYPES[p.dtype], [], True)
            for i, p in enumerate(group)
        ]
        handle = Engine(specs, interop.engine_options(device, 0, "auto", None))
        handle.prepare_training(range(len(group)), True, interop.DTYPES[moments_dtype])
        for index, parameter in enumerate(group):
            like = torch.empty_like(parameter, device="meta")
            homes[parameter] = StateHome(Tiling(handle, [Tile(index, None)], like, device, {}))
            homes[parameter].tiling.moments_dtype = moments_dtype
            host_state_engines[parameter] = handle
    return homes
