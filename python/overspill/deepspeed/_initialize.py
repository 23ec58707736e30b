"""The calls with which a DeepSpeed script starts."""

import argparse
import os
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.utils import data

from .._native import Error
from .._ranks import roles
from .._ranks.order import rank_count
from .._ranks.start import join_ranks, launched_count
from ._config import read_config
from ._engine import DeepSpeedEngine
from ._model import prepare_model
from ._optimizer import OptimizerChoice, make_optimizer
from ._schedule import Scheduler
from ._settings import Settings
from ._source import Source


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
    config: Source | None = None,
    mesh_param: Any = None,
    config_params: Source | None = None,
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
    init_distributed(dist_init_required=dist_init_required)
    if settings.notice:
        warnings.warn(settings.notice, stacklevel=2)
    device = prepare_model(model, settings)
    parameters = list(model.parameters() if model_parameters is None else model_parameters)
    optimizer = make_optimizer(optimizer, parameters, settings)
    if callable(lr_scheduler):
        lr_scheduler = lr_scheduler(optimizer)
    elif lr_scheduler is None and optimizer is not None and settings.schedule is not None:
        lr_scheduler = Scheduler(optimizer, settings.schedule)
    loader = None if training_data is None else _loader(training_data, collate_fn, settings)
    engine = DeepSpeedEngine(model, device, optimizer, lr_scheduler, loader, settings)
    return engine, optimizer, loader, lr_scheduler


def init_distributed(*_: Any, dist_init_required: bool | None = None, **__: Any) -> None:
    """Joins torchrun's processes. Without them, makes a group of this one for the script's use."""
    distributed = torch.distributed
    if launched_count() > 1:
        join_ranks(None)
    elif distributed.is_available() and not rank_count() and dist_init_required is not False:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # There is nobody else to listen for.
        distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Adds `--deepspeed` and `--deepspeed_config`, which `initialize` reads from `args`."""
    parser.add_argument("--deepspeed", action="store_true", help="For the script's own use.")
    parser.add_argument("--deepspeed_config", help="A DeepSpeed config file.")
    return parser


def _one_config(args: Any, config: Source | None) -> Source:
    named = getattr(args, "deepspeed_config", None)
    if named is not None and config is not None:
        raise Error("initialize was given both config and args.deepspeed_config. Pass only one.")
    if (source := config if named is None else named) is None:
        raise Error("initialize needs a config: pass config, or args with deepspeed_config")
    return source


def _loader(dataset: Any, collate: Callable[..., Any] | None, settings: Settings) -> Any:
    """In DeepSpeed's order, which is the same every epoch unless the script calls `set_epoch`."""
    sampler: data.DistributedSampler[Any] | None = None
    if not isinstance(dataset, data.IterableDataset):
        sampler = data.DistributedSampler(dataset, num_replicas=roles.count(), rank=roles.rank())
    loader = data.DataLoader(
        dataset,
        settings.micro_batch,
        sampler=sampler,
        collate_fn=collate,
        drop_last=settings.drop_last,
    )
    vars(loader)["data_sampler"] = sampler
    return loader
