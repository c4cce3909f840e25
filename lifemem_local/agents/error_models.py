"""Determines how far a poll question's predictions are expected to be from the real answers."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from scipy.special import logit
lazy import py3langid

from lifemem_local.agents.intervals import ErrorModel, get_guess_logit_std
from lifemem_local.core.types import NO_ANSWER, Floats, Question
from lifemem_local.masking import MaskedPanel
from lifemem_local.methods.base import Predictor
from lifemem_local.results import Results
from lifemem_local.runtime import ModelRuntime
from lifemem_local.text.statements import format_question

MAX_RELATED_VARIABLES = 80
GUESS_ERROR_RATIO = 0.75  # From this part of a guess's error, the shares get a caveat.
SIMILARITY_INVERSE_TEMPERATURE = 4.0
# By this margin, none of 1,000 English survey questions is assigned to another language.
MIN_LANGUAGE_LOG_RATIO = 15.0


def build_error_models(
    predictor: Predictor,
    masked_panel: MaskedPanel,
    questions: Sequence[Question],
    runtime: ModelRuntime,
) -> list[ErrorModel]:
    """Combine the predictor's held-out reliability with each question's related variables."""
    panel, models = masked_panel.panel, []
    names = [*masked_panel.profiles, *masked_panel.visible_variables]
    similarities: Floats = np.zeros((len(questions), 0))
    if names:
        texts = [format_question(panel.questions[name]) for name in names]
        queries = [format_question(question) for question in questions]
        similarities = runtime.get_embeddings().compute_similarities(queries, texts)
    for question, row in zip(questions, similarities, strict=True):
        nearest = np.argsort(-row, kind="stable")[:MAX_RELATED_VARIABLES]
        weights = np.exp(SIMILARITY_INVERSE_TEMPERATURE * row[nearest])
        relevance = {
            names[i]: float(w) for i, w in zip(nearest, weights / weights.sum(), strict=True)
        }
        reliability = predictor.get_reliability(question) if is_english(question) else None
        measured: dict[str, Any] = (
            {key: float(value) for key, value in asdict(reliability).items()} if reliability else {}
        )
        models.append(ErrorModel(relevance=relevance, **measured))
    return models


def measure_target_error(model: ErrorModel, results: Results, method_name: str) -> ErrorModel:
    """Return `model` with the share error of the run's scored targets, for a poll of a target."""
    squared_errors = []
    for cell, prediction in zip(results.cells, results.methods[method_name].answers, strict=True):
        if (is_answered := cell.human != NO_ANSWER).any():
            counts = np.bincount(cell.human[is_answered], minlength=len(cell.question.options))
            predicted_counts = prediction.probabilities[is_answered].sum(axis=0)
            real, predicted = (
                logit((c + 0.5) / (c + 0.5).sum()) for c in (counts, predicted_counts)
            )
            # The second term is the uncertainty of the measurement itself.
            squared_errors.append(np.mean((real - predicted) ** 2 + 1 / (counts + 0.5)))
    if not squared_errors:
        return model
    return replace(model, share_logit_std=float(np.sqrt(np.mean(squared_errors))))


def is_english(question: Question) -> bool:
    text = " ".join([question.text, *(option.label for option in question.options)])
    scores = dict(py3langid.rank(text))
    return max(scores.values()) - scores["en"] < MIN_LANGUAGE_LOG_RATIO


def describe_error_model(model: ErrorModel, question: Question) -> list[str]:
    """Return caveats for the parts of a prediction that are no better than a guess."""
    caveats = []
    if not is_english(question):
        caveats.append("This question is not in English, the only language that agents read well.")
    if model.share_logit_std is None:
        return [*caveats, "Its error has not been measured, so treat it as no better than a guess."]
    if model.share_logit_std >= GUESS_ERROR_RATIO * get_guess_logit_std(len(question.options)):
        caveats.append("Its overall shares are little or no better than a guess.")
    if model.correlation < model.correlation_std:
        caveats.append("Its differences between people and groups are no better than a guess.")
    return caveats
