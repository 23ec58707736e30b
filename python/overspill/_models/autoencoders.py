"""diffusers' autoencoders, which have few weights and a pipeline's largest activations."""

import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._pool import OpenPool
from .._runtime.tracker import find_tracker
from .._torch import private
from .._torch.enclosure import enclose_method
from .._torch.override import override
from .._torch.pipelines import is_from_diffusers


def is_autoencoder(kind: type) -> bool:
    return is_from_diffusers(kind) and hasattr(kind, "encode") and hasattr(kind, "decode")


def suit_autoencoder(model: nn.Module, pool: OpenPool) -> None:
    """Pipelines call its two halves, and never its forward method."""
    for name in ("encode", "decode"):
        enclose_method(model, name)
        if pool.given_bytes is None:
            override(model, name, functools.partial(_until_there_is_room, pool))
    for name in ("to", "float", "half"):
        override(model, name, functools.partial(_cast, weakref.ref(model)))


def _cast(model: Callable[[], Any], stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """SDXL's pipelines widen it for each image, since it overflows in fp16."""
    for tracker in filter(None, map(find_tracker, model().parameters())):
        tracker.on_cast = tracker.on_cast or (lambda: None)
    return stock(*args, **kwargs)


@torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
def _until_there_is_room(
    pool: OpenPool, run: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """An automatic budget shrinks for the pass after one that ran out, so no denoising is lost."""
    states, earlier_budget = _random_states(pool.device, (args, kwargs)), None
    while True:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "GPU memory ran out")
                return run(*args, **kwargs)
        except torch.OutOfMemoryError:
            budget = pool.compute_budget()
            if earlier_budget is not None and budget >= earlier_budget:
                raise
            earlier_budget = budget
        for generator, state in states:
            generator.set_state(state)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _random_states(device: torch.device, inputs: Any) -> list[tuple[torch.Generator, torch.Tensor]]:
    """Some decoders add noise."""
    generators = [each for each in private.tree_leaves(inputs) if isinstance(each, torch.Generator)]
    generators.append(torch.default_generator)
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    return [(generator, generator.get_state()) for generator in generators]
