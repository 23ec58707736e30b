"""The names of `deepspeed.zero`."""

from ._construction import GatheredParameters, Init

__all__ = ["GatheredParameters", "Init"]
