"""Keeping the subclasses of transformers' Trainer within their model's budgets.

TRL's load a reference, a teacher or a reward model as they start, and sentence-transformers' load a
second model to resume. All would make a stock AdamW.
"""

import contextlib
import functools
import gc
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import transformers

from .._files.model.intercept import intercepting
from .._models.loading.diverting import diverting
from .._models.loading.load import load
from .._models.loading.sentences import is_sentence_class
from .._native import FormatError
from .._pool import OpenPool, pool_around
from .._runtime.tracker import first_tracker
from .._torch.override import arounds_of, override
from .._trainer.trainer import adamw_for
from .wrapping import wrap

_Method = Callable[..., Any]


def adapt(module: ModuleType) -> None:
    for kind in list(vars(module).values()):
        is_own = isinstance(kind, type) and kind.__module__ == module.__name__
        if is_own and issubclass(kind, transformers.Trainer):
            wrap(kind, "__init__", _start)


def _start(stock: _Method, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    model = args[0] if args else kwargs.get("model")
    if (tracker := first_tracker(model)) is None:
        stock(trainer, *args, **kwargs)
        return
    pool = tracker.runtime.handle.pool
    if _create_optimizer not in arounds_of(trainer, "create_optimizer"):  # A subclass came first.
        override(trainer, "create_optimizer", _create_optimizer)
        if is_sentence_class(type(model)):
            override(trainer, "_load_from_checkpoint", functools.partial(_load_weights, pool))
    with diverting(functools.partial(_load_into, pool)):
        stock(trainer, *args, **kwargs)


def _load_into(pool: OpenPool, source: str, auto_class: Any, **kwargs: Any) -> Any:
    try:
        budgets: dict[str, Any] = {"pool": pool_around(pool), "device": pool.device}
        return load(source, auto_class=auto_class, **budgets, **kwargs)
    except FormatError as error:
        model = auto_class.from_pretrained(source, **kwargs)
        warnings.warn(f"{source} is loaded whole, outside the budgets: {error}", stacklevel=3)
        return model


def _create_optimizer(stock: _Method, /, *args: Any, **kwargs: Any) -> Any:
    def choose(original: _Method, settings: Any, *rest: Any, **named: Any) -> Any:
        ours = None if settings.optim_args else adamw_for(settings)
        return ours or original(settings, *rest, **named)

    with intercepting(transformers.Trainer, "get_optimizer_cls_and_kwargs", choose):
        return stock(*args, **kwargs)


def _load_weights(pool: OpenPool, stock: _Method, /, *args: Any, **kwargs: Any) -> None:
    """sentence-transformers would move the second model to the device that it likes best."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(diverting(functools.partial(_load_into, pool)))
        if (models := sys.modules.get("sentence_transformers.base.model")) is not None:
            stack.enter_context(intercepting(models, "get_device_name", lambda _: str(pool.device)))
        stock(*args, **kwargs)
    gc.collect()  # That model refers to itself, and would keep its share of the pool.
