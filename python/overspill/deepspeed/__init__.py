"""Runs a DeepSpeed offload script: `import overspill.deepspeed as deepspeed`."""

from . import ops, zero
from ._engine import DeepSpeedEngine
from ._initialize import add_config_arguments, init_distributed, initialize

__all__ = [
    "DeepSpeedEngine",
    "add_config_arguments",
    "init_distributed",
    "initialize",
    "ops",
    "zero",
]
