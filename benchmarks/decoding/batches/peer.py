"""llama-server's side: a short trial of each number of slots, and then a run with the best."""

import concurrent.futures
import contextlib
import http.client
import json
import math
import os
import re
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...common import gpu_memory
from ...common.shapes import EMBEDDING, tensors_of
from .job import Job

_HOST = "127.0.0.1"
_TRIAL_STEPS = 6
# It fails a reply that is not UTF-8. The random model's first tokens are the bytes.
_NO_LONE_BYTES = [[token, False] for token in range(256)]
_CONTEXT_STEP = 256  # It rounds each KV cache up to this.
_LIBRARY_BYTES = 700 * 2**20  # CUDA's context, cuBLAS and the kernels.


class Slots(NamedTuple):
    number: int
    cache: str  # "", "unified" or "host".

    @classmethod
    def parse(cls, text: str) -> "Slots":
        number, _, cache = text.partition("-")
        if cache not in ("", "unified", "host"):
            raise ValueError(text)
        return cls(int(number), cache)

    def __str__(self) -> str:
        return f"{self.number}-{self.cache}".rstrip("-")


class _Failure(Exception):
    pass


def context_tokens(job: Job, slots: Slots) -> int:
    longest = len(job.prompts[0]) + job.new_tokens + 1
    caches = 1 if slots.cache == "unified" else slots.number
    return caches * math.ceil(longest * slots.number / caches / _CONTEXT_STEP) * _CONTEXT_STEP


def matrices_on_host(job: Job, slots: Slots, micro_batch: int) -> list[str]:
    """As few as leave room for the rest, by an estimate on the low side, which favours it."""
    shape = job.shape
    tensors = [each for each in tensors_of(shape) if each.name != EMBEDDING or shape.tied]
    movable = [each for each in tensors if each.name.startswith("blk.") and len(each.sizes) > 1]
    movable.sort(key=lambda each: -each.bytes)
    token_bytes = 4 * shape.layers * shape.key_heads * shape.head_size
    excess = sum(each.bytes for each in tensors) + _LIBRARY_BYTES + movable[0].bytes
    excess += context_tokens(job, slots) * token_bytes * (slots.cache != "host")
    excess += micro_batch * 4 * (3 * shape.inner + 2 * shape.hidden) - job.gpu_bytes
    names = []
    for each in movable:
        if excess > 0:
            names.append(each.name)
            excess -= each.bytes
    return names


def _flags(job: Job, slots: Slots, micro_batch: int) -> list[Any]:
    flags = ["--model", job.path, "--parallel", slots.number, "-c", context_tokens(job, slots)]
    flags += ["-b", micro_batch, "-ub", micro_batch, "-fa", "on", "--cache-ram", 0]
    flags += ["-t", len(os.sched_getaffinity(0)), "--threads-http", slots.number + 8]
    flags += ["--kv-unified"] * (slots.cache == "unified")
    flags += ["--no-kv-offload"] * (slots.cache == "host")
    if not job.gpu_bytes:
        return [*flags, "-ngl", 0]
    if names := matrices_on_host(job, slots, micro_batch):
        flags += ["--override-tensor", ",".join(f"^{re.escape(name)}=CPU" for name in names)]
    return [*flags, "-ngl", 999, "--fit", "off", "--load-mode", "none"]


class _Server:
    def __init__(self, port: int, slots: Slots) -> None:
        self._port, self._slots = port, slots

    def ask(self, path: str, body: Any = None) -> Any:
        with contextlib.closing(http.client.HTTPConnection(_HOST, self._port)) as connection:
            connection.request("POST" if body else "GET", path, body and json.dumps(body))
            response = connection.getresponse()
            if response.status != http.client.OK:
                raise _Failure(response.read().decode())
            return json.load(response)

    def complete(
        self, prompts: list[list[int]], count: int, in_own_slots: bool = False
    ) -> tuple[float, list[list[int]]]:
        """The seconds, and each reply. A client for each slot keeps all of them busy."""

        def reply(index: int) -> list[int]:
            body = {"prompt": prompts[index], "n_predict": count, "return_tokens": True}
            body |= {"temperature": 0, "top_k": 1, "samplers": ["top_k"], "ignore_eos": True}
            body |= {"logit_bias": _NO_LONE_BYTES}
            body |= {"cache_prompt": in_own_slots, "id_slot": index if in_own_slots else -1}
            return self.ask("/completion", body)["tokens"]

        began = time.perf_counter()
        with concurrent.futures.ThreadPoolExecutor(self._slots.number) as clients:
            replies = list(clients.map(reply, range(len(prompts))))
        return time.perf_counter() - began, replies


@contextlib.contextmanager
def _serving(job: Job, program: str, slots: Slots, micro_batch: int) -> Iterator[_Server]:
    with socket.create_server((_HOST, 0)) as spare:
        port = spare.getsockname()[1]
    command = [program, "--host", _HOST, "--port", port, *_flags(job, slots, micro_batch)]
    # llama.cpp is tuned for OpenMP's defaults.
    variables = {k: v for k, v in os.environ.items() if not k.startswith(("OMP_", "GOMP_"))}
    server = _Server(port, slots)
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=variables) as process,
    ):
        try:
            while process.poll() is None:
                with contextlib.suppress(_Failure, ConnectionError):
                    server.ask("/health")
                    break
                time.sleep(0.1)
            yield server
        except (_Failure, ConnectionError) as error:
            log.seek(0)
            raise _Failure(f"{error}\n{log.read()[-1500:]}") from None
        finally:
            process.kill()


def _trial(job: Job, server: _Server, slots: Slots) -> float:
    """The tokens a second that one round of prompts and a few steps predict."""
    prompts = [prompt[::-1] for prompt in job.prompts[: slots.number]]
    reading, replies = server.complete(prompts, 1, True)
    longer = [prompt + reply for prompt, reply in zip(prompts, replies, strict=True)]
    writing, _ = server.complete(longer, _TRIAL_STEPS, True)
    round_seconds = reading + (job.new_tokens - 1) * writing / _TRIAL_STEPS
    rounds = math.ceil(len(job.prompts) / slots.number)
    return len(job.prompts) * job.new_tokens / (rounds * round_seconds)


def run_peer(job: Job, program: str, choices: list[Slots], micro_batch: int) -> dict[str, Any]:
    trials = {}
    for slots in choices if len(choices) > 1 else ():
        began = time.perf_counter()
        try:
            with (
                gpu_memory.Peak(bool(job.gpu_bytes)) as peak,
                _serving(job, program, slots, micro_batch) as server,
            ):
                trials[slots] = _trial(job, server, slots)
            outcome = f"about {trials[slots]:,.0f} tokens/s in {peak.bytes / 2**30:.2f} GiB"
        except _Failure as error:
            outcome = f"failed: {error}"
        print(f"{slots} slots, {time.perf_counter() - began:.0f} s: {outcome}", flush=True)
    best = max(choices, key=lambda each: trials.get(each, 0))
    with (
        gpu_memory.Peak(bool(job.gpu_bytes)) as peak,
        _serving(job, program, best, micro_batch) as server,
    ):
        seconds, replies = server.complete(job.prompts, job.new_tokens)
    return {
        "tokens_per_second": sum(map(len, replies)) / seconds,
        "seconds": seconds,
        "gpu_bytes": peak.bytes,
        "slots": str(best),
        "trials": {str(slots): speed for slots, speed in trials.items()},
        "first_tokens": [reply[0] for reply in replies],
    }
