"""transformers' Trainer, following a DeepSpeed config without DeepSpeed."""

import math
from typing import Any

import torch
import transformers
from transformers.training_args import ParallelMode

from .._native import Error
from .._optim.adamw import AdamW
from ..deepspeed._accumulator import zero_missing_gradients
from ..deepspeed._loss_scale import LossScale
from ..deepspeed._model import cast_inputs, prepare_model
from ..deepspeed._optimizer import make_optimizer
from ..deepspeed._schedule import Scheduler
from ..deepspeed._settings import Settings
from ..deepspeed._source import ConfigSource
from .deepspeed_arguments import reconcile


class ConfigurableTrainer(transformers.Trainer):
    """Without `deepspeed`, the stock Trainer. With it, still the stock loop."""

    model: Any
    optimizer: Any
    lr_scheduler: Any
    _settings: Settings | None = None

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        *others: Any,
        deepspeed: ConfigSource | None = None,
        **kwargs: Any,
    ) -> None:
        if getattr(args, "deepspeed_plugin", None) is not None:
            raise Error(
                "these TrainingArguments have started DeepSpeed itself. Move deepspeed=... from "
                "them to overspill.Trainer, and run the script with python or torchrun."
            )
        source = getattr(args, "deepspeed", None) if deepspeed is None else deepspeed
        if source is not None:
            self._settings, args = reconcile(source, args or transformers.TrainingArguments())
            if args.parallel_mode not in (ParallelMode.NOT_PARALLEL, ParallelMode.DISTRIBUTED):
                raise Error(
                    "overspill trains on one GPU in each process. Start the script with torchrun, "
                    "or choose one GPU with CUDA_VISIBLE_DEVICES."
                )
            if model is not None:
                prepare_model(model, self._settings, args.device)
        super().__init__(model, args, *others, **kwargs)
        if self._settings is not None:
            self._take_over(self._settings)

    def _take_over(self, settings: Settings) -> None:
        for block, value, own in (
            ("optimizer", settings.adam, self.optimizer or self.optimizer_cls_and_kwargs),
            ("scheduler", settings.schedule, self.lr_scheduler),
        ):
            if value and own:
                raise Error(f"both the script and {settings.name} give the {block}. Keep one.")
        if self.optimizer is not None:
            self.optimizer = make_optimizer(self.optimizer, [], settings)
        if settings.dtype == torch.float16:
            self.accelerator.scaler = _Scaler(LossScale(settings.scaling))

    def call_model_init(self, trial: Any = None) -> Any:
        model = super().call_model_init(trial)
        if self._settings is not None:
            prepare_model(model, self._settings, self.args.device)
        return model

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        if self.optimizer is not None or self._settings is None:
            return super().create_optimizer(*args, **kwargs)
        if self._settings.adam is not None:
            # One group: unlike Trainer, DeepSpeed decays biases and norms too.
            trainable = [p for p in self.model.parameters() if p.requires_grad]
            self.optimizer = AdamW(trainable, **self._settings.adam.arguments())
        else:
            own = super().create_optimizer(*args, **kwargs)
            self.optimizer = make_optimizer(own, [], self._settings)
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if self._settings is None or self._settings.schedule is None or self.lr_scheduler:
            return super().create_scheduler(num_training_steps, optimizer)
        warmup = self.args.get_warmup_steps(num_training_steps)
        schedule = self._settings.schedule.for_run(num_training_steps, warmup)
        self.lr_scheduler = Scheduler(optimizer or self.optimizer, schedule)
        self._created_lr_scheduler = True
        return self.lr_scheduler

    def training_step(self, model: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        loss = super().training_step(model, *args, **kwargs)
        if self._settings is not None and self.accelerator.sync_gradients:
            zero_missing_gradients(model.parameters())
            if isinstance(self.accelerator.scaler, _Scaler):
                self.accelerator.scaler.unscale(model)
        return loss

    def _prepare_inputs(self, inputs: Any) -> Any:
        inputs = super()._prepare_inputs(inputs)
        if self._settings is not None and self._settings.dtype is not None:
            inputs.update(cast_inputs(inputs, self._settings.dtype))
        return inputs


class _Scaler:
    """What accelerate and Trainer need of a `GradScaler`. PyTorch's own refuses fp16 weights."""

    def __init__(self, loss_scale: LossScale) -> None:
        self._loss_scale = loss_scale
        self._overflowed = False
        self.state_dict = loss_scale.state_dict
        self.load_state_dict = loss_scale.load_state_dict

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        return loss * self._loss_scale.value

    def unscale(self, model: torch.nn.Module) -> None:
        norm = self._loss_scale.unscale_and_clip(model.parameters(), clip=0)
        self._overflowed = not math.isfinite(norm)

    def step(self, optimizer: torch.optim.Optimizer, closure: Any = None) -> None:
        if not self._overflowed:
            optimizer.step(closure)

    def update(self) -> None:
        self._loss_scale.update(self._overflowed)
