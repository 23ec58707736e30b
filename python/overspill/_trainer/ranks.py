"""transformers' Trainer on a model that is sharded over torchrun's ranks."""

from collections.abc import Callable
from typing import Any

import transformers
from torch import nn

from .._sharding.roles import gathered
from .._sharding.weight import order_of
from .._torch.override import override


class ShardingTrainer(transformers.Trainer):
    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        if self.args.world_size > 1:
            override(self.accelerator, "prepare_model", _prepare_model)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        """The stock code reads the weights on rank 0 alone."""
        with gathered():
            super().save_model(*args, **kwargs)


def _prepare_model(stock: Callable[..., Any], /, model: nn.Module, **kwargs: Any) -> Any:
    """All that this mode leaves out is the wrapper that would average the gradients again."""
    if order_of(model.parameters()) is not None:
        kwargs |= {"evaluation_mode": True, "device_placement": False}
    return stock(model, **kwargs)
