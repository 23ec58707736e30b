"""Greedy decoding with llama.cpp's server on the CPU, from a memory-mapped file."""

import http.client
import json
import os
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from .job import Job, Stopwatch, process_figure

PROGRAM = "llama-server"


def llama_cpp(job: Job, threads: int = 0) -> dict[str, Any]:
    """Only the server is under the cap. Its buffers are small, which leaves the most for cache."""
    options = {
        "--model": job.gguf,
        "--threads": threads or len(os.sched_getaffinity(0)),
        "--ctx-size": len(job.model.prompt) + job.tokens + 1,
        "--ubatch-size": len(job.model.prompt),
        "--parallel": 1,
        "--cache-ram": 0,
        "--gpu-layers": 0,
        "--fit": "off",
    }
    # Warming up would read every expert, and repacking would copy weights out of the mapping.
    command = [PROGRAM, "--mmap", "--no-warmup", "--no-repack"]
    command += [str(part) for option in options.items() for part in option]
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
        address = f"{folder}/server.sock"
        server = subprocess.Popen(
            [*command, "--host", address],
            stdout=log,
            stderr=log,
            preexec_fn=job.cap.join if job.cap else None,
        )
        try:
            while not _is_ready(address):
                if server.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(f"{PROGRAM} ended with {server.returncode}:\n{log.read()}")
                time.sleep(0.1)
            return _generate(job, address, server.pid)
        finally:
            server.kill()
            server.wait()


def _request(address: str, path: str, body: Any = None) -> http.client.HTTPResponse:
    connection = http.client.HTTPConnection("localhost")
    connection.sock = socket.socket(socket.AF_UNIX)
    connection.sock.connect(address)
    connection.request("POST" if body else "GET", path, body and json.dumps(body))
    return connection.getresponse()


def _is_ready(address: str) -> bool:
    try:
        return _request(address, "/health").status == http.HTTPStatus.OK
    except OSError:
        return False


def _generate(job: Job, address: str, server: int) -> dict[str, Any]:
    settings = {
        "prompt": job.model.prompt,
        "n_predict": job.tokens,
        "ignore_eos": True,
        "samplers": ["top_k"],
        "top_k": 1,
        "stream": True,
    }
    stopwatch = Stopwatch(job, lambda: {"kernel_read": process_figure(server, "io", "read_bytes")})
    for line in _request(address, "/completion", settings):
        event = json.loads(line.removeprefix(b"data: ")) if line.strip() else {}
        if "error" in event:
            raise RuntimeError(f"{PROGRAM}: {event['error']}")
        for token_id in () if event.get("stop") else event.get("tokens", ()):
            stopwatch.note(token_id)
    return stopwatch.result() | {
        "host_bytes": process_figure(server, "status", "VmHWM"),
        "version": json.load(_request(address, "/props"))["build_info"],
    }
