"""Recognising diffusers' pipelines and models, without importing it."""

from typing import Any

from torch import nn


def is_from_diffusers(kind: Any) -> bool:
    """Of a class. Not one of the transformers models that it defines, such as safety checkers."""
    bases = kind.__mro__ if isinstance(kind, type) and hasattr(kind, "config_name") else ()
    return any(each.__module__.startswith("diffusers.") for each in bases)


def is_pipeline(value: Any) -> bool:
    kind = type(value)
    return is_from_diffusers(kind) and hasattr(kind, "components")


def components_of(pipeline: Any) -> dict[str, nn.Module]:
    return {name: each for name, each in vars(pipeline).items() if isinstance(each, nn.Module)}


def as_a_module(value: Any) -> Any:
    """A pipeline's components side by side. Anything else is returned as it is."""
    return nn.ModuleDict(components_of(value)) if is_pipeline(value) else value
