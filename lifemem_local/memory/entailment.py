"""Scores pairs of statements with a natural language inference (NLI) model, and caches them."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
lazy import torch
lazy from safetensors import safe_open
lazy from safetensors.torch import save_file
lazy from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer
lazy from transformers.utils import logging

from lifemem_local.core.errors import UserError
from lifemem_local.core.hashing import compute_cache_key
from lifemem_local.core.progress import Progress
from lifemem_local.core.types import Floats
from lifemem_local.models.cache import create_cache_entry, get_conversion_directory
from lifemem_local.models.download import ModelFiles, list_weight_files, read_json, resolve_model
from lifemem_local.models.hardware import has_bfloat16
from lifemem_local.storage.codec import Arrays
from lifemem_local.storage.database import Sources, Store

LABELS = "entailment", "neutral", "contradiction"
MAX_TOKENS = 160
PAIR_BATCH_SIZE = 32


class Entailment:
    def __init__(self, store: Store, model_name: str, progress: Progress) -> None:
        self._store = store
        self._files = resolve_model(model_name, progress)
        self.content_hash = self._files.content_hash
        labels = read_json(self._files.path / "config.json").get("id2label", {})
        self._label_indices = {label.lower(): int(index) for index, label in labels.items()}
        if not set(LABELS) <= self._label_indices.keys():
            raise UserError(
                f'The model "{model_name}" lacks one of the labels {", ".join(LABELS)}. Set '
                'plus.entailment to a model for natural language inference, or to "".'
            )

    def classify(self, pairs: Sequence[tuple[str, str]], sources: Sources | None) -> Floats:
        """Return the logits of LABELS for each (premise, hypothesis), as [pairs, 3].

        The result is stored unless `sources` is None. Each call is batched separately, so that
        rounding does not depend on other calls.
        """

        def compute() -> Arrays:
            return {"logits": self._compute_logits(pairs)}

        key = compute_cache_key("entailment logits", self.content_hash, list(pairs))
        if sources is None:
            return compute()["logits"]
        return self._store.get_or_compute(key, "entailment", compute, sources)["logits"]

    def _compute_logits(self, pairs: Sequence[tuple[str, str]]) -> Floats:
        tokenizer, model = _load_model(self._files)
        batch_logits = []
        for batch in batched(pairs, PAIR_BATCH_SIZE, strict=False):
            tokens = tokenizer(
                list(batch),
                padding=True,
                truncation=True,
                max_length=MAX_TOKENS,
                return_tensors="pt",
            )
            with torch.inference_mode():
                batch_logits.append(model(**tokens).logits.float().numpy())
        return np.vstack(batch_logits)[:, [self._label_indices[label] for label in LABELS]]


@lru_cache(maxsize=1)
def _load_model(files: ModelFiles) -> tuple[Any, Any]:
    """Return the tokenizer and the model, cached across the waves of a run."""
    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(files.path, split_special_tokens=True)
    model = AutoModelForSequenceClassification.from_pretrained(
        _convert_to_bfloat16(files) if has_bfloat16() else files.path,
        config=AutoConfig.from_pretrained(files.path),
        use_safetensors=True,
        dtype=torch.bfloat16 if has_bfloat16() else torch.float32,
    )
    for module in model.modules():
        if hasattr(module, "pos_ebd_size"):
            module.register_forward_pre_hook(_trim_relative_positions, with_kwargs=True)
    return tokenizer, model.eval()


def _trim_relative_positions(attention: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Drop the rows of DeBERTa's position table that a short batch cannot reach.

    Each layer projects all 512 rows, which for short pairs takes longer than the tokens do.
    """
    table, token_count = kwargs["rel_embeddings"], args[0].shape[1]
    center = len(table) // 2
    attention.pos_ebd_size = span = min(center, token_count)
    return args, kwargs | {"rel_embeddings": table[center - span : center + span]}


def _convert_to_bfloat16(files: ModelFiles) -> Path:
    """Return the directory of a cached bfloat16 copy, which later loads can memory-map."""

    def convert_tensor(weight_path: Path, name: str) -> Any:
        # Reopened for each tensor, or the whole original file would stay in memory.
        with safe_open(weight_path, "pt") as weights:
            tensor = weights.get_tensor(name)
            return tensor.bfloat16() if tensor.is_floating_point() else tensor

    path = get_conversion_directory(files.content_hash) / "model.safetensors"
    with create_cache_entry(path) as temporary_path:
        if temporary_path:
            tensors = {
                name: convert_tensor(weight_path, name)
                for weight_path in list_weight_files(files.path)
                for name in safe_open(weight_path, "pt").offset_keys()
            }
            save_file(tensors, temporary_path, {"format": "pt"})
    return path.parent
