"""Starts the worker process, sends it requests, and restarts it once if it exits."""

import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from threading import Thread
from typing import Any

from lifemem_local.core.errors import RunError
from lifemem_local.models.hardware import get_thread_count, is_apple_silicon

STDERR_HEAD_LINES = 4  # The first lines name the cause; the following ones are its consequences.


class WorkerProcess:
    def __init__(self, settings: Mapping[str, Any], descriptors: tuple[int, ...]) -> None:
        """`settings` are the arguments of `Worker`. The process inherits `descriptors`."""
        self._settings = settings
        self._descriptors = descriptors
        self._stderr_lines: list[bytes] = []
        self._stderr_reader = Thread()
        self._process: subprocess.Popen[bytes] | None = None
        self.last_error = ""  # Of the most recent call that failed.

    def call(
        self,
        method: str,
        build_arguments: Callable[[], Mapping[str, Any]],
        on_partial: Callable[[Any], None] | None = None,
    ) -> Any:
        """Call a method of `Worker`. `build_arguments` runs before each of the two attempts.

        `on_partial` receives each partial result. A second attempt repeats them from the first.
        """
        header = {"method": method, "stream": on_partial is not None}
        errors = []
        for _ in range(2):
            request = json.dumps({**header, **build_arguments()}).encode() + b"\n"
            try:
                if response := self._send_request(request, on_partial):
                    return json.loads(response)
            except BaseException:  # After Ctrl-C, a late response must not answer the next call.
                self.stop()
                raise
            errors.append(self._describe_exit(self.stop(timeout=5)))
        self.last_error = "; then ".join(dict.fromkeys(errors))
        raise RunError(
            f"The process that serves the model stopped twice ({self.last_error}). "
            f"Finished work is kept. {_suggest_remedy(self.last_error)}"
        )

    def start(self) -> subprocess.Popen[bytes]:
        """Start the worker unless it is running, without waiting for it to load the model."""
        if self._process is None:
            settings = json.dumps({**self._settings, "threads": get_thread_count()})
            # Unlike multiprocessing, this needs no __main__ guard in the user's script.
            # -P keeps the working directory off sys.path.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "lifemem_local.inference.worker", settings],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=self._descriptors,
                env=os.environ | {"GGML_NO_BACKTRACE": "1", "OPENBLAS_NUM_THREADS": "1"},
            )
            self._stderr_lines = []
            self._stderr_reader = Thread(
                target=self._read_stderr, args=(self._process.stderr,), daemon=True
            )
            self._stderr_reader.start()
        return self._process

    def stop(self, timeout: float = 0) -> int:
        """Kill the worker unless it exits within `timeout` seconds, and return its exit status."""
        process, self._process = self._process, None
        if process is None:
            return 0
        with suppress(subprocess.TimeoutExpired):
            process.wait(timeout)
        process.kill()
        self._stderr_reader.join()
        with suppress(OSError), process:  # Closes the pipes.
            pass
        return process.wait()

    def _send_request(self, request: bytes, on_partial: Callable[[Any], None] | None) -> bytes:
        """Return the response line, or b"" if the worker exited before completing it."""
        process: Any = self.start()
        try:
            process.stdin.write(request)
            process.stdin.flush()
        except OSError:
            return b""
        while (line := process.stdout.readline()).endswith(b"\n"):
            if on_partial is None or not line.startswith(b"+"):
                return line
            on_partial(json.loads(line[1:]))
        return b""

    def _read_stderr(self, stream: Iterable[bytes]) -> None:
        """Keep the first lines, and the last one, which holds the worker's exception."""
        for line in stream:
            self._stderr_lines[STDERR_HEAD_LINES:] = [line]

    def _describe_exit(self, status: int) -> str:
        stderr = " ".join(b"".join(self._stderr_lines).decode(errors="replace").split())
        if status >= 0:
            return stderr or f"exit status {status}"
        return f"{stderr} {signal.Signals(-status).name}".strip()


def _suggest_remedy(error: str) -> str:
    if re.search(r"SIGKILL|MemoryError|bad_alloc|failed to allocate|out ?of ?memory", error, re.I):
        return "It may have run out of memory: close other programs, or use a smaller model."
    if "SIGILL" in error:
        return "llama.cpp was built for another processor: reinstall llama-cpp-python here."
    remedy = "Run `lifemem doctor --self-test` to check this computer."
    return f"{remedy} If the GPU failed, set model.gpu = false." if is_apple_silicon() else remedy
