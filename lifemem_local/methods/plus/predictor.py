"""The predictor of `lifemem-plus`: overall shares plus each respondent's terms, as log-odds."""

import heapq
from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter

import numpy as np
from scipy.special import softmax

from lifemem_local.core.types import Event, Floats, Ints, Lora, Question
from lifemem_local.masking import MaskedPanel
from lifemem_local.methods.base import Prediction, Predictor, Reliability, RetrievedEvent
from lifemem_local.methods.plus.adapter import (
    REFERENCE_SAMPLE_SIZE,
    compute_adapter_term,
    predict_adapter_log_probabilities,
)
from lifemem_local.methods.plus.factors import build_adapter_coefficients
from lifemem_local.methods.plus.model import PlusModel
from lifemem_local.methods.plus.predictors import is_rating_scale
from lifemem_local.methods.plus.stacking import predict_vote, select_vote_variables
from lifemem_local.methods.plus.zero_shot import estimate_event_shifts, fit_offsets
from lifemem_local.results import AdapterStates, HeldOutScore
from lifemem_local.runtime import ModelRuntime
from lifemem_local.text.statements import build_event

VOTE, READOUT = "vote", "read-out"


class PlusPredictor(Predictor):
    def __init__(self, masked_panel: MaskedPanel, runtime: ModelRuntime) -> None:
        self._model, self._runtime = PlusModel(masked_panel, runtime), runtime
        self._predictors = self._model.predictors
        self._fit_question = lru_cache(maxsize=256)(self._model.fit_question)

    def predict_probabilities(
        self, masked_panel: MaskedPanel, respondent_indices: Ints, questions: Sequence[Question]
    ) -> list[Prediction]:
        adapter_terms = self._predict_adapter_terms(masked_panel, respondent_indices, questions)
        predictions = []
        for question in questions:
            arguments = masked_panel, respondent_indices, question
            if len(question.options) < 2:
                parts = [VOTE, READOUT] if self._is_answered(question) else [VOTE]
                logits: Floats = np.zeros((len(respondent_indices), 1))
                ablations = dict.fromkeys(parts, logits)
            elif self._is_answered(question):
                logits, ablations = self._predict_answered(*arguments)
            else:
                logits, ablations = self._predict_unasked(*arguments)
            term, option_mass = adapter_terms.get(question, (0.0, None))
            logits = logits + self._sum_custom_events(*arguments)
            ablations = {part: softmax(values, axis=1) for part, values in ablations.items()}
            predictions.append(Prediction(softmax(logits + term, axis=1), option_mass, ablations))
        return predictions

    def get_reliability(self, question: Question) -> Reliability | None:
        if len(question.options) < 2 or self._is_answered(question):
            return None
        return self._model.calibration.scale_reliability(self._fit_question(question).reliability)

    def get_supporting_events(
        self, masked_panel: MaskedPanel, respondent_index: int, question: Question
    ) -> list[RetrievedEvent]:
        """An event's score is the most that it moved the log-odds between two options."""
        if len(question.options) < 2:
            return []
        if self._is_answered(question):
            names = select_vote_variables(question.name, self._predictors)
            coefficients = self._model.get_measured_vote(question.name).slopes
        else:
            fit = self._fit_question(question)
            names = fit.names
            coefficients = np.tensordot(self._model.calibration.term_weights, fit.coefficients, 1)
        owners, _ = self._predictors.get_columns(names)
        indices, events = np.array([respondent_index]), []
        for owner, name in enumerate(names):
            if name in masked_panel.profiles:
                continue
            variable = self._predictors.get_variable(name)
            by_wave = self._predictors.compute_wave_scores(masked_panel, indices, name)
            for wave, scores in by_wave.items():
                if score := float(np.ptp(scores[0] @ coefficients[owners == owner])):
                    answer = int(variable.get_answers(masked_panel, indices, wave)[0])
                    event = build_event(variable.question, answer, wave)
                    events.append(RetrievedEvent(event, score))
        events = heapq.nlargest(self._runtime.settings.memory.top_k, events, attrgetter("score"))
        custom_events = self._weigh_custom_events(masked_panel, respondent_index, question)
        events += [RetrievedEvent(event, float(np.ptp(shift))) for event, shift in custom_events]
        return sorted(events, key=attrgetter("score"), reverse=True)

    def get_adapter(self, masked_panel: MaskedPanel, respondent_index: int) -> Lora:
        """The first call for a wave trains the basis, which predictions do not need."""
        basis, indices = self._model.export_basis, np.array([respondent_index])
        [factors] = self._model.projection.compute_factors(masked_panel, indices, masked_panel.wave)
        return basis.lora(build_adapter_coefficients(factors, basis.rank))

    def compute_adapter_states(
        self, masked_panel: MaskedPanel, respondent_indices: Ints
    ) -> AdapterStates:
        projection = self._model.projection
        positions, waves = np.nonzero(masked_panel.panel.row_indices[respondent_indices] >= 0)
        indices = respondent_indices[positions]
        vectors = np.zeros((len(indices), projection.matrix.shape[1]), dtype=np.float32)
        for wave in np.unique(waves).tolist():
            rows = waves == wave
            vectors[rows] = projection.compute_factors(masked_panel, indices[rows], wave)
        return AdapterStates(indices, waves, vectors)

    def get_assessment(self) -> tuple[HeldOutScore, ...]:
        return self._model.assessment

    def _is_answered(self, question: Question) -> bool:
        return self._model.readout is not None and self._model.readout.has_model(question)

    def _predict_unasked(
        self, masked_panel: MaskedPanel, respondent_indices: Ints, question: Question
    ) -> tuple[Floats, dict[str, Floats]]:
        fit, calibration = self._fit_question(question), self._model.calibration
        shares = calibration.compute_shares(fit.log_shares)
        sample_scores = self._predictors.get_sample_scores(fit.names)
        scores = self._predictors.compute_scores(
            masked_panel, respondent_indices, fit.names, masked_panel.wave
        )

        def compute_logits(coefficients: Floats) -> Floats:
            return scores @ coefficients + fit_offsets(sample_scores @ coefficients, shares)

        logits = compute_logits(np.tensordot(calibration.term_weights, fit.coefficients, 1))
        return logits, {VOTE: compute_logits(calibration.vote_weight * fit.coefficients[0])}

    def _predict_answered(
        self, masked_panel: MaskedPanel, respondent_indices: Ints, question: Question
    ) -> tuple[Floats, dict[str, Floats]]:
        model, name = self._model, question.name
        assert model.readout
        readout = model.readout.predict_log_probabilities(
            masked_panel, respondent_indices, question
        )
        vote = predict_vote(
            name,
            model.get_measured_vote(name),
            self._predictors,
            masked_panel,
            respondent_indices,
            masked_panel.wave,
        )
        codes = [option.code for option in masked_panel.panel.questions[name].options]
        vote = vote[:, [codes.index(option.code) for option in question.options]]
        logits = np.tensordot(model.stack_weights, np.array([readout, vote]), 1)
        return logits, {VOTE: vote, READOUT: readout}

    def _weigh_custom_events(
        self, masked_panel: MaskedPanel, respondent_index: int, question: Question
    ) -> list[tuple[Event, Floats]]:
        """With an entailment model, the record reader interprets custom events instead."""
        if self._runtime.settings.plus.entailment:
            return []
        events = masked_panel.get_custom_events(respondent_index)
        shifts = estimate_event_shifts(self._model.item_model, events, question, masked_panel.wave)
        return list(zip(events, shifts, strict=True))

    def _sum_custom_events(
        self, masked_panel: MaskedPanel, respondent_indices: Ints, question: Question
    ) -> Floats:
        logits = np.zeros((len(respondent_indices), len(question.options)))
        for row, index in enumerate(respondent_indices.tolist()):
            for _, shift in self._weigh_custom_events(masked_panel, index, question):
                logits[row] += shift
        return logits

    def _predict_adapter_terms(
        self, masked_panel: MaskedPanel, respondent_indices: Ints, questions: Sequence[Question]
    ) -> dict[Question, tuple[Floats, Floats]]:
        """Return the weighted term and the option mass of each question that gets the term."""
        questions = [q for q in questions if is_rating_scale(q) and not self._is_answered(q)]
        if not questions or self._model.adapter_term is None:
            return {}
        (basis, weight), projection = self._model.adapter_term, self._model.projection
        reference = projection.compute_sample_factors(rows=slice(REFERENCE_SAMPLE_SIZE))
        factors = projection.compute_factors(masked_panel, respondent_indices, masked_panel.wave)
        outputs = predict_adapter_log_probabilities(
            self._runtime, basis, np.vstack([reference, factors]), questions
        )
        terms, count = {}, len(reference)
        for question, (logits, option_mass) in zip(questions, outputs, strict=True):
            term = compute_adapter_term(question, logits[count:], logits[:count], reference)
            terms[question] = weight * term, option_mass[count:]
        return terms
