"""The names of `deepspeed.ops.adam`."""

from .._optimizer import DeepSpeedCPUAdam, FusedAdam

__all__ = ["DeepSpeedCPUAdam", "FusedAdam"]
