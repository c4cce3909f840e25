"""The client of the llama.cpp worker, which loads the base model once and swaps adapters."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from lifemem_local.config.settings import ModelSettings
from lifemem_local.core.errors import RunError, UserError
from lifemem_local.core.hashing import compute_cache_key
from lifemem_local.core.progress import Progress
from lifemem_local.core.types import Floats, Lora
from lifemem_local.inference.adapter_file import AdapterBuffer, read_adapter
from lifemem_local.inference.option_tree import find_branches, multiply_branches
from lifemem_local.inference.process import WorkerProcess
from lifemem_local.models.cache import create_cache_entry, get_conversion_directory
from lifemem_local.models.catalogue import count_parameters
from lifemem_local.models.costs import should_dequantize
from lifemem_local.models.download import is_gguf_name
from lifemem_local.models.language_model import LanguageModel
from lifemem_local.models.tensor_layout import parse_layer_index
from lifemem_local.prompts import ChatTokenizer, Tokens
lazy from lifemem_local.models.gguf_conversion import (
    convert_to_gguf,
    dequantize_to_bf16,
    extract_top_layers,
)

Adapter = Path | Lora | None


@dataclass(frozen=True)
class Prompt:
    tokens: Tokens
    option_count: int
    replies: tuple[Tokens, ...] = ()  # Each option's words. If empty, its letter is scored.

    def to_record(self) -> dict[str, Any]:
        record = {"tokens": self.tokens, "options": self.option_count}
        return record | {"replies": self.replies} if self.replies else record


@dataclass(frozen=True, eq=False)
class Request:
    """One respondent's prompts. The results are independent of earlier requests."""

    prompts: Sequence[Prompt]
    adapter: Adapter = None


@dataclass(frozen=True, eq=False)
class OptionProbabilities:
    probabilities: Floats  # Over the options, summing to one.
    # The options' total probability over the whole vocabulary. An answer-only adapter is trained
    # only to compare letters, so with one this is the base model's value.
    option_mass: float


def compute_server_hash(model_hash: str, settings: ModelSettings) -> str:
    """Hash the served weights. A user's GGUF file is served with its own quantization."""
    return compute_cache_key(
        model_hash, "own" if is_gguf_name(settings.name) else settings.quantization
    )


