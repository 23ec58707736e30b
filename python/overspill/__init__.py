"""Train PyTorch models that do not fit in memory, across GPU, RAM and disk."""

import importlib as _importlib
import sys as _sys
import typing as _typing

from ._native import BudgetError, Error, FormatError, StorageError

if _typing.TYPE_CHECKING:
    from . import deepspeed as deepspeed
    from ._adamw import AdamW
    from ._checkpoint.resume import resume
    from ._checkpoint.save import save
    from ._hf.chunked_loss import chunked_loss
    from ._hf.load import load
    from ._offload import offload
    from ._ranks.order import gathered
    from ._report import Report, report, trace
    from ._trainer.trainer import Trainer

__all__ = [
    "AdamW",
    "BudgetError",
    "Error",
    "FormatError",
    "Report",
    "StorageError",
    "Trainer",
    "chunked_loss",
    "gathered",
    "load",
    "offload",
    "report",
    "resume",
    "save",
    "trace",
]

# Imported on first use: torch and transformers take seconds, which `overspill --help` should not.
_MODULES = {
    "AdamW": "._adamw",
    "Report": "._report",
    "Trainer": "._trainer.trainer",
    "chunked_loss": "._hf.chunked_loss",
    "gathered": "._ranks.order",
    "load": "._hf.load",
    "offload": "._offload",
    "report": "._report",
    "resume": "._checkpoint.resume",
    "save": "._checkpoint.save",
    "trace": "._report",
}

# Lets torch.load read saved optimizer state before anything else here has been used.
if "torch" in _sys.modules:
    _importlib.import_module("._pickling", __name__)


def __getattr__(name: str) -> _typing.Any:
    if name == "deepspeed":  # Not in __all__, where it would hide DeepSpeed itself.
        return _importlib.import_module(".deepspeed", __name__)
    if name not in _MODULES:
        raise AttributeError(f"module 'overspill' has no attribute '{name}'")
    return getattr(_importlib.import_module(_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
