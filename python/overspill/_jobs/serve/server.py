"""Listening for requests in a thread of its own, so that the model keeps the one that loaded it."""

import asyncio
import contextlib
import logging
import socket
import threading
from collections.abc import Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from aiohttp import web

from ..._native import Error
from ..batching.source import Source
from . import limits
from .routes import Routes
from .settings import ServeSettings
from .worker import Worker

_HELPERS = 2  # One long prompt then holds up no other.
_SECONDS_TO_FINISH = 2  # For clients to take their last bytes, when the server stops.


@contextlib.contextmanager
def bound(settings: ServeSettings) -> Iterator[socket.socket]:
    """A socket that is not listening yet. A port in use is then found before the model loads."""
    family, address = settings.address
    with _naming_the_address(settings):
        listener = socket.socket(family)
    with listener:
        with _naming_the_address(settings):
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        yield listener


@contextlib.contextmanager
def serving(
    listener: socket.socket, settings: ServeSettings, source: Source, worker: Worker
) -> Iterator[str]:
    """Takes requests until the block ends, in which the worker must run. Gives the base URL."""
    host, port, *_ = listener.getsockname()
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="http", daemon=True)

    def wait_for(step: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(step, loop).result()

    with contextlib.ExitStack() as stack:
        stack.callback(loop.close)
        helpers = stack.enter_context(ThreadPoolExecutor(_HELPERS, "http-helper"))
        runner = web.AppRunner(
            Routes(settings, source, worker, helpers).application(),
            handler_cancellation=True,
            shutdown_timeout=_SECONDS_TO_FINISH,
            auto_decompress=False,
            access_log=None,
            # It would quote what is not HTTP, with a traceback. `Routes` logs all else.
            logger=logging.Logger("aiohttp", logging.CRITICAL),
        )
        thread.start()
        stack.callback(thread.join)
        stack.callback(loop.call_soon_threadsafe, loop.stop)
        wait_for(runner.setup())
        stack.callback(lambda: wait_for(runner.cleanup()))
        with _naming_the_address(settings):
            wait_for(web.SockSite(runner, listener, backlog=limits.QUEUED_CHOICES).start())
        yield f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"


@contextlib.contextmanager
def _naming_the_address(settings: ServeSettings) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(
            f"cannot listen on port {settings.port} of {settings.host}: {error.strerror}. Choose "
            "another --port or --host."
        ) from None
