"""Reading a module's structure: which parameters can be offloaded, and which move together."""

from collections.abc import Iterable, Iterator

import torch
from torch import nn

from ._interop import DTYPES
from ._native import Error
from ._runtime import find_record

BlockChoice = Iterable[nn.Module | type[nn.Module] | str] | type[nn.Module] | str
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def offloadable_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters that the engine can keep. The others stay resident, as buffers do."""
    found = {}
    for name, parameter in module.named_parameters():
        if find_record(parameter) is not None:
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
    shared: set[str] = set()
    furthest, furthest_name = 0, ""
    for name, parameter in sorted(parameters.items(), key=lambda item: item[1].data_ptr()):
        if parameter.data_ptr() < furthest:
            shared |= {name, furthest_name}
        end = parameter.data_ptr() + parameter.nbytes
        furthest, furthest_name = max((furthest, furthest_name), (end, name))
    return {name: parameter for name, parameter in parameters.items() if name not in shared}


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
    if (callable_member or not children) and (
        sum(p.nbytes for p in module.parameters()) <= most_bytes
        or sum(p.dim() > 1 for p in module.parameters()) <= 1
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
