"""transformers' Trainer on a model that is sharded over torchrun's ranks."""

import contextlib
import functools
import json
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import transformers
from torch import nn

from .._override import override
from .._ranks.order import gathered
from .._ranks.weight import order_of


class ShardingTrainer(transformers.Trainer):
    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        if self.args.world_size > 1:
            override(self.accelerator, "prepare_model", _prepare_model)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        """The stock code reads the weights on rank 0 alone."""
        with gathered():
            super().save_model(*args, **kwargs)

    def _load_best_model(self) -> None:
        with _loading_files_in_order():
            super()._load_best_model()

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with _loading_files_in_order():
            super()._load_from_checkpoint(*args, **kwargs)


@contextlib.contextmanager
def _loading_files_in_order() -> Iterator[None]:
    """The stock code takes them in the order of a set, which differs between processes."""
    names = vars(transformers.trainer)
    stock = names["load_sharded_checkpoint"]
    names["load_sharded_checkpoint"] = functools.partial(_load_files, stock)
    try:
        yield
    finally:
        names["load_sharded_checkpoint"] = stock


def _load_files(stock: Callable[..., Any], model: nn.Module, folder: str, **kwargs: Any) -> Any:
    index = Path(folder, transformers.utils.SAFE_WEIGHTS_INDEX_NAME)
    if order_of(model.parameters()) is None or not index.is_file():
        return stock(model, folder, **kwargs)
    files = json.loads(index.read_bytes())["weight_map"]
    with gathered():
        for name in sorted(set(files.values())):
            model.load_state_dict(safetensors.torch.load_file(Path(folder, name)), strict=False)
        keys = model.state_dict().keys()
    return types.SimpleNamespace(
        missing_keys=[key for key in keys if key not in files],
        unexpected_keys=[key for key in files if key not in keys],
    )


def _prepare_model(stock: Callable[..., Any], /, model: nn.Module, **kwargs: Any) -> Any:
    """All that this mode leaves out is the wrapper that would average the gradients again."""
    if order_of(model.parameters()) is not None:
        kwargs |= {"evaluation_mode": True, "device_placement": False}
    return stock(model, **kwargs)
