"""The models of a pipeline, which take turns at a pool's memory."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from .._native import Error, Turn
from .._torch.enclosure import is_enclosed
from .._torch.pipelines import components_of, is_from_diffusers
from .autoencoders import is_autoencoder

_DENOISERS = "transformer", "unet"


def first_turn(kind: type, is_component: bool) -> Turn | None:
    """A denoiser runs at every step, so it starts in the lead."""
    if _may_denoise(kind):
        return Turn(0)
    return Turn(1) if is_component or is_autoencoder(kind) else None


def joining_order(name: str, kind: type) -> tuple[bool, bool]:
    """Those that lead join first, or they would only displace the others."""
    return name not in _DENOISERS, not _may_denoise(kind)


def _may_denoise(kind: type) -> bool:
    return is_from_diffusers(kind) and not is_autoencoder(kind)


def models_to_offload(pipeline: Any) -> list[nn.Module]:
    """Not those that are offloaded already, such as one that another pipeline has too."""
    components = components_of(pipeline)
    for name, component in components.items():
        if any(map(_is_moved_by_hooks, component.modules())):
            raise Error(
                f"diffusers already offloads this pipeline's {name}. Leave out its device_map, and "
                "calls such as enable_model_cpu_offload."
            )
    names = sorted(components, key=lambda name: joining_order(name, type(components[name])))
    return list(dict.fromkeys(each for name in names for each in _plain_parts(components[name])))


def _is_moved_by_hooks(module: nn.Module) -> bool:
    hooks = getattr(vars(module).get("_diffusers_hook"), "hooks", ())
    return "_hf_hook" in vars(module) or "group_offloading" in hooks


def _plain_parts(module: nn.Module) -> Iterator[nn.Module]:
    """A component may be a wrapper of several models, as that of several ControlNets is."""
    if not any(map(is_enclosed, module.modules())):
        yield module
    elif not is_enclosed(module):
        for child in module.children():
            yield from _plain_parts(child)