class Server:
    """Converts the model and starts the worker on the first request."""

    def __init__(
        self, model: LanguageModel, settings: ModelSettings, run_directory: Path, progress: Progress
    ) -> None:
        self._model, self._settings = model, settings
        self._run_directory, self._progress = run_directory, progress
        self._quantization = "own" if model.gguf else settings.quantization
        self._base_path = (
            model.gguf
            or get_conversion_directory(model.content_hash) / f"{self._quantization}.gguf"
        )
        is_dequantized = should_dequantize(count_parameters(model.config), self._quantization)
        self._served_path = (
            self._base_path.with_stem("Q8_0-widened") if is_dequantized else self._base_path
        )
        self._score_base_model = lru_cache(maxsize=256)(
            lambda prompts: self._score_options(prompts, None)
        )
        self.content_hash = compute_server_hash(model.content_hash, settings)

    @property
    def context_tokens(self) -> int:
        """The limit on a prompt and its reply together."""
        return self._settings.context

    def start(self) -> None:
        """Start loading the model in the background."""
        self._worker.start()

    def predict_option_probabilities(
        self, requests: Iterable[Request]
    ) -> Iterator[list[OptionProbabilities]]:
        for request in requests:
            prompts, lora = tuple(request.prompts), self._load_adapter(request.adapter)
            self._check_lengths(
                [p.tokens + max(p.replies, key=len, default=())[:-1] for p in prompts], 0
            )
            scores = self._score_options(prompts, lora) if lora else self._score_base_model(prompts)
            if not np.isfinite([sum(probabilities) for probabilities, _ in scores]).all():
                raise RunError(
                    "The model's answers are not numbers. If it was being trained, lower the "
                    "learning rate; otherwise try another model.quantization."
                )
            yield [
                OptionProbabilities(np.array(probabilities), option_mass)
                for probabilities, option_mass in scores
            ]

    def generate(
        self,
        tokens: Tokens,
        adapter: Adapter,
        max_tokens: int,
        temperature: float = 0,
        seed: int = 0,
        on_token: Callable[[Sequence[int]], None] | None = None,
    ) -> Tokens:
        """Generate a reply, without its end token. `on_token` receives each prefix of it."""
        return self.generate_many([tokens], adapter, max_tokens, temperature, [seed], on_token)[0]

    def generate_many(
        self,
        prompts: Sequence[Tokens],
        adapter: Adapter,
        max_tokens: int,
        temperature: float = 0,
        seeds: Sequence[int] | None = None,
        on_token: Callable[[Sequence[int]], None] | None = None,
    ) -> list[Tokens]:
        """Generate in batches, which is faster, but rounding depends on the other prompts."""
        lora = self._load_adapter(adapter)
        if lora and lora.answer_only:
            raise ValueError("An answer-only adapter chooses among options and writes no text.")
        if not prompts or max_tokens < 1:
            return [() for _ in prompts]
        self._check_lengths(prompts, max_tokens)
        self._create_served_file()
        arguments = {
            "prompts": list(prompts),
            "max_tokens": max_tokens,
            "temperature": temperature,
            "seeds": [0] * len(prompts) if seeds is None else [int(seed) for seed in seeds],
            "end_of_turn": self._tokenizer.end_of_turn,
        }
        replies = self._worker.call(
            "generate", lambda: arguments | self._stage_adapter(lora, 0), on_token
        )
        return [tuple(reply) for reply in replies]

    def ensure_base_file(self) -> Path:
        """Return the base model's GGUF file, converting the model on first use."""
        with create_cache_entry(self._base_path) as temporary_path:
            if temporary_path:
                convert_to_gguf(
                    self._model, self._quantization, temporary_path, self._quantize, self._progress
                )
        return self._base_path

    def close(self) -> None:
        """Stop the worker. A later request restarts it."""
        if worker := self.__dict__.pop("_worker", None):
            worker.stop()
        if adapter_buffer := self.__dict__.pop("_adapter_buffer", None):
            adapter_buffer.close()

    def _create_served_file(self) -> None:
        base = self.ensure_base_file()
        with create_cache_entry(self._served_path) as temporary_path:
            if temporary_path:
                dequantize_to_bf16(base, temporary_path, self._progress)

    def _score_options(self, prompts: tuple[Prompt, ...], lora: Lora | None) -> list[Any]:
        if not prompts:
            return []
        self._create_served_file()
        if lora and lora.answer_only:
            return self._score_last_token(prompts, lora)
        replies = [
            prompt.replies
            or tuple((letter,) for letter in self._tokenizer.letters[: prompt.option_count])
            for prompt in prompts
        ]
        # Each branch point is a prompt of its own. The worker decodes their common prefix once.
        trees = [find_branches(option_replies) for option_replies in replies]
        arguments = {
            "prompts": [
                prompt.tokens + prefix
                for prompt, tree in zip(prompts, trees, strict=True)
                for prefix in tree
            ],
            "candidates": [tokens for tree in trees for tokens in tree.values()],
        }
        scores = iter(
            self._worker.call("score_tokens", lambda: arguments | self._stage_adapter(lora, 0))
        )
        results = []
        for option_replies, tree in zip(replies, trees, strict=True):
            branches, masses = {}, {}
            for prefix, tokens in tree.items():
                probabilities, masses[prefix] = next(scores)
                branches[prefix] = dict(zip(tokens, probabilities, strict=True))
            results.append((multiply_branches(option_replies, branches).tolist(), masses[()]))
        return results

    def _score_last_token(self, prompts: tuple[Prompt, ...], lora: Lora) -> list[Any]:
        if any(prompt.replies for prompt in prompts):
            raise ValueError("An answer-only adapter scores option letters, not `Prompt.replies`.")
        first_layer = self._choose_first_layer(lora)
        arguments = {
            "prompts": [prompt.tokens for prompt in prompts],
            "option_counts": [prompt.option_count for prompt in prompts],
            "letters": self._tokenizer.letters,
            "first_layer": first_layer,
            "top_path": str(self._create_top_file(first_layer)) if first_layer else None,
        }
        return self._worker.call(
            "score_options_at_last_token",
            lambda: arguments | self._stage_adapter(lora, first_layer),
        )

    def _load_adapter(self, adapter: Adapter) -> Lora | None:
        return read_adapter(adapter, self._model) if isinstance(adapter, Path) else adapter

    def _stage_adapter(self, lora: Lora | None, first_layer: int) -> dict[str, Any]:
        if lora is None:
            return {"adapter": None, "scale": 0}
        self._adapter_buffer.write(lora, first_layer)
        return {"adapter": str(self._adapter_buffer.path), "scale": float(lora.scale)}

    def _choose_first_layer(self, lora: Lora) -> int:
        first_layer = min(parse_layer_index(name) or 0 for name in lora.a)
        # llama.cpp aborts on a hybrid model that is left with no recurrent layer.
        layer_types = self._model.config.get("layer_types", ())
        while (
            self._model.is_hybrid
            and first_layer
            and "linear_attention" not in layer_types[first_layer:]
        ):
            first_layer -= 1
        return first_layer

    def _create_top_file(self, first_layer: int) -> Path:
        name = f"{self._served_path.stem}-from-layer-{first_layer}.gguf"
        path = get_conversion_directory(self._model.content_hash) / name
        with create_cache_entry(path) as temporary_path:
            if temporary_path:
                extract_top_layers(
                    self._served_path,
                    self._model,
                    first_layer,
                    self._tokenizer.letters,
                    temporary_path,
                )
        return path

    def _quantize(self, source: Path, target: Path) -> None:
        files = {"source": str(source), "target": str(target)}
        self._worker.call("quantize", lambda: files | {"quantization": self._quantization})

    def _check_lengths(self, prompts: Sequence[Tokens], reply_tokens: int) -> None:
        token_count = max(map(len, prompts), default=0) + reply_tokens
        if token_count > self._settings.context:
            raise UserError(
                f"A prompt needs {token_count:,} tokens, and model.context allows "
                f"{self._settings.context:,}. Raise model.context, or shorten the question, the "
                "profile or the memories (memory.top_k)."
            )

    @cached_property
    def _tokenizer(self) -> ChatTokenizer:
        return ChatTokenizer(self._model)

    @cached_property
    def _adapter_buffer(self) -> AdapterBuffer:
        return AdapterBuffer(self._model, self._run_directory)

    @cached_property
    def _worker(self) -> WorkerProcess:
        settings = {
            "model_path": str(self._served_path),
            "max_tokens": self._settings.context,
            "gpu": self._settings.gpu,
        }
        worker = WorkerProcess(settings, self._adapter_buffer.descriptors)
        weakref.finalize(self, worker.stop)  # A notebook may drop a server without closing it.
        return worker
