"""Reading a module's structure: which parameters can be offloaded, and which move together."""

from collections.abc import Iterable, Iterator

import torch
from torch import nn

from .. import _native
from .._files.origin import Origin
from .._native import Error
from .._tensors.tiling import Tile
from .._torch.aliases import overlapping
from .._torch.interop import DTYPES
from .tracker import find_tracker

BlockChoice = Iterable[nn.Module | type[nn.Module] | str] | type[nn.Module] | str
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
LEAST_TILE_BYTES = 2**20
PAGE_BYTES = 4096


def in_pages(count: int) -> int:
    """The bytes that the engine sets aside for so many."""
    return -(-count // PAGE_BYTES) * PAGE_BYTES


def offloadable_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters that the engine can keep. The others stay resident, as buffers do."""
    found = {}
    for name, parameter in module.named_parameters():
        if find_tracker(parameter) is not None:
            raise Error(f"{name} is already offloaded. Offload a model only once.")
        if parameter.is_meta or isinstance(parameter, nn.UninitializedParameter):
            raise Error(f"{name} has no values yet. Initialise it, or use overspill.load.")
        if (
            type(parameter) is nn.Parameter
            and parameter.dtype in DTYPES
            and parameter.layout == torch.strided
            and parameter.numel() > 0
        ):
            found[name] = parameter
    return found


def without_aliases(parameters: dict[str, nn.Parameter]) -> dict[str, nn.Parameter]:
    """Leaves out distinct parameters that share memory, which offloading would pull apart."""
    shared = overlapping(parameters.values())
    return {name: parameter for name, parameter in parameters.items() if parameter not in shared}


def automatic_blocks(
    module: nn.Module, most_bytes: int, repeated: bool = False
) -> Iterator[nn.Module]:
    """The members of containers, such as a transformer's layers, and the leaves outside them.

    A member larger than `most_bytes` is split further.
    """
    children = list(module.children())
    callable_member = repeated and not isinstance(module, nn.ModuleList | nn.ModuleDict)
    if isinstance(module, nn.ParameterList | nn.ParameterDict):
        return
    # cuDNN takes all of a recurrent layer's weights at once, by address.
    if isinstance(module, nn.RNNBase):
        yield module
        return
    if (callable_member or not children) and (
        sum(p.nbytes for p in module.parameters()) <= most_bytes
        or (not children and sum(p.dim() > 1 for p in module.parameters()) <= 1)
    ):
        yield module
        return
    for child in children:
        yield from automatic_blocks(child, most_bytes, isinstance(module, _CONTAINERS))


def chosen_blocks(module: nn.Module, choice: BlockChoice) -> Iterator[nn.Module]:
    """The modules that the user named: directly, by class, by class name or by path."""
    modules = dict(module.named_modules())
    for wanted in [choice] if isinstance(choice, type | str) else choice:
        matches = [
            each
            for path, each in modules.items()
            if (
                isinstance(each, wanted)
                if isinstance(wanted, type)
                else wanted in (each, path, type(each).__name__)
            )
        ]
        if not matches:
            raise Error(f"blocks names {wanted!r}, which is no part of this model")
        yield from matches


def blocks_of(module: nn.Module, room: int, choice: BlockChoice | None) -> Iterator[nn.Module]:
    # A sixth, so that several blocks can be on the move at once.
    most_bytes = min(room // 6, 2**30)
    return automatic_blocks(module, most_bytes) if choice is None else chosen_blocks(module, choice)


class Parts:
    """A module's weights as the engine sees them: tiles, most of them whole, grouped in blocks.

    Making it sets `options.blocks`.
    """

    def __init__(
        self,
        module: nn.Module,
        origins: dict[str, Origin],
        options: _native.EngineOptions,
        choice: BlockChoice | None,
    ) -> None:
        self.options = options
        room = _native.room_for_a_block(options)
        oversized = _oversized_weights(module, room - _largest_record_bytes(module))
        self.specs: list[_native.ParameterSpec] = []
        self.tiles: dict[str, list[Tile]] = {}
        whole: dict[nn.Parameter, int] = {}
        for name, origin in origins.items():
            parameter = module.get_parameter(name)
            tile_bytes = max(room // 4, LEAST_TILE_BYTES) if parameter in oversized else None
            self.tiles[name] = []
            for rows in _rows_of_tiles(origin.like, tile_bytes):
                self.tiles[name].append(Tile(len(self.specs), rows))
                self.specs.append(origin.spec(name, rows))
            if len(self.tiles[name]) == 1:
                whole[parameter] = len(self.specs) - 1

        found = blocks_of(module, room, choice)
        members = {block: [p for p in block.parameters() if p in whole] for block in found}
        self.blocks = {block: parameters for block, parameters in members.items() if parameters}
        options.blocks = [[whole[p] for p in parameters] for parameters in self.blocks.values()]

    def add(self, specs: list[_native.ParameterSpec]) -> int:
        """Adds weights that are not the module's, and returns the number of the first."""
        self.specs += specs
        return len(self.specs) - len(specs)


def _largest_record_bytes(module: nn.Module) -> int:
    """At least what the engine keeps free for one of a layer's stacked experts."""
    stacks = ([p for p in m.parameters(recurse=False) if p.dim() == 3] for m in module.modules())
    sizes = [sum(p.nbytes // max(len(p), 1) for p in own) for own in stacks if len(own) > 1]
    # Slots are padded, and on a GPU to as much as twice a size of over a mebibyte.
    return 2 * max(sizes) + 4 * PAGE_BYTES if sizes else 0


def _oversized_weights(module: nn.Module, room: int) -> set[torch.Tensor]:
    """Tiling changes the order of sums, so only what could not run otherwise is tiled."""
    return {
        layer.weight
        for layer in module.modules()
        if isinstance(layer, nn.Linear | nn.Embedding)
        and sum(in_pages(p.nbytes) for p in layer.parameters(recurse=False)) > room
        and "weight" in dict(layer.named_parameters(recurse=False))
    }


def _rows_of_tiles(like: torch.Tensor, tile_bytes: int | None) -> list[slice | None]:
    """None stands for the whole."""
    if (
        tile_bytes is None
        or like.nbytes <= tile_bytes
        or like.dim() != 2
        or not like.is_contiguous()
    ):
        return [None]
    step = max(1, tile_bytes // like[0].nbytes)
    return [slice(row, min(row + step, len(like))) for row in range(0, len(like), step)]
