"""All that `lifemem-plus` learns from one masked panel. Each part is fitted on first use."""

from collections.abc import Callable, Iterator
from dataclasses import astuple
from functools import cached_property
from itertools import chain

import numpy as np

from lifemem_local.core.hashing import compute_cache_key
from lifemem_local.core.types import Floats, Question
from lifemem_local.masking import MaskedPanel
from lifemem_local.methods.base import Reliability
from lifemem_local.methods.plus import stacking
from lifemem_local.methods.plus.adapter import fit_adapter_term
from lifemem_local.methods.plus.assessment import Calibration, fit_calibration, score_examples
from lifemem_local.methods.plus.axes import ItemModelRuntime
from lifemem_local.methods.plus.basis_data import build_target_question, build_training_questions
from lifemem_local.methods.plus.basis_training import SharedBasisTrainer
from lifemem_local.methods.plus.discriminant import SoftmaxModel
from lifemem_local.methods.plus.factors import FactorProjection, fit_factor_projection
from lifemem_local.methods.plus.held_out import (
    HeldOutQuestion,
    ValidationExample,
    list_held_out_questions,
    predict_held_out_questions,
)
from lifemem_local.methods.plus.method import PLUS_METHOD
from lifemem_local.methods.plus.predictors import PredictorSet
from lifemem_local.methods.plus.zero_shot import ZeroShotEstimator, ZeroShotFit, ZeroShotRequest
from lifemem_local.methods.statistical.datasets import get_visible_targets
from lifemem_local.methods.statistical.readout import Readout
from lifemem_local.results import HeldOutScore
from lifemem_local.runtime import ModelRuntime
from lifemem_local.storage.codec import Arrays, decode_json, encode_json
from lifemem_local.training.shared_basis import Basis

MAX_CALIBRATION_EXAMPLES = 120
TARGET_REPEAT_COUNT = 6  # In basis training, a target with answers counts as this many questions.


