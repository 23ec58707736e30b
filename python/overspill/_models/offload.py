"""Handing a module's weights to an engine."""

import atexit
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import nn

from .. import _native
from .._files.origin import Origin
from .._optim.other_optimizers import warn_of_other_optimizers
from .._pickling import prefer_folder
from .._runtime import structure
from .._runtime.binding import adopt, watch_statistics
from .._runtime.block import Block, Lookup
from .._runtime.data_parallel import keep_to_one_card
from .._runtime.encoders import keep_encoders_path
from .._runtime.forward_pass import ForwardPass
from .._runtime.gradients import take_assigned_gradients
from .._runtime.parameter import share
from .._runtime.runtime import Runtime
from .._runtime.tracker import find_tracker
from .._sharding import order as ranks
from .._sharding.ddp import refuse_ddp
from .._sharding.devices import device_of_rank
from .._sharding.sharding import Sharding
from .._tensors.tiling import Tiling
from .._tensors.weight import Weight
from .._torch import gpu_memory, interop, private
from .._torch.aliases import sole_owners
from .._torch.enclosure import enclose, enclose_model
from .save_pretrained import shape_saves

_Module = TypeVar("_Module", bound=nn.Module)
DescribeDecoding = Callable[[structure.Parts], None]

atexit.register(private.drop_failed_backward_passes)


def offload(
    module: _Module,
    *,
    gpu: interop.Size | None = "auto",
    ram: interop.Size | None = "auto",
    disk: interop.Folders = None,
    device: interop.DeviceLike = None,
    blocks: structure.BlockChoice | None = None,
    offload_activations: interop.Choice = "auto",
) -> _Module:
    """Spreads a module's weights over GPU, RAM and disk, and returns the same module.

    Args:
        gpu: The most GPU memory to hold, in bytes or as text such as "8GiB".
        ram: The most host memory to hold.
        disk: A folder for what fits in neither, or several to stripe across.
        device: Where the module computes. By default a GPU if there is one, and for a rank its own.
        blocks: The submodules whose weights move as a unit, or their classes or names.
        offload_activations: Whether what gradient checkpointing saves goes to RAM, and beyond
            that to disk. By default it does when memory is short.
    """
    compute_device = device_of_rank(device)
    options = interop.engine_options(compute_device, gpu, ram, disk, offload_activations)
    parameters = structure.without_aliases(structure.offloadable_parameters(module))
    if parameters:
        options.handed_over_from = interop.tier_of(next(iter(parameters.values())))
    origins = {
        name: Origin(torch.empty_like(parameter, device="meta"), [], parameter.detach)
        for name, parameter in parameters.items()
    }
    # Moving to another device parts a tensor from its aliases in plain PyTorch too.
    staying = [p for p in parameters.values() if p.device == compute_device]
    aliased = {parameter: parameter.data for parameter in set(staying) - sole_owners(staying)}
    runtime = attach(module, origins, compute_device, options, blocks)
    for parameter, values in aliased.items() if runtime.can_share else ():
        share(parameter, values)
    take_assigned_gradients(parameters.values())
    return module


def attach(
    module: nn.Module,
    origins: dict[str, Origin],
    device: torch.device,
    options: _native.EngineOptions,
    choice: structure.BlockChoice | None,
    describe_decoding: DescribeDecoding | None = None,
) -> Runtime:
    """Makes an engine for the parameters that `origins` names, and fills it one at a time."""
    keep_encoders_path(module)
    if (order := ranks.join()) is None:
        runtime = _attach_whole(module, origins, device, options, choice, describe_decoding)
        _finish(module, runtime, options)
    else:
        sharding = Sharding(order, module, origins, options, choice)
        runtime = sharding.attach(device)
        _finish(module, runtime, options)
        sharding.keep_in_order(runtime)
    return runtime


def _attach_whole(
    module: nn.Module,
    origins: dict[str, Origin],
    device: torch.device,
    options: _native.EngineOptions,
    choice: structure.BlockChoice | None,
    describe_decoding: DescribeDecoding | None,
) -> Runtime:
    parts = structure.Parts(module, origins, options, choice)
    if describe_decoding is not None:
        describe_decoding(parts)
    runtime = Runtime(_native.Engine(parts.specs, options), device)
    with torch.inference_mode(False):
        for name, origin in origins.items():
            tiling = Tiling(
                runtime.handle, parts.tiles[name], origin.like, device, runtime.addressed
            )
            if not origin.ranges:
                tiling.write(_native.Field.WEIGHT, origin.values())
            adopt(module.get_parameter(name), runtime, Weight(name, tiling))
    for index, (block, parameters) in enumerate(parts.blocks.items()):
        kind = Lookup if isinstance(block, nn.Embedding) and len(parameters) == 1 else Block
        enclose(block, kind(runtime, index, parameters))
    return runtime


def _finish(module: nn.Module, runtime: Runtime, options: _native.EngineOptions) -> None:
    device = runtime.device
    prefer_folder(options.budgets.disk_folders)
    runtime.scratch_folder = next(iter(options.budgets.disk_folders), "")
    watch_statistics(module)
    offloads_activations = options.activations != _native.Offloading.NEVER
    enclose_model(module, ForwardPass(runtime, offloads_activations))
    _move_the_rest(module, device)
    shape_saves(module)
    warn_of_other_optimizers()
    refuse_ddp()
    if device.type == "cuda":
        keep_to_one_card(module)
        gpu_memory.watch()
        torch.cuda.empty_cache()  # Of the weights that were handed over.


def check_budgets(
    skeleton: nn.Module,
    options: _native.EngineOptions,
    choice: structure.BlockChoice | None,
    describe_decoding: DescribeDecoding | None = None,
) -> None:
    """Raises what `attach` would about budgets and scratch, given a model on the meta device."""
    origins = {
        name: Origin(parameter, [], parameter.detach)
        for name, parameter in skeleton.named_parameters()
        if parameter.dtype in interop.DTYPES and parameter.numel() > 0
    }
    if (order := ranks.join()) is None:
        parts = structure.Parts(skeleton, origins, options, choice)
        if describe_decoding is not None:
            describe_decoding(parts)
        _native.Engine.check(parts.specs, options)
        return
    specs = Sharding(order, skeleton, origins, options, choice).specs
    with order.together("checking the budgets"):
        _native.Engine.check(specs, options)


def _move_the_rest(module: nn.Module, device: torch.device) -> None:
    for parameter in module.parameters():
        if find_tracker(parameter) is None and parameter.device != device:
            parameter.data = parameter.data.to(device)
    moved = {buffer: buffer.to(device) for buffer in module.buffers()}
    for submodule in module.modules():
        buffers = private.own_buffers(submodule)
        buffers.update({name: moved[b] for name, b in buffers.items() if b is not None})
