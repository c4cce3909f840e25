"""Stock llama-server on loopback: the peer for speed, and the reference for exported adapters."""

import json
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

from lifemem_local.models.hardware import get_thread_count

HOST = "127.0.0.1"
SECONDS_TO_START = 120


@contextmanager
def start_llama_server(
    base: Path, adapters: Sequence[Path], likeliest: int = 40
) -> Iterator[Callable[[Sequence[int], Path], dict[int, float]]]:
    """Yields a function from a prompt and an adapter to the likeliest tokens' log-probabilities."""
    with socket.create_server((HOST, 0)) as unused:
        port = unused.getsockname()[1]
    options = {
        "--model": base,
        "--lora": ",".join(map(str, adapters)),
        "--host": HOST,
        "--port": port,
        "--threads": get_thread_count(),
        "--ctx-size": 2048,
        "--parallel": 1,
        "--cache-ram": 0,
    }
    command = ["llama-server", "--offline", "--lora-init-without-apply"]
    command += [str(word) for option in options.items() for word in option]

    def next_token(tokens: Sequence[int], adapter: Path) -> dict[int, float]:
        lora = [{"id": adapters.index(adapter), "scale": 1.0}]
        body = {"prompt": tokens, "lora": lora, "n_predict": 1, "n_probs": likeliest}
        # It reports nothing after half a character. The bias does not reach what it reports.
        body |= {"temperature": 0, "logit_bias": [["A", 100]]}
        reply = _send_request(port, "/completion", json.dumps(body))
        (first,) = json.loads(reply)["completion_probabilities"]
        return {token["id"]: token["logprob"] for token in first["top_logprobs"]}

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            _wait_until_ready(process, port)
            yield next_token
        finally:
            process.kill()


def _wait_until_ready(process: subprocess.Popen[bytes], port: int) -> None:
    deadline = time.monotonic() + SECONDS_TO_START
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError):
            if b'"ok"' in _send_request(port, "/health"):
                return
        time.sleep(0.05)
    raise RuntimeError(f"llama-server did not start: {process.args!r}")


def _send_request(port: int, path: str, body: str | None = None) -> bytes:
    with closing(HTTPConnection(HOST, port)) as connection:
        connection.request("POST" if body else "GET", path, body)
        return connection.getresponse().read()
