"""Handing a module's weights to an engine."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import nn

from . import _interop as interop
from . import _native
from . import _structure as structure
from . import _torch_private as private
from ._block import Block
from ._hf.save import save_within_budgets
from ._holders import Weight
from ._override import override
from ._parameter import adopt
from ._runtime import Runtime, find_record

_Module = TypeVar("_Module", bound=nn.Module)


class Origin(NamedTuple):
    """Where a weight's values come from: files that the engine reads in place, or else `values`."""

    like: torch.Tensor  # On the meta device, with the geometry to keep.
    ranges: Sequence[_native.FileRange]
    values: Callable[[], torch.Tensor]


def offload(
    module: _Module,
    *,
    gpu: interop.Size | None = "auto",
    ram: interop.Size | None = "auto",
    disk: interop.Folders = None,
    device: interop.DeviceLike = None,
    blocks: structure.BlockChoice | None = None,
) -> _Module:
    """Spreads a module's weights over GPU, RAM and disk, and returns the same module.

    Args:
        gpu: The most GPU memory to hold, in bytes or as text such as "8GiB".
        ram: The most host memory to hold.
        disk: A folder for what fits in neither, or several to stripe across.
        device: Where the module computes. By default a GPU if there is one.
        blocks: The submodules whose weights move as a unit, or their classes or names.
    """
    compute_device = interop.resolve_device(device)
    options = interop.engine_options(compute_device, gpu, ram, disk)
    parameters = structure.without_aliases(structure.offloadable_parameters(module))
    if parameters:
        options.handed_over_from = interop.tier_of(next(iter(parameters.values())))
    origins = {
        name: Origin(torch.empty_like(parameter, device="meta"), [], parameter.detach)
        for name, parameter in parameters.items()
    }
    attach(module, origins, compute_device, options, blocks)
    return module


def attach(
    module: nn.Module,
    origins: dict[str, Origin],
    device: torch.device,
    options: _native.EngineOptions,
    choice: structure.BlockChoice | None,
) -> None:
    """Makes an engine for the parameters that `origins` names, and fills it one at a time."""
    parameters = [module.get_parameter(name) for name in origins]
    members = _block_members(module, parameters, device, options, choice)
    options.blocks = list(members.values())
    specs = [
        _native.ParameterSpec(name, like.numel(), interop.DTYPES[like.dtype], ranges, False)
        for name, (like, ranges, _) in origins.items()
    ]
    runtime = Runtime(_native.Engine(specs, options), device)

    with torch.inference_mode(False):
        for index, (name, origin) in enumerate(origins.items()):
            if not origin.ranges:
                _hand_over(runtime, index, origin)
            adopt(
                parameters[index], runtime, Weight(runtime.engine, index, name, origin.like, device)
            )
    for index, (block, member_indices) in enumerate(members.items()):
        override(block, "forward", Block(runtime, index, [parameters[i] for i in member_indices]))
    _move_the_rest(module, device)
    save_within_budgets(module)


def check_budgets(
    skeleton: nn.Module,
    device: torch.device,
    options: _native.EngineOptions,
    choice: structure.BlockChoice | None,
) -> None:
    """Raises what `attach` would about budgets and scratch, given a model on the meta device."""
    named = {
        n: p for n, p in skeleton.named_parameters() if p.dtype in interop.DTYPES and p.numel()
    }
    members = _block_members(skeleton, list(named.values()), device, options, choice)
    options.blocks = list(members.values())
    specs = [
        _native.ParameterSpec(name, p.numel(), interop.DTYPES[p.dtype], [], False)
        for name, p in named.items()
    ]
    _native.Engine.check(specs, options)


def _block_members(
    module: nn.Module,
    parameters: Sequence[nn.Parameter],
    device: torch.device,
    options: _native.EngineOptions,
    choice: structure.BlockChoice | None,
) -> dict[nn.Module, list[int]]:
    """Each block, with the positions of its weights in `parameters`."""
    if choice is None:
        blocks = structure.automatic_blocks(module, _largest_block_bytes(options, device))
    else:
        blocks = structure.chosen_blocks(module, choice)
    indices = {id(parameter): index for index, parameter in enumerate(parameters)}
    members = {b: [indices[id(p)] for p in b.parameters() if id(p) in indices] for b in blocks}
    return {block: found for block, found in members.items() if found}


def _largest_block_bytes(options: _native.EngineOptions, device: torch.device) -> int:
    """A sixth of the budget, so that several blocks can be on the move at once."""
    budgets = options.budgets
    budget = budgets.gpu_bytes if device.type == "cuda" else budgets.ram_bytes
    return 2**30 if budget is None else budget // 6


def _hand_over(runtime: Runtime, index: int, origin: Origin) -> None:
    values = origin.values()
    where = runtime.device if values.device == runtime.device else torch.device("cpu")
    values = interop.conform(values, origin.like, where)
    stream = private.current_stream(runtime.device)
    runtime.engine.write(index, _native.Field.WEIGHT, interop.address_of(values), stream)


def _move_the_rest(module: nn.Module, device: torch.device) -> None:
    for parameter in module.parameters():
        if find_record(parameter) is None and parameter.device != device:
            parameter.data = parameter.data.to(device)
    moved = {buffer: buffer.to(device) for buffer in module.buffers()}
    for submodule in module.modules():
        buffers = private.own_buffers(submodule)
        buffers.update({name: moved[b] for name, b in buffers.items() if b is not None})