class PlusModel:
    """Each part is saved in the store as soon as it is fitted."""

    def __init__(self, masked_panel: MaskedPanel, runtime: ModelRuntime) -> None:
        self.masked_panel, self._runtime = masked_panel, runtime
        self._settings = runtime.settings.plus
        self.predictors = PredictorSet(masked_panel, runtime.get_embeddings())
        self.item_model = ItemModelRuntime(runtime)
        self._estimator = ZeroShotEstimator(self.predictors, self.item_model)
        self.readout = None
        if get_visible_targets(masked_panel):
            self.readout = Readout.fit(masked_panel, runtime.store, runtime.progress)
        targets = [masked_panel.panel.questions[name] for name in masked_panel.panel.targets]
        self._key = compute_cache_key(
            PLUS_METHOD.version,
            masked_panel.digest,
            masked_panel.task,
            targets,
            self.item_model.content_hash,
        )

    def fit_question(self, question: Question) -> ZeroShotFit:
        def compute() -> Arrays:
            [fit] = self._estimator.fit_questions(
                [ZeroShotRequest(question)], self.masked_panel.wave
            )
            return {
                "names": encode_json(fit.names),
                "coefficients": fit.coefficients,
                "log_shares": fit.log_shares,
                "reliability": np.array(astuple(fit.reliability)),
            }

        arrays = self._get_or_compute("question", compute, question)
        return ZeroShotFit(
            decode_json(arrays["names"]),
            arrays["coefficients"],
            arrays["log_shares"],
            Reliability(*arrays["reliability"].tolist()),
        )

    @cached_property
    def calibration(self) -> Calibration:
        def compute() -> Arrays:
            return {"weights": np.array(astuple(fit_calibration(self._calibration_examples)))}

        if not self._settings.held_out:
            return Calibration()
        return Calibration(*self._get_or_compute("calibration", compute)["weights"].tolist())

    @cached_property
    def assessment(self) -> tuple[HeldOutScore, ...]:
        def compute() -> Arrays:
            remaining = self._held_out[MAX_CALIBRATION_EXAMPLES:]
            examples = chain(self._calibration_examples, self._predict_held_out(remaining))
            scores = score_examples(examples, self._calibration_examples)
            return {"scores": encode_json([astuple(score) for score in scores])}

        if not self._settings.held_out:
            return ()
        rows = decode_json(self._get_or_compute("assessment", compute)["scores"])
        return tuple(HeldOutScore(*row) for row in rows)

    @cached_property
    def projection(self) -> FactorProjection:
        return fit_factor_projection(self.predictors, self._settings.rank // 2)

    @cached_property
    def adapter_term(self) -> tuple[Basis, float] | None:
        """A basis and the weight of its term, if that helps on held-out questions."""

        def compute() -> Arrays:
            examples = self._calibration_examples
            fitted = fit_adapter_term(self._runtime, self.projection, self.calibration, examples)
            return fitted[0].arrays() | {"weight": np.array(fitted[1])} if fitted else {}

        if not self._settings.held_out or not self._settings.steps:
            return None
        key_parts = self._settings.held_out, self._get_basis_key()
        arrays = dict(self._get_or_compute("adapter term", compute, *key_parts))
        if not arrays:
            return None
        weight = float(arrays.pop("weight"))
        return Basis.from_arrays(arrays), weight

    @cached_property
    def export_basis(self) -> Basis:
        """A basis trained on every visible question and answered target."""

        def compute() -> Arrays:
            questions = list(build_training_questions(self.projection))
            for target in self._answered_targets:
                questions += [build_target_question(target, self.projection)] * TARGET_REPEAT_COUNT
            trainer = SharedBasisTrainer(self._runtime, questions)
            return trainer.fit_basis(self.projection.compute_sample_factors()).arrays()

        return Basis.from_arrays(self._get_or_compute("basis", compute, self._get_basis_key()))

    @property
    def stack_weights(self) -> Floats:
        """The weights of the read-out and the measured vote, for targets with visible answers."""
        return self._stack["weights"]

    def get_measured_vote(self, name: str) -> SoftmaxModel:
        return SoftmaxModel(self._stack[f"slopes/{name}"], self._stack[f"bias/{name}"])

    @cached_property
    def _stack(self) -> Arrays:
        def compute() -> Arrays:
            targets = self._answered_targets
            votes = [stacking.fit_vote(target, self.predictors) for target in targets]
            arrays = {"weights": stacking.fit_stack(targets, votes, self.predictors)}
            for target, vote in zip(targets, votes, strict=True):
                arrays |= {f"slopes/{target.name}": vote.slopes, f"bias/{target.name}": vote.bias}
            return arrays

        return self._get_or_compute("stack", compute)

    @cached_property
    def _answered_targets(self) -> list[stacking.AnsweredTarget]:
        if self.readout is None:
            return []
        return [
            stacking.split_target(name, self.predictors, self.readout)
            for name in self.masked_panel.panel.targets
            if self.readout.has_model(question := self.masked_panel.panel.questions[name])
            and len(question.options) > 1
        ]

    @cached_property
    def _held_out(self) -> list[HeldOutQuestion]:
        return list_held_out_questions(self.predictors)

    @cached_property
    def _calibration_examples(self) -> list[ValidationExample]:
        return list(self._predict_held_out(self._held_out[:MAX_CALIBRATION_EXAMPLES]))

    def _predict_held_out(self, cases: list[HeldOutQuestion]) -> Iterator[ValidationExample]:
        if not cases:
            return
        with self._runtime.progress.stage("Predicting held-out questions", len(cases)) as advance:
            for example in predict_held_out_questions(cases, self.predictors, self._estimator):
                yield example
                advance(1)

    def _get_basis_key(self) -> list[object]:
        settings, runtime = self._settings, self._runtime
        shape = settings.steps, settings.rank, settings.layers
        return [*shape, runtime.model.content_hash, *runtime.trainer_tag]

    def _get_or_compute(self, kind: str, compute: Callable[[], Arrays], *parts: object) -> Arrays:
        key = compute_cache_key(self._key, kind, parts)
        return self._runtime.store.get_or_compute(key, f"plus {kind}", compute, "everyone")
