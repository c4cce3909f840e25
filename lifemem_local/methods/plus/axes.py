"""Describes a panel's questions to the item model, and encodes them with cached embeddings."""

import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
lazy import torch
lazy from transformers.utils import logging

from lifemem_local.core.codes import parse_number
from lifemem_local.core.hashing import compute_cache_key
from lifemem_local.core.types import MAX_OPTIONS, Floats, Question
from lifemem_local.item_model.items import (
    NUMERIC_OPTIONS,
    Axis,
    build_nominal_axis,
    build_ordered_axis,
)
from lifemem_local.item_model.locate import get_weights_path, hash_weights
from lifemem_local.memory.embedding import Embeddings
from lifemem_local.methods.plus.predictors import PredictorVariable
from lifemem_local.methods.statistical.features import is_ordered
from lifemem_local.runtime import ModelRuntime
from lifemem_local.text.statements import format_question
lazy from lifemem_local.item_model.encoder import AxisProjection, TextEmbedder
lazy from lifemem_local.item_model.features import AxisFeatures, predict_correlations
lazy from lifemem_local.item_model.model import ItemModel, encode_axes

NUMBERED_LABEL_PREFIX = re.compile(r"^\d+[ .:=)-]+(?=[A-Z][a-z])")  # As in "7 Strongly agree".


def build_target_axes(question: Question) -> list[Axis]:
    """Return the one axis of an ordered question, or an axis for each option of a nominal one."""
    labels, text = get_labels(question), format_question(question)
    if not is_ordered(question):
        return _build_nominal_axes(question, range(len(labels)))
    axis = build_ordered_axis(question.label, text, labels)
    low, high = parse_number(labels[0]), parse_number(labels[-1])
    if low is None or high is None:
        return [axis]
    low_label, high_label = NUMERIC_OPTIONS if low < high else NUMERIC_OPTIONS[::-1]
    return [Axis(axis.wording, axis.stem, axis.options, (low_label,), high_label)]


def build_visible_axes(variable: PredictorVariable) -> list[tuple[Axis, list[float]]]:
    """Return each axis of `variable`, with the proportions of the labels along it."""
    question, proportions = variable.question, variable.proportions.tolist()
    if not is_ordered(question):
        options = variable.axis_options.tolist()
        pairs = [[1 - proportions[option], proportions[option]] for option in options]
        return list(zip(_build_nominal_axes(question, options), pairs, strict=True))
    if question.kind == "numeric" or len(proportions) > MAX_OPTIONS:
        axis = build_ordered_axis(question.label, format_question(question), NUMERIC_OPTIONS)
        return [(axis, [0.5, 0.5])]
    return [(build_target_axes(question)[0], proportions)]


def get_labels(question: Question) -> list[str]:
    return [NUMBERED_LABEL_PREFIX.sub("", option.label).lower() for option in question.options]


def _build_nominal_axes(question: Question, options: Sequence[int]) -> list[Axis]:
    labels, text = get_labels(question), format_question(question)
    return [
        build_nominal_axis(
            question.label, text, labels[option], [labels[i] for i in options if i != option]
        )
        for option in options
    ]


class _AdaptedEmbeddings(Embeddings):
    """`memory.encoder` with the item model's LoRA. Its vectors are stored under their own hash."""

    def __init__(self, runtime: ModelRuntime, item_model: ItemModel, weights_hash: str) -> None:
        encoder_name = runtime.settings.memory.encoder
        super().__init__(runtime.store, encoder_name, runtime.progress, weights_hash)
        self._item_model = item_model

    def embed_unstored(self, texts: Sequence[str]) -> Floats:
        return self._embedder(texts).numpy()

    @cached_property
    def _embedder(self) -> TextEmbedder:
        logging.disable_progress_bar()
        return self._item_model.load_embedder(self._files.path)


class ItemModelRuntime:
    """The item model of `plus.item_model`, on `memory.encoder`. Loads on first use."""

    def __init__(self, runtime: ModelRuntime) -> None:
        self._runtime = runtime
        self._path: Path = get_weights_path(runtime.settings.plus.item_model)
        encoder_hash = runtime.get_embeddings().content_hash
        self.content_hash = compute_cache_key(hash_weights(self._path), encoder_hash)
        self.correlate_statement = lru_cache(maxsize=1024)(self._correlate_statement)

    @cached_property
    def model(self) -> ItemModel:
        return ItemModel(self._path)

    def encode_axes(self, axes: Sequence[Axis], shares: Sequence[list[float]]) -> AxisFeatures:
        return encode_axes(self._projection, self._embed_texts, axes, shares)

    def _correlate_statement(self, statement: str, axes: tuple[Axis, ...]) -> Floats:
        """Return a correlation for each axis, from wording alone. `statement` is not stored."""
        statement_axes = [build_ordered_axis(statement, statement, ("no", "yes"))]
        with torch.inference_mode():
            rows = self._projection(
                statement_axes, lambda texts: torch.tensor(self._embeddings.embed_unstored(texts))
            )
            return predict_correlations(rows, self._projection(axes, self._embed_texts))[0].numpy()

    def _embed_texts(self, texts: Sequence[str]) -> torch.Tensor:
        return torch.from_numpy(np.array(self._embeddings.embed(texts)))

    @property
    def _is_encoder_adapted(self) -> bool:
        return self.model.encoder_hash == self._runtime.get_embeddings().content_hash

    @cached_property
    def _embeddings(self) -> Embeddings:
        if self._is_encoder_adapted:
            return _AdaptedEmbeddings(self._runtime, self.model, self.content_hash)
        return self._runtime.get_embeddings()

    @cached_property
    def _projection(self) -> AxisProjection:
        if self._is_encoder_adapted:
            return self.model.load_projection()
        self._runtime.progress.note(
            "The item model was trained for another memory.encoder, so it will mistake the sign "
            "of more questions. docs/item-model.md says how to train one for this encoder."
        )
        projection = AxisProjection(self._embed_texts(["yes"]).shape[1]).eval()
        projection.initialize(self._embed_texts)
        return projection
