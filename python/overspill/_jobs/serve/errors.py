"""Errors in OpenAI's form."""

import traceback
from typing import Any

import torch

from ..._base.console import say
from ..._native import Error


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
        kind = "server_error" if status >= 500 else kinds.get(status, "invalid_request_error")
        self.body: dict[str, Any] = {
            "error": {"message": message, "type": kind, "param": param, "code": code}
        }


def as_api_error(error: Exception) -> ApiError:
    """Logs those that are the server's own fault."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, torch.OutOfMemoryError):
        message = "memory ran out for activations. Shorten the prompt, or lower the server's --gpu."
    elif isinstance(error, Error):
        message = str(error)
    else:
        message = f"the server failed with {type(error).__name__}. Its log has more."
        # The error's own text may quote a request, so it is kept to one line.
        say("".join(traceback.format_tb(error.__traceback__)) + f"{error!r:.500}")
        return ApiError(message, status=500)
    say(f"A request failed: {message!r}")
    return ApiError(message, status=500)
