"""The calls with which a DeepSpeed script starts."""

import argparse
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from .._native import Error
from .._sharding.start import Wishes, launched_count
from ._config import read_config
from ._distributed import ensure_group
from ._engine import DeepSpeedEngine
from ._model import prepare_model
from ._optimizer import OptimizerChoice, make_optimizer
from ._schedule import Scheduler
from ._source import ConfigSource


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: OptimizerChoice = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int | None = None,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[..., Any] | None = None,
    config: ConfigSource | None = None,
    mesh_param: Any = None,
    config_params: ConfigSource | None = None,
) -> tuple[DeepSpeedEngine, Any, Any, Any]:
    """Offloads the model, and returns the engine, optimizer, data loader and scheduler.

    The arguments are those of `deepspeed.initialize`. A model from `overspill.load` or
    `overspill.offload` keeps its own budgets.
    """
    if model is None:
        raise Error("initialize needs a model")
    if mpu is not None or mesh_param is not None:
        raise Error("overspill computes a model on one device, so it takes no mpu or mesh_param")
    source = _one_config(args, config_params if config is None else config)
    settings = read_config(source, ranks=launched_count())
    asked_device = settings.offload_arguments.get("device")
    ensure_group(Wishes(port=distributed_port), dist_init_required, asked_device)
    if settings.notice:
        warnings.warn(settings.notice, stacklevel=2)
    device = prepare_model(model, settings)
    parameters = list(model.parameters() if model_parameters is None else model_parameters)
    optimizer = make_optimizer(optimizer, parameters, settings)
    if callable(lr_scheduler):
        lr_scheduler = lr_scheduler(optimizer)
    elif lr_scheduler is None and optimizer is not None and settings.schedule is not None:
        lr_scheduler = Scheduler(optimizer, settings.schedule)
    engine = DeepSpeedEngine(model, device, optimizer, lr_scheduler, collate_fn, settings)
    if training_data is not None:
        engine.training_dataloader = engine.deepspeed_io(training_data)
    if hasattr(args, "local_rank"):
        args.local_rank = engine.local_rank
    return engine, optimizer, engine.training_dataloader, lr_scheduler


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Adds `--deepspeed` and `--deepspeed_config`, which `initialize` reads from `args`."""
    parser.add_argument("--deepspeed", action="store_true", help="For the script's own use.")
    parser.add_argument("--deepspeed_config", help="A DeepSpeed config file.")
    return parser


def _one_config(args: Any, config: ConfigSource | None) -> ConfigSource:
    named = getattr(args, "deepspeed_config", None)
    if named is not None and config is not None:
        raise Error("initialize was given both config and args.deepspeed_config. Pass only one.")
    if (source := config if named is None else named) is None:
        raise Error("initialize needs a config: pass config, or args with deepspeed_config")
    return source
