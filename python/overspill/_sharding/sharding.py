"""Handing a module's weights to the engines of all ranks, a shard to each."""

import functools
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .. import _native
from .._files.origin import Origin
from .._pool import Handle, OpenPool
from .._runtime import structure
from .._runtime.binding import adopt
from .._runtime.block import Block
from .._runtime.tracker import find_tracker
from .._tensors.weight import weight_behind
from .._torch import interop
from .._torch.enclosure import enclose
from .._torch.override import override
from .gatherer import reserve_bytes
from .order import Order
from .portion import Portion
from .replicas import copy_from_rank, replicas_of
from .runtime import ShardedRuntime, ShardedTracker
from .weight import ShardedWeight


class Sharding:
    """A module's weights as one rank's engine sees them. Making it completes `options`."""

    def __init__(
        self,
        order: Order,
        module: nn.Module,
        origins: dict[str, Origin],
        pool: OpenPool,
        options: _native.ModelOptions,
        choice: structure.BlockChoice | None,
    ) -> None:
        self._order, self._module, self._origins, self._options = order, module, origins, options
        self._pool, world = pool, order.world
        for name in (name for name, origin in origins.items() if origin.encoded):
            raise _native.Error(
                f"{name} is quantized, so ranks cannot shard it. Load this model in one process."
            )
        portions = {name: Portion(o.like, world.rank, world.size) for name, o in origins.items()}
        self._portions = {
            name: portion for name, portion in portions.items() if portion.reaches_every_rank
        }
        self.specs = [
            origins[name].spec_of_run(name, portion.begin, portion.end)
            for name, portion in self._portions.items()
        ]
        with order.unbroken:
            order.meet("the sharding of a model")
            room = min(world.collect(pool.room.bytes))
        indices = {module.get_parameter(name): index for index, name in enumerate(self._portions)}
        found = structure.blocks_of(module, room, choice)
        members = {block: [p for p in block.parameters() if p in indices] for block in found}
        self._blocks = {block: parameters for block, parameters in members.items() if parameters}
        options.blocks = [[indices[p] for p in each] for each in self._blocks.values()]
        options.reserved_bytes = reserve_bytes(
            dict(enumerate(self._portions.values())), options.blocks
        )
        order.meet(f"a model whose structure has the checksum {self._checksum():08x}")

    def attach(self) -> ShardedRuntime:
        """Weights that are not read from files get rank 0's values."""
        order, module, options = self._order, self._module, self._options
        with order.together("joining the pool"):
            handle = Handle(self._pool, self.specs, options)
        device, folder = self._pool.device, self._pool.folder
        runtime = ShardedRuntime(handle, device, order, self._portions, options.blocks, folder)
        with torch.inference_mode(False):
            for name in self._origins.keys() - self._portions.keys():
                module.get_parameter(name).data = self._origins[name].values()
            for tiling in runtime.tilings:
                if not (origin := self._origins[tiling.name]).ranges:
                    part = tiling.portion.of(self._first_ranks_values(origin, device))
                    tiling.shard.write(_native.Field.WEIGHT, part)
                weight = ShardedWeight(tiling.name, tiling)
                adopt(module.get_parameter(tiling.name), runtime, weight, ShardedTracker)
        for index, (block, parameters) in enumerate(self._blocks.items()):
            runtime.blocks.add(around := Block(runtime, index, block, parameters))
            enclose(block, around)
        return runtime

    def enclose(self, runtime: ShardedRuntime, before: Callable[[], None]) -> Callable[..., Any]:
        """Has the ranks serve each other during each call. The outermost begins with `before`."""
        run = functools.partial(_run, self._order, runtime, before)
        for each in {self._module, *self._blocks}:
            enclose(each, run)
        return run

    def keep_in_order(self, runtime: ShardedRuntime, before: Callable[[], None]) -> None:
        """Call it last, once all else is on its device and the methods are wrapped."""
        order, module = self._order, self._module
        with order.unbroken:
            order.meet("the copying of rank 0's buffers")
            for tensor in (*module.parameters(), *module.buffers()):
                if find_tracker(tensor) is None:
                    copy_from_rank(order, tensor)
        replicas_of(order).add_frozen(module.parameters())
        arounds: dict[str, Callable[..., Any]] = {
            "generate": self.enclose(runtime, before),
            "state_dict": functools.partial(_state_dict, order),
            "load_state_dict": functools.partial(_load_state_dict, order),
        }
        for name, around in arounds.items():
            # Not one that a wrapper, such as the compiler's, only passes on from its model.
            if name in vars(module) or hasattr(type(module), name):
                override(module, name, around)

    def _first_ranks_values(self, origin: Origin, device: torch.device) -> torch.Tensor:
        if self._order.world.rank == 0:
            values = interop.conform(origin.values(), origin.like, device)
        else:
            values = torch.empty_like(origin.like, device=device)
        with self._order.unbroken:
            self._order.meet("the copying of rank 0's weights")
            self._order.world.broadcast(values)
        return values

    def _checksum(self) -> int:
        weights = [
            (name, o.like.shape, o.like.stride(), o.like.dtype, bool(o.ranges))
            for name, o in self._origins.items()
        ]
        buffers = [(name, b.shape, b.dtype) for name, b in self._module.named_buffers()]
        return zlib.crc32(repr((weights, buffers, self._options.blocks)).encode())


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run(
    order: Order,
    runtime: ShardedRuntime,
    before: Callable[[], None],
    call: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not order.is_running:
        before()

    def checked() -> Any:
        result = call(*args, **kwargs)
        runtime.refuse_writes_in_blocks()
        return result

    return order.run(checked)


def _state_dict(order: Order, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Where the values could not be gathered later, they are gathered now, into scratch files."""
    state = stock(*args, **kwargs)
    weights = {key: weight for key, value in state.items() if (weight := weight_behind(value))}
    if weights and not order.is_serving:
        with order.reading("state_dict"):
            copies = {weight: weight.lasting() for weight in dict.fromkeys(weights.values())}
        for weight, values in copies.items():
            weight.follow(values)
        state.update({key: state[key].part_of(copies[weight]) for key, weight in weights.items()})
    return state


def _load_state_dict(order: Order, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with order.reading("load_state_dict"):
        return stock(*args, **kwargs)
