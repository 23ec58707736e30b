"""What a config's rotary position embeddings (RoPE) mean for the length of a text."""

import bisect
from typing import Any

from .._native import FormatError

_FIXED = frozenset({"default", "linear", "llama3", "proportional", "yarn"})


def frequencies_at(config: Any, length: int) -> tuple[str, ...] | None:
    """A name for the frequencies of a pass over `length` tokens, if other lengths share them."""
    names = []
    for rope in _ropes(config):
        kind = rope["rope_type"]
        if kind == "longrope":
            names.append("long" if length > rope["original_max_position_embeddings"] else "short")
        elif kind in _FIXED or (kind == "dynamic" and length < config.max_position_embeddings):
            names.append(kind)
        else:
            return None
    return tuple(names)


def steady_length(config: Any, most: int) -> int:
    """Up to `most`, the longest pass that has the frequencies of a single token's."""
    if (first := frequencies_at(config, 1)) is None:
        return 0
    return bisect.bisect(
        range(1, most + 1), False, key=lambda n: frequencies_at(config, n) != first
    )


def stretched_context(config: Any) -> int:
    """The length that scaling is meant to reach, which the config's own limit may not show."""
    lengths = [0]
    for rope in _ropes(config):
        if rope["rope_type"] in ("dynamic", "yarn"):
            trained = rope.get("original_max_position_embeddings") or config.max_position_embeddings
            factor = rope.get("factor") or 1
            if not all(isinstance(n, int | float) and 0 < n < 2**32 for n in (trained, factor)):
                raise FormatError(
                    "the RoPE in the model's config.json must have a positive factor and length, "
                    f"and has {factor!r:.30} and {trained!r:.30}"
                )
            lengths.append(int(trained * factor))
    return max(lengths)


def length_that_changes_positions(config: Any) -> int | None:
    """With LongRoPE, as in Phi-3, one longer row changes how its whole batch encodes positions."""
    text = config.get_text_config()
    for rope in _ropes(text):
        if rope["rope_type"] == "longrope":
            return int(rope.get("original_max_position_embeddings", text.max_position_embeddings))
    return None


def _ropes(config: Any) -> list[dict[str, Any]]:
    """There may be one for each kind of layer."""
    settings = getattr(config, "rope_parameters", None) or {}
    each = (settings, *settings.values())
    return [rope for rope in each if isinstance(rope, dict) and "rope_type" in rope]
