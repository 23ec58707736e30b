"""Reconciling a DeepSpeed config with `TrainingArguments`."""

import copy
import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from .._native import FormatError
from ..deepspeed._config import read_config
from ..deepspeed._settings import Auto, Settings
from ..deepspeed._source import ConfigSource


def reconcile(source: ConfigSource, args: Any) -> tuple[Settings, Any]:
    """The settings, with "auto" filled from `args`, and a copy of `args` that follows them."""
    bf16, fp16 = args.bf16 or args.bf16_full_eval, args.fp16 or args.fp16_full_eval
    auto = Auto(
        micro_batch=args.per_device_train_batch_size,
        accumulation=args.gradient_accumulation_steps,
        clip=args.max_grad_norm or 0.0,
        lr=args.learning_rate,
        betas=(args.adam_beta1, args.adam_beta2),
        eps=args.adam_epsilon,
        weight_decay=args.weight_decay,
        dtype=torch.bfloat16 if bf16 else torch.float16 if fp16 else None,
    )
    settings = read_config(source, auto, args.world_size)
    if settings.notice:
        warnings.warn(settings.notice, stacklevel=4)
    args = copy.copy(args)
    defaults = {field.name: field.default for field in dataclasses.fields(args)}
    for name, keys, value in _counterparts(settings):
        if (asked := getattr(args, name)) not in (value, defaults[name], None):
            clash = f"{name} is {asked} in the arguments, but {value} by {settings.name}"
            if given := [key for key in keys if key in settings.given]:
                raise FormatError(f'{clash}. Set {given[0]} to "auto", or make them agree.')
            warnings.warn(
                f"{clash}, which leaves {keys[0]} to DeepSpeed's default. The default applies, as "
                'in DeepSpeed. To use the argument, set that key to "auto".',
                stacklevel=4,
            )
        setattr(args, name, value)
    # The weights themselves are 16-bit, so there is no autocast and no GradScaler.
    args.fp16 = args.bf16_full_eval = args.fp16_full_eval = False
    args.bf16 = settings.autocast_bf16
    args.mixed_precision = "bf16" if settings.autocast_bf16 else "no"
    args.deepspeed = None
    return settings, args


def _counterparts(settings: Settings) -> Iterator[tuple[str, list[str], Any]]:
    """Each argument that the config also sets: its name, the keys that do so, and their value."""
    total, micro = "train_batch_size", "train_micro_batch_size_per_gpu"
    steps = "gradient_accumulation_steps"
    yield "per_device_train_batch_size", [micro, total], settings.micro_batch
    yield steps, [steps, total], settings.accumulation
    yield "max_grad_norm", ["gradient_clipping"], settings.clip
    if settings.dtype != torch.bfloat16 and not settings.autocast_bf16:
        yield "bf16", ["bf16.enabled", "fp16.enabled"], False
    if settings.dtype != torch.float16:
        yield "fp16", ["fp16.enabled", "bf16.enabled"], False
    if adam := settings.adam:
        yield "learning_rate", ["optimizer.params.lr"], adam.lr
        yield "adam_beta1", ["optimizer.params.betas"], adam.betas[0]
        yield "adam_beta2", ["optimizer.params.betas"], adam.betas[1]
        yield "adam_epsilon", ["optimizer.params.eps"], adam.eps
        yield "weight_decay", ["optimizer.params.weight_decay"], adam.weight_decay
