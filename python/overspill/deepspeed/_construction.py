"""Building a model that is larger than RAM, and the contexts of `deepspeed.zero`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from .. import _native
from .._sharding.roles import gathered, written_by
from .._sharding.start import launched_count
from .._torch import interop
from ._config import read_config
from ._settings import Auto
from ._source import ConfigSource

_SCRATCH_FOLDER = "_overspill_scratch"
# Only the precision and the budgets matter here, so any value will do for the rest.
_ANY = Auto(1, 1, clip=0, lr=0, betas=(0, 0), eps=0, weight_decay=0)


@contextlib.contextmanager
def Init(
    module: nn.Module | None = None,
    *,
    config_dict_or_path: ConfigSource | None = None,
    config: ConfigSource | None = None,
    enabled: bool = True,
    dtype: torch.dtype | None = None,
    remote_device: str | None = None,
    pin_memory: bool = False,
    mem_efficient_linear: bool = True,
    data_parallel_group: Any = None,
    mpu: Any = None,
) -> Iterator[None]:
    """Parameters made inside take the config's dtype, and go to scratch files when RAM is short.

    They stay ordinary tensors until `initialize` offloads them. The arguments after `dtype` have
    no effect, nor has `module`, which exists already.
    """
    if not enabled:
        yield
        return
    settings = read_config(config_dict_or_path or config or {}, _ANY, launched_count())
    budgets = settings.offload_arguments
    options = interop.pool_options(
        interop.CPU, interop.budgets(None, budgets.get("ram"), budgets.get("disk"))
    )
    folder = next(iter(options.budgets.disk_folders), "")
    room_bytes = _native.room_for_a_block(options)

    def on_registration(_: nn.Module, __: str, parameter: nn.Parameter) -> None:
        nonlocal room_bytes
        if _can_move(parameter) and _SCRATCH_FOLDER not in vars(parameter):
            room_bytes -= parameter.nbytes
            if room_bytes < 0:
                vars(parameter)[_SCRATCH_FOLDER] = folder
                convert(parameter, parameter.dtype)

    outer_dtype = torch.get_default_dtype()
    torch.set_default_dtype(dtype or settings.dtype or outer_dtype)
    try:
        with register_module_parameter_registration_hook(on_registration):
            yield
    finally:
        torch.set_default_dtype(outer_dtype)


def GatheredParameters(
    params: Any, modifier_rank: int | None = None, fwd_module: Any = None, enabled: bool = True
) -> contextlib.AbstractContextManager[None]:
    """`overspill.gathered`. With `modifier_rank`, only that rank's writes count."""
    if not enabled:
        return contextlib.nullcontext()
    return gathered() if modifier_rank is None else written_by(modifier_rank)


def register_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """There is nothing to register: a weight is fetched wherever it is used."""


def convert(parameter: nn.Parameter, dtype: torch.dtype) -> None:
    """Changes its dtype in place. One that `Init` sent to a scratch file stays out of RAM."""
    values = parameter.detach().to(dtype, copy=True)
    if _SCRATCH_FOLDER in vars(parameter) and _can_move(parameter):
        folder = vars(parameter)[_SCRATCH_FOLDER]
        memory = _native.move_to_snapshot(values.data_ptr(), values.nbytes, folder)
        values = interop.as_host_tensor(memory, values)
    parameter.data = values


def _can_move(parameter: nn.Parameter) -> bool:
    return (
        type(parameter) is nn.Parameter
        and parameter.is_cpu
        and parameter.dtype in interop.DTYPES
        and parameter.layout == torch.strided
        and parameter.numel() > 0
    )
