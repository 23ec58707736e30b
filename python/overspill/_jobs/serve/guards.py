"""Who may call the server, and how much they may send."""

import asyncio
import contextlib
import hmac
import re
from collections.abc import Iterator

from aiohttp import web

from ..._native import format_bytes
from . import limits
from .errors import ApiError
from .settings import ServeSettings, is_loopback

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d*)?")


def check_caller(request: web.Request, settings: ServeSettings) -> None:
    headers = request.headers
    # A browser sends one of these for a page, and the page cannot stop it.
    if "Origin" in headers or headers.get("Sec-Fetch-Site", "none") != "none":
        raise ApiError("web pages may not call this server", status=403, code="origin_not_allowed")
    if settings.api_key is not None:
        scheme, _, key = headers.get("Authorization", "").partition(" ")
        is_right = key.isascii() and hmac.compare_digest(key.strip(), settings.api_key)
        if not (is_right and scheme.lower() == "bearer"):
            message = 'the API key is missing or wrong. Send it as "Authorization: Bearer KEY".'
            raise ApiError(message, status=401, code="invalid_api_key")
        return
    # A page can point its own name at this machine, but that name then shows here.
    found = _HOST.fullmatch(headers.get("Host", "").lower())
    name = (found[1] or found[2]) if found else ""
    if not (is_loopback(name) or name in ("localhost", settings.host.lower())):
        raise ApiError(
            "a server with no API key answers only to localhost and loopback addresses. To reach "
            "it by another name, start it with --api-key.",
            status=403,
            code="host_not_allowed",
        )


def declared_bytes(request: web.Request) -> int:
    """The most that its body can have. Raises if the headers alone rule the body out."""
    # A form on a page can send other types, but not this one.
    if request.content_type != "application/json":
        raise ApiError('send the body with "Content-Type: application/json"', status=415)
    if request.headers.get("Content-Encoding", "identity").lower() != "identity":
        raise ApiError("send the body uncompressed", status=415)
    if (request.content_length or 0) > limits.BODY_BYTES:
        raise _too_large()
    return request.content_length or limits.BODY_BYTES


async def read_body(request: web.Request) -> bytearray:
    """Not `request.read`, whose copy would stay until the connection's next request."""
    body = bytearray()

    async def read() -> None:
        async for block in request.content.iter_any():
            body.extend(block)
            if len(body) > limits.BODY_BYTES:
                raise _too_large()

    try:
        await asyncio.wait_for(read(), limits.BODY_SECONDS)
    except asyncio.TimeoutError:
        raise ApiError(f"the body took over {limits.BODY_SECONDS} s to come", status=408) from None
    except (web.RequestPayloadError, ConnectionError):
        raise ApiError("the body is broken or cut short") from None
    return body


class Backlog:
    """Counts what has been accepted and not yet answered. For the event loop's thread."""

    def __init__(self) -> None:
        self.choices = self._bytes = 0

    @contextlib.contextmanager
    def holding(self, choices: int, size: int = 0) -> Iterator[None]:
        is_full = self.choices + choices > limits.QUEUED_CHOICES
        if is_full or self._bytes + size > limits.QUEUED_BYTES:
            raise ApiError("the queue is full. Try again later.", status=429, code="queue_full")
        self.choices, self._bytes = self.choices + choices, self._bytes + size
        try:
            yield
        finally:
            self.choices, self._bytes = self.choices - choices, self._bytes - size


def _too_large() -> ApiError:
    return ApiError(f"the body is over the limit of {format_bytes(limits.BODY_BYTES)}", status=413)
