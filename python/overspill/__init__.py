"""Train PyTorch models that do not fit in memory, across GPU, RAM and disk."""

import importlib as _importlib
import sys as _sys
import typing as _typing

from ._libraries.watching import watch_libraries as _watch_libraries
from ._native import BudgetError, Error, FormatError, StorageError

if _typing.TYPE_CHECKING:
    from . import deepspeed as deepspeed
    from ._checkpoint.resume import resume
    from ._checkpoint.save import save
    from ._models.loading.load import load
    from ._models.loading.tokenizer import load_tokenizer
    from ._models.loss.chunked_loss import chunked_loss
    from ._models.offload import offload
    from ._optim.adamw import AdamW
    from ._pool import Pool
    from ._runtime.report import Report, report, trace
    from ._sharding.roles import gathered
    from ._trainer.trainer import Trainer

__all__ = [
    "AdamW",
    "BudgetError",
    "Error",
    "FormatError",
    "Pool",
    "Report",
    "StorageError",
    "Trainer",
    "chunked_loss",
    "gathered",
    "load",
    "load_tokenizer",
    "offload",
    "report",
    "resume",
    "save",
    "trace",
]

# Imported on first use: torch and transformers take seconds, which `overspill --help` should not.
_MODULES = {
    "AdamW": "._optim.adamw",
    "Pool": "._pool",
    "Report": "._runtime.report",
    "Trainer": "._trainer.trainer",
    "chunked_loss": "._models.loss.chunked_loss",
    "gathered": "._sharding.roles",
    "load": "._models.loading.load",
    "load_tokenizer": "._models.loading.tokenizer",
    "offload": "._models.offload",
    "report": "._runtime.report",
    "resume": "._checkpoint.resume",
    "save": "._checkpoint.save",
    "trace": "._runtime.report",
}

# Lets torch.load read saved optimizer state before anything else here has been used.
if "torch" in _sys.modules:
    _importlib.import_module("._pickling", __name__)

_watch_libraries()


def __getattr__(name: str) -> _typing.Any:
    if name == "deepspeed":  # Not in __all__, where it would hide DeepSpeed itself.
        return _importlib.import_module(".deepspeed", __name__)
    if name not in _MODULES:
        raise AttributeError(f"module 'overspill' has no attribute '{name}'")
    return getattr(_importlib.import_module(_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
