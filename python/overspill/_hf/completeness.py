"""Refusing a checkpoint that does not fill its model. transformers would make the rest up."""

from typing import Any

from .._native import FormatError
from .request import Request


def check_complete(request: Request, model: Any, missing: set[str]) -> None:
    body = f"{model.base_model_prefix}." if model.base_model is not model else ""
    names = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    for name in sorted(names & missing):
        if not request.allows_new_head or (name.startswith(body) and ".pooler." not in f".{name}"):
            raise FormatError(
                f"{request.base} has no tensor for {name}. Download it again, or if this is a new "
                "head, pass auto_class."
            )


def check_shapes(request: Request, info: Any, allows_mismatch: bool) -> None:
    for name, saved, expected in () if allows_mismatch else sorted(info.mismatched_keys):
        raise FormatError(
            f"{name} in {request.base} has shape {list(saved)}, but its config needs "
            f"{list(expected)}"
        )
