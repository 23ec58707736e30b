"""Packs: a ReLU model's neurons as records, with predictors of which will fire."""

from .reading import Pack, PackedLayer, check_source, is_pack, read_pack

__all__ = ["Pack", "PackedLayer", "check_source", "is_pack", "read_pack"]
