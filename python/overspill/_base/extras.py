"""Importing the libraries that only some flags need."""

import importlib
from typing import Any

from .._native import Error


def require(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise Error(
            f"{purpose} needs {package}, which cannot be imported ({error}). "
            f"Install overspill's {extra} extra, or run: pip install {package}"
        ) from None
