"""Base classes of predictors that learn from a target's visible answers."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Self

import numpy as np
lazy from scipy.special import log_softmax

from lifemem_local.core.errors import UserError
from lifemem_local.core.hashing import compute_cache_key
from lifemem_local.core.progress import Progress
from lifemem_local.core.types import Floats, Ints, Question
from lifemem_local.masking import MaskedPanel
from lifemem_local.methods.base import Prediction, Predictor
from lifemem_local.methods.statistical.datasets import (
    RegressionDataset,
    build_datasets,
    create_encoder,
    get_visible_targets,
    select_variables,
)
from lifemem_local.methods.statistical.features import get_current_snapshots
from lifemem_local.methods.statistical.transitions import apply_transition_prior
lazy from lifemem_local.storage.codec import Arrays
lazy from lifemem_local.storage.database import Store

RESPONDENT_BATCH_SIZE = 4_096


class TargetPredictor(Predictor):
    """Predicts the study's targets only. A target with no visible answer is uniform."""

    name: ClassVar[str]
    version: ClassVar[str] = "0.1.0"  # Override it when the subclass's results change.

    def __init__(self, masked_panel: MaskedPanel) -> None:
        panel = masked_panel.panel
        self.targets = {name: panel.questions[name] for name in panel.targets}
        self.visible_targets = get_visible_targets(masked_panel)

    @classmethod
    def fit(cls, masked_panel: MaskedPanel, store: Store, progress: Progress) -> Self:
        return cls(masked_panel)

    @abstractmethod
    def predict_logits(
        self, masked_panel: MaskedPanel, respondent_indices: Ints, names: Sequence[str]
    ) -> list[Floats]:
        """Return [respondents, options] for each target, with options in the panel's order."""

    def has_model(self, question: Question) -> bool:
        return self._is_target(question) and question.name in self.visible_targets

    def predict_log_probabilities(
        self, masked_panel: MaskedPanel, respondent_indices: Ints, question: Question
    ) -> Floats:
        """Predict a `question` that `has_model`, in its own option order."""
        [logits] = self.predict_logits(masked_panel, respondent_indices, [question.name])
        return self._normalize_logits(question, logits)

    def predict_probabilities(
        self, masked_panel: MaskedPanel, respondent_indices: Ints, questions: Sequence[Question]
    ) -> list[Prediction]:
        for question in questions:
            if not self._is_target(question):
                raise UserError(
                    f'The method "{self.name}" learns from answers to the study\'s targets, so '
                    f'it cannot answer the new question "{question.text}". Use lifemem-plus.'
                )
        names = [question.name for question in questions if self.has_model(question)]
        logits = self.predict_logits(masked_panel, respondent_indices, names)
        return [
            Prediction(np.exp(self._normalize_logits(question, logits[names.index(question.name)])))
            if question.name in names
            else predict_uniform(len(respondent_indices), question)
            for question in questions
        ]

    def _is_target(self, question: Question) -> bool:
        target = self.targets.get(question.name)
        return target is not None and sorted(_get_codes(target)) == sorted(_get_codes(question))

    def _normalize_logits(self, question: Question, logits: Floats) -> Floats:
        """Return log-probabilities in the order of `question.options`."""
        panel_codes = _get_codes(self.targets[question.name])
        order = [panel_codes.index(code) for code in _get_codes(question)]
        return log_softmax(logits.astype(float), axis=1)[:, order]


class RegressionPredictor(TargetPredictor):
    """One model for each target on shared features, stored as arrays named "{part}/{target}"."""

    def __init__(self, masked_panel: MaskedPanel, arrays: Arrays) -> None:
        super().__init__(masked_panel)
        self.encoder = create_encoder(masked_panel, arrays["predictors"])
        self.models: dict[str, dict[str, np.ndarray]] = {name: {} for name in self.visible_targets}
        for array_name, array in arrays.items():
            part, _, target = array_name.partition("/")
            if target:
                self.models[target][part] = array

    @classmethod
    def fit(cls, masked_panel: MaskedPanel, store: Store, progress: Progress) -> Self:
        targets = get_visible_targets(masked_panel)

        def fit_targets() -> Arrays:
            arrays: dict[str, np.ndarray] = {"predictors": select_variables(masked_panel)}
            encoder = create_encoder(masked_panel, arrays["predictors"])
            with progress.stage(f"Fitting {cls.name} to visible answers", len(targets)) as advance:
                for dataset in build_datasets(masked_panel, encoder):
                    model = {**cls.fit_target(dataset), "centre": dataset.column_means}
                    arrays |= {f"{part}/{dataset.question.name}": model[part] for part in model}
                    advance(1)
            return arrays

        key = compute_cache_key(
            cls.name, cls.version, masked_panel.digest, masked_panel.task, targets
        )
        return cls(masked_panel, store.get_or_compute(key, cls.name, fit_targets, "everyone"))

    @staticmethod
    @abstractmethod
    def fit_target(dataset: RegressionDataset) -> Arrays: ...

    @staticmethod
    @abstractmethod
    def predict_target(model: Arrays, matrix: Floats) -> Floats:
        """Return logits for the newest wave. `matrix` is centred as the dataset's was."""

    def predict_logits(
        self, masked_panel: MaskedPanel, respondent_indices: Ints, names: Sequence[str]
    ) -> list[Floats]:
        models, batch_logits = [self.models[name] for name in names], []
        batch_count = len(respondent_indices) // RESPONDENT_BATCH_SIZE + 1
        for batch in np.array_split(respondent_indices, batch_count):
            matrix = self.encoder.encode(masked_panel, get_current_snapshots(masked_panel, batch))
            batch_logits.append(
                [self.predict_target(model, matrix - model["centre"]) for model in models]
            )
        return [
            apply_transition_prior(masked_panel, respondent_indices, name, np.vstack(logits))
            for name, *logits in zip(names, *batch_logits, strict=True)
        ]


def predict_uniform(respondent_count: int, question: Question) -> Prediction:
    option_count = len(question.options)
    return Prediction(np.full((respondent_count, option_count), 1 / option_count))


def _get_codes(question: Question) -> list[str]:
    return [option.code for option in question.options]
