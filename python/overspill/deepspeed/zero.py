"""The names of `deepspeed.zero`."""

from ._construction import GatheredParameters, Init, register_external_parameter

__all__ = ["GatheredParameters", "Init", "register_external_parameter"]
