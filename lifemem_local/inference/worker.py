"""The process that runs llama.cpp. It reads one JSON request per line and writes one response.

If a request has "stream", its partial results precede the response, each on a line starting "+".
In its own process, llama.cpp cannot clash with PyTorch's OpenMP runtime or abort the caller.
"""

import json
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from lifemem_local.inference.llama import Context, Model, get_system_info, quantize_model
from lifemem_local.inference.prefix_batching import (
    LastTokenDecoder,
    decode_prompts,
    generate_replies,
    group_prompts,
    softmax,
)

MAX_SEQUENCES = 64
MAX_HYBRID_SEQUENCES = 8  # Each has its own recurrent state, of 50 MB in a 9B model.
SPARE_CACHE_CELLS = 2048  # For the questions after a common prefix that fills the context.

type OptionScores = tuple[list[float], float]  # The fields of `OptionProbabilities`.


class Worker:
    """Each public method is a request. `adapter` is the path of a LoRA's GGUF file."""

    def __init__(
        self, threads: int, model_path: str = "", max_tokens: int = 0, gpu: bool = True
    ) -> None:
        self._model_path, self._max_tokens = model_path, max_tokens
        self._threads, self._gpu = threads, gpu
        self._last_token_decoders: dict[int, LastTokenDecoder] = {}
        if Path(model_path).is_file():  # Load it while the parent does other work.
            self._model = self._load_model(model_path)

    def get_system_info(self) -> str:
        return get_system_info()

    def quantize(self, source: str, target: str, quantization: str) -> None:
        quantize_model(source, target, quantization, self._threads)

    def score_tokens(
        self,
        prompts: list[list[int]],
        candidates: list[list[int]],
        adapter: str | None,
        scale: float,
    ) -> list[OptionScores]:
        """Score each prompt's `candidates` as its next token."""
        indices_by_prompt: dict[tuple[int, ...], list[int]] = {}
        for index, prompt in enumerate(prompts):
            indices_by_prompt.setdefault(tuple(prompt), []).append(index)
        distinct, results = list(indices_by_prompt), {}
        with self._context.apply_adapter(adapter, scale):
            for group_indices in group_prompts(self._context, distinct):
                group = [distinct[index] for index in group_indices]
                for key, logits in zip(group, decode_prompts(self._context, group), strict=True):
                    probabilities = softmax(logits)
                    for index in indices_by_prompt[key]:
                        tokens = candidates[index]
                        results[index] = _normalize_options(
                            logits[tokens], probabilities[tokens], len(tokens)
                        )
        return [results[index] for index in range(len(prompts))]

    def score_options_at_last_token(
        self,
        prompts: list[list[int]],
        option_counts: list[int],
        letters: list[int],
        adapter: str,
        scale: float,
        top_path: str | None,
        first_layer: int,
    ) -> list[OptionScores]:
        decoders = self._last_token_decoders
        if first_layer not in decoders:
            top = self._create_context(self._load_model(top_path) if top_path else self._model)
            decoders[first_layer] = LastTokenDecoder(
                self._model, top, first_layer, self._max_tokens, letters
            )
        results = decoders[first_layer].decode(list(map(tuple, prompts)), adapter, scale)
        return [_normalize_options(*row) for row in zip(*results, option_counts, strict=True)]

    def generate(
        self,
        prompts: list[list[int]],
        adapter: str | None,
        scale: float,
        max_tokens: int,
        temperature: float,
        seeds: list[int],
        end_of_turn: int,
        on_partial: Callable[[list[int]], None] | None = None,
    ) -> list[list[int]]:
        tokens = list(map(tuple, prompts))
        replies: dict[int, list[int]] = {}
        with self._context.apply_adapter(adapter, scale):
            for indices in group_prompts(self._context, tokens, max_tokens):
                group, group_seeds = [tokens[i] for i in indices], [seeds[i] for i in indices]
                generated = generate_replies(
                    self._context,
                    group,
                    max_tokens,
                    temperature,
                    group_seeds,
                    end_of_turn,
                    on_partial,
                )
                replies |= dict(zip(indices, generated, strict=True))
        return [replies[index] for index in range(len(prompts))]

    @cached_property
    def _model(self) -> Model:
        return self._load_model(self._model_path)

    @cached_property
    def _context(self) -> Context:
        return self._create_context(self._model)

    def _load_model(self, path: str) -> Model:
        return Model(path, self._threads, self._gpu)

    def _create_context(self, model: Model) -> Context:
        max_sequences = MAX_HYBRID_SEQUENCES if model.is_hybrid else MAX_SEQUENCES
        return Context(model, self._max_tokens + SPARE_CACHE_CELLS, max_sequences)


def _normalize_options(
    letter_logits: np.ndarray, letter_probabilities: np.ndarray, option_count: int
) -> OptionScores:
    probabilities = softmax(letter_logits[:option_count].astype(np.float64))
    return probabilities.tolist(), float(letter_probabilities[:option_count].sum())


def _read_requests(requests: queue.SimpleQueue[dict[str, Any]]) -> None:
    """Exit when stdin closes, as it does however the parent dies, even during a long batch."""
    try:
        for line in sys.stdin.buffer:
            requests.put(json.loads(line))
    finally:
        os._exit(0)


def serve_requests(settings: dict[str, Any]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core dump would contain prompts.
    responses = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # A library's output must not be parsed as a response.
    requests: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    threading.Thread(target=_read_requests, args=(requests,), daemon=True).start()
    try:
        worker = Worker(**settings)
        while request := requests.get():
            if request.pop("stream", False):
                request["on_partial"] = lambda value: print(
                    f"+{json.dumps(value)}", file=responses, flush=True
                )
            response = getattr(worker, request.pop("method"))(**request)
            print(json.dumps(response), file=responses, flush=True)
    except Exception as error:
        sys.stderr.write(f"{type(error).__name__}: {error}\n")  # stderr is line-buffered.
        os._exit(1)  # A normal exit would wait for the thread that is reading stdin.


if __name__ == "__main__":
    serve_requests(json.loads(sys.argv[1]))
