"""A server in this process, and ways to call it."""

import contextlib
import http.client
import json
import threading
from typing import Any, NamedTuple

import openai

from overspill._jobs.batching.scheduler import Scheduler
from overspill._jobs.batching.source import Source
from overspill._jobs.serve.server import bound, serving
from overspill._jobs.serve.settings import ServeSettings
from overspill._jobs.serve.worker import Worker

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


class Server(NamedTuple):
    name: str
    port: int
    client: openai.OpenAI
    scheduler: Scheduler
    worker: Worker

    def chat(self, messages, **fields) -> Any:
        fields = {"model": self.name, "messages": messages, "max_tokens": 8} | fields
        return self.client.chat.completions.create(**fields)

    def complete(self, prompt, **fields) -> Any:
        fields = {"model": self.name, "prompt": prompt, "max_tokens": 8} | fields
        return self.client.completions.create(**fields)

    def send(self, path, body=None, **headers):
        """The open connection. With no body, it is a GET."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        headers = {"Content-Type": "application/json"} | {
            name.replace("_", "-"): value for name, value in headers.items()
        }
        body = json.dumps(body) if isinstance(body, dict | list) else body
        connection.request("GET" if body is None else "POST", path, body, headers)
        return connection

    def call(self, path, body=None, **headers):
        """The status, and the body as text."""
        with contextlib.closing(self.send(path, body, **headers)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()


@contextlib.contextmanager
def server_of(model, **given):
    usual = dict.fromkeys(["dtype", "trace", "disk", "api_key"]) | {"gpu": "auto", "ram": "auto"}
    usual |= {"device": "cpu", "random_weights": False, "host": "127.0.0.1", "port": 0}
    settings = ServeSettings(str(model), **usual | given)
    source = Source(settings)
    scheduler = Scheduler(source.load(), source.tokenizer, source.footprint)
    worker = Worker(scheduler)
    with bound(settings) as listener, serving(listener, settings, source, worker) as url:
        thread = threading.Thread(target=worker.run)
        thread.start()
        try:
            with openai.OpenAI(
                base_url=url, api_key=settings.api_key or "-", max_retries=0
            ) as client:
                yield Server(settings.model, listener.getsockname()[1], client, scheduler, worker)
        finally:
            worker.stop()
            thread.join()
