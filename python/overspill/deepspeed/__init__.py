"""Runs a DeepSpeed offload script: `import overspill.deepspeed as deepspeed`."""

from . import accelerator, comm, ops, zero
from ._distributed import init_distributed
from ._engine import DeepSpeedEngine
from ._initialize import add_config_arguments, initialize
from .accelerator import get_accelerator

dist = comm

__all__ = [
    "DeepSpeedEngine",
    "accelerator",
    "add_config_arguments",
    "comm",
    "dist",
    "get_accelerator",
    "init_distributed",
    "initialize",
    "ops",
    "zero",
]
