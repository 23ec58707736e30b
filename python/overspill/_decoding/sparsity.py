"""Settling how a model's feed-forward layers are read: whole, or by neuron from a pack."""

import warnings
from typing import Any, Literal, NamedTuple, get_args

import torch

from .._files.pack import Pack
from .._files.pack.feed_forward import relu_layers, why_not_sparse
from .._native import Error, FormatError

Mode = Literal["off", "exact", "predicted"]


class Sparsity(NamedTuple):
    pack: Pack
    mode: Mode | None  # None leaves the choice between the first two to the engine.


def settle_sparsity(
    model: Any, source: str, pack: Pack | None, mode: Mode | None, dtype: torch.dtype | None
) -> Sparsity | None:
    """None means whole. `model` may be on the meta device."""
    if mode not in (None, *get_args(Mode)):
        raise Error(f'sparse is {mode!r}. Use "off", "exact" or "predicted", or leave it out.')
    if mode == "off" or (pack is None and mode is None):
        return None
    layers = relu_layers(model)
    if pack is None and layers:
        raise Error(
            f"sparse decoding reads neurons from a pack, and {source} is not one. Make it with: "
            f"overspill pack {source} --calibrate FILE --out DIR"
        )
    if pack is None:
        warnings.warn(f"{why_not_sparse(model)} It is streamed densely.", stacklevel=3)
        return None
    if layers != [layer.paths for layer in pack.layers] or not _has_shapes_of(pack, model):
        raise FormatError(
            f"the pack in {pack.folder} was made for other layers than those of this "
            f"{type(model).__name__}. Load it with its own class and config."
        )
    if dtype != pack.dtype:
        if mode is None:
            return None
        raise Error(
            f"the pack in {pack.folder} holds {pack.dtype}, so it cannot run as {dtype}. Leave "
            "dtype out, or pack the model again with that dtype."
        )
    if mode == "predicted":
        warnings.warn(
            f"Predicted sparsity is lossy: its predictors found {pack.recall:.1%} of the neurons "
            "that fire, so results can differ from the model's own.",
            stacklevel=3,
        )
    return Sparsity(pack, mode)


def _has_shapes_of(pack: Pack, model: Any) -> bool:
    return all(
        model.get_submodule(layer.first).weight.shape == (layer.neurons, layer.width)
        and model.get_submodule(layer.down).weight.shape == (layer.width, layer.neurons)
        for layer in pack.layers
    )
