"""Noticing that PEFT has wrapped a parameter of an offloaded model, without importing it."""

from torch import nn

from ..._runtime.tracker import find_tracker
from ..._torch.wrappers import watch_wrappers


def watch_adapters(model: nn.Module) -> None:
    """Those that it has, and those that it is given later."""
    watch_wrappers(_notice)
    for module in filter(wraps_a_parameter, model.modules()):
        _notice(module, module)


def wraps_a_parameter(module: nn.Module) -> bool:
    """Releases of PEFT that do not give the factors lay them out in another way."""
    kind = type(module)
    is_pefts = kind.__name__ == "ParamWrapper" and kind.__module__.startswith("peft.")
    return is_pefts and hasattr(kind, "get_delta_factors")


def _notice(parent: nn.Module, child: nn.Module) -> None:
    if wraps_a_parameter(parent) and any(
        p.dim() == 3 and find_tracker(p) for p in child.parameters()
    ):
        from .experts import take_over  # It imports transformers.

        take_over(parent)
