"""The HTTP side of the server, all of which runs on one event loop."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Executor
from typing import Any

from aiohttp import web

from ..._base.console import say
from ..batching.source import Source
from .errors import ApiError, as_api_error
from .guards import Backlog, check_caller, declared_bytes, read_body
from .orders import Order, OrderReader
from .responses import ChatResponse, CompletionResponse, Json, Response
from .settings import ServeSettings
from .spelling import Spelling
from .worker import Update, Worker

_Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
_HEADERS_OF_ERRORS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Routes:
    def __init__(
        self, settings: ServeSettings, source: Source, worker: Worker, helpers: Executor
    ) -> None:
        """`helpers` do what would hold up the loop, such as tokenizing."""
        self._settings, self._worker, self._helpers = settings, worker, helpers
        self._reader = OrderReader(source, settings.model)
        self._spelling = Spelling(source.tokenizer)
        self._backlog = Backlog()
        self._model = {
            "id": settings.model,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "overspill",
            "max_model_len": source.context,
        }

    def application(self) -> web.Application:
        application = web.Application(middlewares=[self._around])
        application.router.add_get("/v1/models", self._list_models)
        application.router.add_get("/v1/models/{name:.+}", self._show_model)
        application.router.add_post("/v1/chat/completions", self._chat)
        application.router.add_post("/v1/completions", self._complete)
        return application

    @web.middleware
    async def _around(self, request: web.Request, handler: _Handler) -> web.StreamResponse:
        start, outcome = time.monotonic(), "cut off"
        try:
            try:
                check_caller(request, self._settings)
                response = await handler(request)
            except web.HTTPException as error:
                routes = "GET /v1/models, POST /v1/chat/completions and POST /v1/completions"
                response = _refusal(ApiError(f"this server has {routes}", status=error.status))
            except Exception as error:
                response = _refusal(as_api_error(error))
            outcome = str(response.status)
            return response
        finally:
            # Only these are logged of what the client sent, and they cannot start a new line.
            asked = ascii(f"{request.method} {request.rel_url.raw_path}"[:100])[1:-1]
            say(f"{asked} {outcome} in {time.monotonic() - start:.2f} s")

    async def _list_models(self, _: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [self._model]})

    async def _show_model(self, request: web.Request) -> web.Response:
        self._reader.check_name(request.match_info["name"])
        return web.json_response(self._model)

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, self._reader.chat, ChatResponse)

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, self._reader.completion, CompletionResponse)

    async def _answer(
        self, request: web.Request, read: Callable[[bytearray], Order], form: type[Response]
    ) -> web.StreamResponse:
        """If the client goes, aiohttp cancels this, and leaving the blocks ends the work."""
        loop = asyncio.get_running_loop()
        inbox: asyncio.Queue[Update | Exception] = asyncio.Queue()

        def listen(update: Update | Exception) -> None:
            loop.call_soon_threadsafe(inbox.put_nowait, update)

        with contextlib.ExitStack() as stack:
            with self._backlog.holding(1, declared_bytes(request)):
                body = await read_body(request)
            stack.enter_context(self._backlog.holding(1, len(body)))
            order = await loop.run_in_executor(self._helpers, read, body)
            del body
            stack.enter_context(self._backlog.holding(len(order.choices) - 1))
            stack.enter_context(self._worker.working_on(order.choices, listen))
            response = form(order, self._settings.model, self._spelling)
            updates = _until_all_end(inbox, len(order.choices))
            if order.is_streamed:
                return await _stream(request, response, updates)
            last = [update async for update in updates if update.finish]
            whole = await loop.run_in_executor(self._helpers, lambda: _json(response.whole(last)))
            return web.Response(body=whole, content_type="application/json")


async def _until_all_end(
    inbox: asyncio.Queue[Update | Exception], count: int
) -> AsyncIterator[Update]:
    while count:
        update = await inbox.get()
        if isinstance(update, Exception):
            raise update
        count -= update.finish is not None
        yield update


async def _stream(
    request: web.Request, response: Response, updates: AsyncIterator[Update]
) -> web.StreamResponse:
    headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
    stream = web.StreamResponse(headers=headers)

    async def send(chunks: list[Json]) -> None:
        if chunks:
            await stream.write(b"".join(b"data: %b\n\n" % _json(chunk) for chunk in chunks))

    with contextlib.suppress(ConnectionError):
        await stream.prepare(request)
        try:
            async for update in updates:
                await send(response.chunks(update))
            await send(response.last_chunks())
        except ConnectionError:
            raise
        except Exception as error:  # The status has gone already.
            await send([as_api_error(error).body])
        await stream.write_eof(b"data: [DONE]\n\n")
    return stream


def _refusal(error: ApiError) -> web.Response:
    headers = _HEADERS_OF_ERRORS.get(error.status)
    return web.json_response(error.body, status=error.status, headers=headers)


def _json(value: Any) -> bytes:
    return json.dumps(value, allow_nan=False, separators=(",", ":")).encode()
