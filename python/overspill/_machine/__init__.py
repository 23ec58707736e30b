"""What a machine can do: measuring it, and reading descriptions of it."""

from .cache import cached_description

__all__ = ["cached_description"]
