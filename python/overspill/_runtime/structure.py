"""Reading a module's structure: which parameters can be offloaded, and which move together."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import nn

from .. import _native
from .._files.encoded import encoded_of, stored_bytes
from .._files.origin import Origin
from .._native import Error
from .._pool import Room
from .._tensors.tiling import Tile
from .._torch.aliases import overlapping
from .._torch.interop import DTYPES
from .tracker import find_tracker

BlockChoice = Iterable[nn.Module | type[nn.Module] | str] | type[nn.Module] | str
USUAL_EXPERTS_PER_TOKEN = 8  # For a model that does not say.
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def can_offload(parameter: torch.Tensor) -> bool:
    return (
        type(parameter) is nn.Parameter
        and parameter.dtype in DTYPES
        and parameter.layout == torch.strided
        and parameter.numel() > 0
    )


def offloadable_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters that the engine can keep. The others stay resident, as buffers do."""
    found = {}
    for name, parameter in module.named_parameters():
        if find_tracker(parameter) is not None:
            raise Error(f"{name} is already offloaded. Offload a model only once.")
        if parameter.is_meta or isinstance(parameter, nn.UninitializedParameter):
            raise Error(f"{name} has no values yet. Initialise it, or use overspill.load.")
        if can_offload(parameter):
            found[name] = parameter
    return found


def skeleton_origins(skeleton: nn.Module) -> dict[str, Origin]:
    """Of a model on the meta device. Each has its parameter as `like`, and no values."""
    return {
        name: Origin(parameter, [], parameter.detach, encoded_of(parameter))
        for name, parameter in skeleton.named_parameters()
        if parameter.dtype in DTYPES and parameter.numel() > 0
    }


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
        sum(map(stored_bytes, module.parameters())) <= most_bytes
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
    most_bytes = _native.most_block_bytes(room)
    return automatic_blocks(module, most_bytes) if choice is None else chosen_blocks(module, choice)


def blocks_for(
    module: nn.Module, homeless: set[nn.Parameter], whole: set[nn.Parameter]
) -> dict[nn.Module, list[nn.Parameter]]:
    """The leaves that have some of `homeless`, and no other of `whole`, with those."""
    if not homeless:
        return {}
    found = {
        leaf: [p for p in leaf.parameters() if p in whole] for leaf in automatic_blocks(module, 0)
    }
    return {leaf: own for leaf, own in found.items() if own and homeless.issuperset(own)}


def only_looked_up(module: nn.Module, parameters: dict[str, nn.Parameter]) -> list[str]:
    """The names of those that only embedding layers hold."""
    others = (each for each in module.modules() if not isinstance(each, nn.Embedding))
    used_whole = {p for each in others for p in each.parameters(recurse=False)}
    return [name for name, parameter in parameters.items() if parameter not in used_whole]


class Cut:
    """Some of a module's weights as tiles, most of them whole, with ids from `first_id` on."""

    def __init__(
        self, module: nn.Module, origins: dict[str, Origin], room: Room, first_id: int = 0
    ) -> None:
        tiler = _native.Tiler(room.tier, room.bytes, _stacked_experts(module))
        oversized = _oversized_weights(module, tiler) if origins else set()
        self.specs: list[_native.ParameterSpec] = []
        self.tiles: dict[str, list[Tile]] = {}
        self.whole: dict[nn.Parameter, int] = {}
        for name, origin in origins.items():
            parameter = module.get_parameter(name)
            self.tiles[name] = []
            for rows in _rows_of_tiles(origin, tiler) if parameter in oversized else [None]:
                self.tiles[name].append(Tile(first_id + len(self.specs), rows))
                self.specs.append(origin.spec(name, rows))
            if len(self.tiles[name]) == 1:
                self.whole[parameter] = self.tiles[name][0].id


class Parts(Cut):
    """A module's weights as the engine sees them: tiles, grouped in blocks.

    Making it sets `options.blocks`.
    """

    def __init__(
        self,
        module: nn.Module,
        origins: dict[str, Origin],
        room: Room,
        options: _native.ModelOptions,
        choice: BlockChoice | None,
    ) -> None:
        super().__init__(module, origins, room)
        self.options = options
        # A bias that stayed leased could split the room that its layer's tiles need.
        tiled = {module.get_parameter(name) for name in origins}.difference(self.whole)
        found = (b for b in blocks_of(module, room.bytes, choice) if _matrix_of(b) not in tiled)
        members = {block: [p for p in block.parameters() if p in self.whole] for block in found}
        self.blocks = {block: parameters for block, parameters in members.items() if parameters}
        options.blocks = [[self.whole[p] for p in each] for each in self.blocks.values()]

    def add(self, specs: list[_native.ParameterSpec]) -> int:
        """Adds weights that are not the module's, and returns the number of the first."""
        self.specs += specs
        return len(self.specs) - len(specs)


def outline_of(module: nn.Module, experts: list[list[nn.Parameter]]) -> _native.Outline:
    """`experts` has the stacks of each layer that is read an expert at a time."""
    layers = []
    counted: set[torch.Tensor] = {stack for stacks in experts for stack in stacks}
    rest = set(module.parameters()) - counted
    for leaf in automatic_blocks(module, 0):
        matrix = _matrix_of(leaf)
        weights = sorted(set(leaf.parameters()) - counted, key=lambda p: p is not matrix)
        layers.append(_native.OutlineLayer(list(map(stored_bytes, weights)), matrix is not None))
        rest.difference_update(weights)
    layers += [_native.OutlineLayer([stored_bytes(p)], False) for p in rest]
    return _native.Outline(layers, list(map(_part_bytes, experts)))


def _matrix_of(layer: nn.Module) -> nn.Parameter | None:
    """The weight that it can use a tile at a time."""
    can_be_tiled = isinstance(layer, nn.Linear | nn.Embedding)
    return dict(layer.named_parameters(recurse=False)).get("weight") if can_be_tiled else None


def _part_bytes(stacks: list[nn.Parameter]) -> list[int]:
    return [stored_bytes(stack) // max(len(stack), 1) for stack in stacks]


def _stacked_experts(module: nn.Module) -> list[list[int]]:
    """One expert of every layer that looks as if it had some."""
    stacks = ([p for p in m.parameters(recurse=False) if p.dim() == 3] for m in module.modules())
    return [_part_bytes(own) for own in stacks if len(own) > 1]


def _oversized_weights(module: nn.Module, tiler: _native.Tiler) -> set[torch.Tensor]:
    return {
        matrix
        for layer in module.modules()
        if (matrix := _matrix_of(layer)) is not None
        and tiler.is_oversized([stored_bytes(p) for p in layer.parameters(recurse=False)])
    }


def _rows_of_tiles(origin: Origin, tiler: _native.Tiler) -> list[slice | None]:
    """None stands for the whole."""
    like, encoded = origin.like, origin.encoded
    if like.dim() != 2 or not like.is_contiguous() or (encoded and not encoded.can_be_tiled):
        return [None]
    grid = encoded.form.cut_rows if encoded else 1
    step = grid * tiler.rows_per_tile(grid * (encoded or like).nbytes // len(like))
    if step >= len(like):
        return [None]
    # Tiles start on groups of 8-bit moments, if they have the rows for that.
    rows = _native.MOMENT_GROUP // math.gcd(like.shape[1], _native.MOMENT_GROUP)
    if not encoded and step >= rows:
        step -= step % rows
    return [slice(row, min(row + step, len(like))) for row in range(0, len(like), step)]
