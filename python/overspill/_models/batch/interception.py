"""Running a transformers model with other attention than its own, and no cache of its own."""

import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, Cache, DynamicCache, PreTrainedConfig
from transformers.generation.utils import ALL_CACHE_NAMES

from ..._torch.interop import DTYPES
from .attention import Heads

_NAME = "overspill_paged"


class _Current(threading.local):
    attend: Callable[..., torch.Tensor]


_current = _Current()


# Replay knows an attention function by its name and its first parameter.
def paged_attention_forward(
    module: nn.Module, query: Any, key: Any, value: Any, attention_mask: Any = None, **kwargs: Any
) -> tuple[torch.Tensor, None]:
    return _current.attend(module, query, key, value, attention_mask, kwargs)[None], None


AttentionInterface.register(_NAME, paged_attention_forward)


class Forgetful(Cache):
    """It keeps no keys or values. Replay takes only layers that are given a cache."""

    def __init__(self, layers: list[Any]) -> None:
        super().__init__(layers=layers)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return 0

    def update(self, key_states: Any, value_states: Any, *args: Any, **kwargs: Any) -> Any:
        return key_states.view_as(key_states), value_states.view_as(value_states)


class Intercepted:
    """While it is called, no other thread may use the model."""

    def __init__(self, model: Any) -> None:
        self._model = model
        found = (vars(module).get("config") for module in model.modules())
        self._configs = list({id(c): c for c in found if isinstance(c, PreTrainedConfig)}.values())
        parameters = inspect.signature(model.forward).parameters
        self._cache_name = next((x for x in ALL_CACHE_NAMES if x in parameters), "past_key_values")
        self._cache = Forgetful([])

    def __call__(
        self,
        attend: Callable[..., torch.Tensor],
        ids: list[int],
        positions: list[int],
        wanted: list[int],
    ) -> torch.Tensor:
        """The logits of the `wanted` rows."""
        kept = torch.tensor(wanted, device=self._model.device) if wanted else 1
        return self.logits(attend, self._cache, [ids], [positions], kept)[0, : len(wanted)]

    def logits(
        self,
        attend: Callable[..., torch.Tensor],
        cache: Forgetful,
        ids: list[list[int]],
        positions: list[list[int]],
        kept: torch.Tensor | int,
    ) -> torch.Tensor:
        device = self._model.device
        # With a name that it does not know, transformers makes no mask.
        earlier = [config._attn_implementation_internal for config in self._configs]
        try:
            for config in self._configs:
                config._attn_implementation_internal = _NAME
            _current.attend = attend
            outputs = self._model(
                input_ids=torch.tensor(ids, device=device),
                position_ids=torch.tensor(positions, device=device),
                logits_to_keep=kept,
                use_cache=True,
                return_dict=True,
                **{self._cache_name: cache},
            )
        finally:
            vars(_current).clear()
            for config, name in zip(self._configs, earlier, strict=True):
                config._attn_implementation_internal = name
        logits: torch.Tensor = outputs.logits
        return logits

    def heads(self) -> dict[nn.Module, Heads] | None:
        """From a pass over one token. None if some layer attends in another way."""
        config = self._model.config.get_text_config()
        stock = DynamicCache(config=config).layers
        # Some versions of transformers' sdpa leave the cap out.
        has_cap = config._attn_implementation != "sdpa"
        found: dict[nn.Module, Heads] = {}
        oddities = []

        def note(module: Any, query: Any, key: Any, value: Any, mask: Any, options: Any) -> Any:
            index, sinks = getattr(module, "layer_idx", None), options.get("s_aux")
            window = options.get("sliding_window")
            if isinstance(index, int) and index < len(stock):
                window = getattr(stock[index], "sliding_window", None)
            oddities.append(
                module in found
                or value.dtype not in DTYPES
                or any(each is not None for each in (mask, options.get("position_bias")))
            )
            found[module] = Heads(
                len(found),
                value.dtype,
                query.shape[1],
                key.shape[1],
                key.shape[3],
                value.shape[3],
                float(options.get("scaling") or key.shape[3] ** -0.5),
                (has_cap and options.get("softcap")) or 0.0,
                window or 0,
                None if sinks is None else sinks.flatten().to(torch.float32, copy=True),
            )
            return value.new_zeros((1, query.shape[1], value.shape[3]))

        self(note, [0], [0], [0])
        is_whole = len(found) == config.num_hidden_layers and not any(oddities)
        return found if is_whole else None
