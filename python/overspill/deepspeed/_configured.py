"""The engine's answers about its config and its ranks."""

import dataclasses
from typing import Any

import torch
from torch import distributed, nn

from .._native import Error
from .._sharding import roles
from .._sharding.order import rank_count
from ._settings import Settings


class Configured(nn.Module):
    mpu = None
    mp_world_size = 1

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._settings = settings
        self.config = settings.contents
        self.global_rank = roles.rank()
        self.world_size = self.dp_world_size = roles.count()

    @property
    def data_parallel_group(self) -> Any:
        return distributed.group.WORLD if rank_count() else None

    def get_data_parallel_rank(self) -> int:
        return self.global_rank

    def train_batch_size(self) -> int:
        return self._settings.micro_batch * self._settings.accumulation * self.world_size

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._settings.micro_batch

    def gradient_accumulation_steps(self) -> int:
        return self._settings.accumulation

    def get_batch_info(self) -> tuple[int, int, int]:
        return self.train_batch_size(), self._settings.micro_batch, self._settings.accumulation

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """Changes the steps of accumulation, and keeps the micro-batch."""
        rows = self._settings.micro_batch * self.world_size
        steps, left_over = divmod(train_batch_size, rows)
        if left_over or steps < 1:
            raise Error(f"train_batch_size is {train_batch_size}, but must be a multiple of {rows}")
        self._settings = dataclasses.replace(self._settings, accumulation=steps)

    def set_train_micro_batch_size(self, micro_batch_size: int) -> None:
        self._settings = dataclasses.replace(self._settings, micro_batch=micro_batch_size)

    def managed_gradient_accumulation(self) -> bool:
        return self._settings.counts_micro_batches

    def gradient_clipping(self) -> float:
        return self._settings.clip

    def zero_optimization_stage(self) -> int:
        return self._settings.stage

    def zero_optimization(self) -> bool:
        return self._settings.stage >= 1

    def zero_optimization_partition_gradients(self) -> bool:
        return self._settings.stage >= 2

    def zero_optimization_partition_weights(self) -> bool:
        return self._settings.stage >= 3

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        """`save_16bit_model` works whatever the config says."""
        return True

    def fp16_enabled(self) -> bool:
        return self._settings.dtype == torch.float16

    def bfloat16_enabled(self) -> bool:
        return self._settings.dtype == torch.bfloat16

    def dynamic_loss_scale(self) -> bool:
        return self._settings.scaling.dynamic

    def loss_scale(self) -> float:
        """The config's, where 0 is dynamic. The optimizer has the current one."""
        return self._settings.scaling.initial * (
            self.fp16_enabled() and not self.dynamic_loss_scale()
        )

    def steps_per_print(self) -> int | None:
        return self.config.get("steps_per_print")

    def wall_clock_breakdown(self) -> bool:
        return bool(self.config.get("wall_clock_breakdown"))

    def optimizer_name(self) -> str | None:
        name = self._block("optimizer").get("type")
        return name and name.lower()

    def optimizer_params(self) -> dict[str, Any] | None:
        return self._block("optimizer").get("params")

    def scheduler_name(self) -> str | None:
        return self._block("scheduler").get("type")

    def scheduler_params(self) -> dict[str, Any] | None:
        return self._block("scheduler").get("params")

    def _block(self, name: str) -> dict[str, Any]:
        return self.config.get(name) or {}
