"""Where an engine keeps one parameter's AdamW state."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch.utils.weak import WeakIdKeyDictionary

from . import _interop as interop
from . import _native
from . import _torch_private as private
from ._native import Engine, Error, Field, FormatError

_CPU = torch.device("cpu")
_MOMENTS = {"exp_avg": Field.EXP_AVG, "exp_avg_sq": Field.EXP_AVG_SQ}
_EXTRA = "master_extra"

# For parameters that were never offloaded, the engine of their latest optimizer.
host_state_engines = WeakIdKeyDictionary()


class StateHome:
    def __init__(
        self, engine: Engine, index: int, like: torch.Tensor, device: torch.device
    ) -> None:
        self.engine = engine
        self.index = index
        self.like = like
        self.device = device
        self.seen_version = -1  # Of a parameter that was never offloaded, after its last update.

    def still_fits(self, parameter: torch.Tensor) -> bool:
        """Whether a parameter that was never offloaded is laid out as it was."""
        like = self.like
        return (parameter.shape, parameter.dtype, parameter.device) == (
            like.shape,
            like.dtype,
            self.device,
        ) and parameter.stride() == like.stride()

    def read(self) -> dict[str, torch.Tensor]:
        """Copies backed by files, which take RAM only where they are touched."""
        state = {}
        for key, field in (_MOMENTS | {_EXTRA: Field.MASTER_EXTRA}).items():
            memory = self.engine.snapshot(self.index, field, "")
            if memory is not None:
                values = interop.as_tensor(memory, interop.layout_of(self._like(key), _CPU))
                # Low halves are not numbers; as integers, no cast can alter them.
                state[key] = values.view(torch.int16) if values.dtype == torch.bfloat16 else values
        return state

    def write(self, state: Mapping[str, torch.Tensor]) -> None:
        fields = dict(_MOMENTS)
        extra_dtype = {torch.bfloat16: torch.int16, torch.float16: torch.float32}.get(
            self.like.dtype
        )
        if _EXTRA in state and state[_EXTRA].dtype == extra_dtype:
            fields[_EXTRA] = Field.MASTER_EXTRA
        for key, field in fields.items():
            like = self.like.to(state[key].dtype if key == _EXTRA else torch.float32)
            values = interop.conform(state[key], like, _CPU)
            stream = private.current_stream(self.device)
            self.engine.write(self.index, field, interop.address_of(values), stream)

    def _like(self, key: str) -> torch.Tensor:
        low_halves = key == _EXTRA and self.like.dtype == torch.bfloat16
        return self.like if low_halves else self.like.float()


def check_saved_state(
    state: Mapping[str, torch.Tensor], parameter: torch.Tensor, name: str
) -> None:
    for key in ("step", *_MOMENTS):
        if key not in state:
            raise FormatError(f"the optimizer state of {name} has no {key}. Is it AdamW's?")
    for key in (*_MOMENTS, _EXTRA):
        if key in state and state[key].shape != parameter.shape:
            raise FormatError(
                f"the saved {key} of {name} has shape {list(state[key].shape)}, but the "
                f"parameter has {list(parameter.shape)}. Load state saved from the same model."
            )
    if not 1 <= float(state["step"]) < math.inf:
        raise FormatError(f"the optimizer state of {name} has step {state['step']}")


def host_homes(parameters: Sequence[torch.Tensor]) -> dict[torch.Tensor, StateHome]:
    """Homes on the host for the state of parameters that stay where they are (ZeRO-Offload)."""
    by_device = defaultdict(list)
    for parameter in parameters:
        if parameter.dtype not in interop.DTYPES or not private.is_dense(parameter.detach()):
            raise Error(
                f"overspill.AdamW updates dense fp32, bf16 and fp16 tensors, but got a "
                f"{parameter.dtype} one of shape {list(parameter.shape)} and strides "
                f"{list(parameter.stride())}. Give that parameter to torch.optim.AdamW."
            )
        by_device[interop.resolve_device(parameter.device)].append(parameter)
    homes = {}
    for device, group in by_device.items():
        specs = [
            _native.ParameterSpec(f"parameter {i}", p.numel(), interop.DTYPES[p.dtype], [], True)
            for i, p in enumerate(group)
        ]
        engine = Engine(specs, interop.engine_options(device, 0, "auto", None))
        engine.prepare_training(range(len(group)), True)
        for index, parameter in enumerate(group):
            like = torch.empty_like(parameter, device="meta")
            homes[parameter] = StateHome(engine, index, like, device)
            host_state_engines[parameter] = engine
    return homes
