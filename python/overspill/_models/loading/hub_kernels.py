"""The kernels that transformers downloads for a GPU, and puts in place of its own layers."""

import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from ..._torch.override import override


def are_chosen(arguments: dict[str, Any]) -> bool:
    """By the caller of `from_pretrained`, and not left to its default."""
    return any(arguments.get(name) is not None for name in ("use_kernels", "kernel_config"))


def make_optional(model: Any) -> None:
    """By default each `train()` asks the hub for them, and would fail where there is no network."""
    if getattr(model, "use_kernels", False):
        override(model, "set_use_kernels", functools.partial(_try, weakref.ref(model)))


def _try(model: Callable[[], Any], stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    try:
        stock(*args, **kwargs)
    except Exception as error:  # The hub and the kernels' own code raise many kinds.
        if "mode" not in kwargs:  # The user called it, and not `train` or `eval`.
            raise
        model().reset_kernels()
        warnings.warn(
            f"transformers could not fetch its optional GPU kernels ({error.__cause__ or error}), "
            "so the model uses PyTorch's own.",
            stacklevel=1,
        )
