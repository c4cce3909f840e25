"""Puts the record reader in front of another predictor."""

from collections.abc import Sequence
from dataclasses import astuple, replace
from typing import Any, cast

import numpy as np

from lifemem_local.core.progress import Progress
from lifemem_local.core.types import Ints, Question
from lifemem_local.masking import MaskedPanel
from lifemem_local.memory.entailment import Entailment
from lifemem_local.memory.record import RecordReader
from lifemem_local.methods.base import Prediction, Predictor, Reliability, RetrievedEvent
from lifemem_local.runtime import ModelRuntime

# The reader cannot tell a rewording from a similar question, whose real answers may differ.
# share_logit_std is its error on ten hidden personality items; the others are set by judgment.
READER_RELIABILITY = Reliability(correlation=0.5, correlation_std=0.25, share_logit_std=0.85)
MIN_SHOWN_REMAINDER = 0.05  # With less weight, the fallback's events explain nothing.


class RecordFirstPredictor:
    """A `Predictor` that passes to `fallback` whatever the record does not settle."""

    def __init__(self, reader: RecordReader, fallback: Predictor, progress: Progress) -> None:
        self._reader, self._fallback, self._progress = reader, fallback, progress

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fallback, name)

    def predict_probabilities(
        self, masked_panel: MaskedPanel, respondent_indices: Ints, questions: Sequence[Question]
    ) -> list[Prediction]:
        fallbacks = self._fallback.predict_probabilities(
            masked_panel, respondent_indices, questions
        )
        predictions = []
        with self._progress.stage("Reading the record", len(questions)) as advance:
            for question, fallback in zip(questions, fallbacks, strict=True):
                mass = self._reader.predict(masked_panel, respondent_indices, question)
                weights = mass.sum(axis=1)
                probabilities = mass + (1 - weights[:, None]) * fallback.probabilities
                predictions.append(
                    replace(fallback, probabilities=probabilities, record_weights=weights)
                )
                advance(1)
        return predictions

    def get_reliability(self, question: Question) -> Reliability | None:
        """Mix the fallback's and the reader's, by the mean weight of the record.

        With over two options, the reader often takes a similar question's answer for this one's.
        Its shares are then no closer than the fallback's, so the fallback's reliability applies.
        """
        fallback = self._fallback.get_reliability(question)
        if fallback is None or len(question.options) > 2:
            return fallback
        masked_panel = self._reader.masked_panel
        mass = self._reader.predict(masked_panel, masked_panel.evaluated_indices, question)
        weight = float(mass.sum(axis=1).mean())
        values = np.array([astuple(READER_RELIABILITY), astuple(fallback)])
        correlation = weight * values[0, 0] + (1 - weight) * values[1, 0]
        stds = np.sqrt(weight * values[0, 1:] ** 2 + (1 - weight) * values[1, 1:] ** 2)
        return Reliability(float(correlation), *stds.tolist())

    def get_supporting_events(
        self, masked_panel: MaskedPanel, respondent_index: int, question: Question
    ) -> list[RetrievedEvent]:
        """Return the events that settle `question`, then the fallback's at their reduced weight."""
        settling = self._reader.find_events(masked_panel, respondent_index, question)
        remainder = 1 - sum(weight for _, weight in settling)
        shown = {(event.statement, event.wave) for event, _ in settling}
        return [RetrievedEvent(*pair) for pair in settling] + [
            RetrievedEvent(item.event, item.score * remainder)
            for item in self._fallback.get_supporting_events(
                masked_panel, respondent_index, question
            )
            if remainder > MIN_SHOWN_REMAINDER
            and (item.event.statement, item.event.wave) not in shown
        ]


def add_record_reader(
    fallback: Predictor, masked_panel: MaskedPanel, runtime: ModelRuntime
) -> Predictor:
    """Return `fallback` behind the record reader, or alone if `plus.entailment` is empty."""
    settings = runtime.settings
    if not settings.plus.entailment:
        return fallback
    entailment = Entailment(runtime.store, settings.plus.entailment, runtime.progress)
    reader = RecordReader(masked_panel, runtime.get_embeddings(), entailment, settings.memory.decay)
    return cast(Predictor, RecordFirstPredictor(reader, fallback, runtime.progress))
