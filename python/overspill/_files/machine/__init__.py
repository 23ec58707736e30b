"""Descriptions of what a machine can do."""

from .cache import cached_description

__all__ = ["cached_description"]
