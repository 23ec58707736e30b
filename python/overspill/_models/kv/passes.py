"""Keeping the caches of a model's own passes, such as those of `generate`, within its budgets."""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from transformers.cache_utils import DynamicCache, DynamicLayer, EncoderDecoderCache, StaticCache

from ..._decoding.replay.program import Refusal
from ..._decoding.replay.recording import idle_hooks
from ..._runtime.runtime import Runtime
from ..._torch import private
from ..._torch.override import runs_trusted_code
from ..cutting import can_be_packed, is_known_hybrid
from .account import Pass, account_of
from .pieces import Call, cut_call, decoder_layers, in_pieces, piece_tokens
from .sizes import token_bytes

_HIDDEN_STATES = 3  # The embeddings, and a layer's input and output.
_LEAST_CUT_TOKENS = 512
_LEAST_TOKENS_OF_A_SEQUENCE = 16
_SCORES = "output_attentions", "output_router_logits"
_CACHES = DynamicCache, StaticCache


class CachedPasses:
    """Wraps the forward method of a whole model."""

    def __init__(self, model: nn.Module, runtime: Runtime) -> None:
        self._model: Any = weakref.ref(model)
        self._runtime = runtime

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (pieces := self._begin(args, kwargs)) is None:
            return forward(*args, **kwargs)
        return _call_within(pieces, forward, args, kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns a context for the pass, if it is to be taken in pieces."""
        kinds = *_CACHES, EncoderDecoderCache
        cache = whole = next((each for each in kwargs.values() if type(each) in kinds), None)
        given = *args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")
        staying: list[Any] = []
        if type(whole) is EncoderDecoderCache:
            # Each pass takes the source's keys and values from their layers, so they cannot spill.
            cache, staying = whole.self_attention_cache, whole.cross_attention_cache.layers
            given = kwargs.get("decoder_input_ids"), kwargs.get("decoder_inputs_embeds"), *given
        if cache is None or type(cache) not in _CACHES:
            return None
        if cache.offloading or torch.is_grad_enabled():
            return None
        inputs = next((t for t in given if isinstance(t, torch.Tensor) and t.dim() > 1), None)
        if inputs is None or not (layers := self._layers_of(cache)):
            return None
        sequences, count = inputs.shape[:2]
        past = next((each.get_seq_length() for each in layers if isinstance(each, DynamicLayer)), 0)
        hidden_bytes, row_bytes = self._token_bytes
        hidden_bytes *= _HIDDEN_STATES * sequences * count
        coming = Pass(sequences, int(past) + count, hidden_bytes, row_bytes)
        account_of(cache, self._runtime.handle.pool).make_room(layers, coming, staying)
        if type(whole) is not DynamicCache or sequences * count <= _LEAST_CUT_TOKENS:
            return None
        model = self._model()
        size = max(piece_tokens(model, self._runtime) // sequences, _LEAST_TOKENS_OF_A_SEQUENCE)
        if count <= 2 * size or not _can_cut(model, kwargs):
            return None
        return in_pieces(model, self._runtime, count, size, functools.partial(_cut, cache))

    def _layers_of(self, cache: Any) -> list[Any]:
        """A cache that was made without a config adds them as they are used."""
        if not cache.layers and can_be_packed(model := self._model()):
            cache.layers += (cache.layer_class_to_replicate() for _ in decoder_layers(model)[0])
        layers: list[Any] = cache.layers
        return layers

    @functools.cached_property
    def _token_bytes(self) -> tuple[int, int]:
        return token_bytes(self._model())


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call_within(context: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    with context:
        return forward(*args, **kwargs)


def _can_cut(model: Any, kwargs: dict[str, Any]) -> bool:
    """Not if anything could be watching the inside of a layer, or tokens may see later ones."""
    config = model.config.get_text_config()
    media = (value for name, value in kwargs.items() if "pixel" in name or "mm_" in name)
    # For text alone, `generate` passes an empty dict of what the encoders gave.
    has_images = any(bool(x) if isinstance(x, dict) else x is not None for x in media)
    if (
        model.training
        or has_images
        or kwargs.get("token_type_ids") is not None
        or kwargs.get("is_causal") is False
        or getattr(kwargs.get("attention_mask"), "ndim", 2) != 2
        or any(kwargs.get(name) or getattr(config, name, False) for name in _SCORES)
        or config._attn_implementation not in ("sdpa", "eager")
        or not (can_be_packed(model) or is_known_hybrid(model))
        or not private.operators_are_stock()
    ):
        return False
    layers, norms = decoder_layers(model)
    try:
        for layer in layers:
            idle_hooks(layer)
    except Refusal:
        return False
    return all(_is_as_published(part) for each in layers + norms for part in each.modules())


def _is_as_published(module: nn.Module) -> bool:
    """A patch may look at the whole prompt, as those that prune a cache or steer a model do."""
    return runs_trusted_code(module) and vars(module).get("is_causal") is not False


def _cut(
    cache: Any, module: nn.Module, index: int, call: Call, pieces: list[slice]
) -> Iterator[Call]:
    """Each piece gets the part of the mask that matches what the cache will then return."""
    names = list(inspect.signature(type(module).forward).parameters)[1:]
    total = pieces[-1].stop
    # A recurrent layer's mask is by sequence and token, like its other arguments.
    if "attention_mask" not in names or not isinstance(cache.layers[index], DynamicLayer):
        yield from (cut_call(call, total, piece) for piece in pieces)
        return
    position = names.index("attention_mask")
    mask = call[0][position] if position < len(call[0]) else call[1].get("attention_mask")
    _, first_key = cache.get_mask_sizes(total, index)
    for piece in pieces:
        args, kwargs = cut_call(call, total, piece)
        count = piece.stop - piece.start
        keys, first = cache.get_mask_sizes(count, index)
        if mask is not None:
            own = mask[:, :, piece, first - first_key : first - first_key + keys]
        elif keys > count:
            hidden = args[0] if args else kwargs["hidden_states"]
            own = hidden.new_ones((1, 1, count, keys), dtype=torch.bool).tril_(keys - count)
        else:
            own = None
        if position < len(args):
            yield (*args[:position], own, *args[position + 1 :]), kwargs
        else:
            yield args, kwargs | {"attention_mask": own}
