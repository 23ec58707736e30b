"""Packs: a ReLU model's neurons as records, with predictors of which will fire.

Only the reader is imported here, since loading a model depends on it and writing on loading.
"""

from .reading import Pack, PackedLayer, check_source, is_pack, read_pack

__all__ = ["Pack", "PackedLayer", "check_source", "is_pack", "read_pack"]
