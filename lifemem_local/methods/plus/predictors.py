"""Visible variables as predictors: each respondent's answers, pooled over waves into scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from lifemem_local.core.types import NO_ANSWER, Floats, Ints, Question
from lifemem_local.masking import MaskedPanel
from lifemem_local.memory.embedding import Embeddings
from lifemem_local.methods.statistical.features import (
    compute_normal_scores,
    estimate_proportions,
    is_ordered,
)
from lifemem_local.text.statements import format_question

ANSWER_DECAY = 0.6  # The weight that an answer keeps each time the respondent gives a newer one.
PRIOR_PSEUDO_COUNT = 0.5  # Of average answers, which shrink a score that rests on few waves.
MAX_SAMPLE_SIZE = 4_000
MIN_WAVE_COVERAGE = 0.3  # Of a variable's best-answered wave. Below it, only a subgroup was asked.
MAX_NOMINAL_AXES = 8
MIN_NOMINAL_PROPORTION = 0.03  # A rarer option gets no axis.


def is_rating_scale(question: Question) -> bool:
    return question.kind == "ordinal" and 3 <= len(question.options) <= 11


def compute_extremity(question: Question, proportions: Floats) -> Floats:
    """Return each option's centered distance from the middle of a rating scale, else zeros."""
    if not is_rating_scale(question):
        return np.zeros(len(proportions))
    distances = np.abs(np.linspace(-1, 1, len(proportions)))
    return distances - proportions @ distances


@dataclass(frozen=True, eq=False)
class PredictorVariable:
    """A profile variable or a question with visible answers.

    An ordered variable has one axis. A nominal one has an axis for each common option.
    """

    question: Question
    proportions: Floats  # Over all waves.
    waves: Ints  # Those that asked it. Empty for a profile variable, which does not age.
    newest_wave: int  # The last that asked it widely.

    @cached_property
    def axis_options(self) -> Ints:
        """The options of a nominal variable that have an axis."""
        common = np.argsort(-self.proportions, kind="stable")[:MAX_NOMINAL_AXES]
        return np.sort(common[: max(2, (self.proportions[common] > MIN_NOMINAL_PROPORTION).sum())])

    @cached_property
    def values(self) -> Floats:
        """[options, columns]: a standardized column for each axis, then one for extremity."""
        if is_ordered(self.question):
            axes = compute_normal_scores(self.proportions)[:, None]
        else:
            proportions = self.proportions[self.axis_options]
            indicators = np.arange(len(self.proportions))[:, None] == self.axis_options
            axes = (indicators - proportions) / np.sqrt(proportions * (1 - proportions)).clip(0.15)
        return np.column_stack([axes, compute_extremity(self.question, self.proportions)])

    def get_answers(self, masked_panel: MaskedPanel, respondent_indices: Ints, wave: int) -> Ints:
        name = self.question.name
        if name in masked_panel.profiles:
            return masked_panel.profiles[name][respondent_indices]
        rows = masked_panel.panel.row_indices[respondent_indices, wave]
        return np.where(rows >= 0, masked_panel.panel.answers[name][rows], NO_ANSWER)


class PredictorSet:
    """Scores are computed on first use, since a survey may have thousands of variables."""

    def __init__(self, masked_panel: MaskedPanel, embeddings: Embeddings) -> None:
        panel = masked_panel.panel
        self.masked_panel, self._embeddings = masked_panel, embeddings
        # An imputed respondent has no answers to targets, so targets cannot predict.
        excluded = panel.targets if masked_panel.task == "impute" else ()
        self.names = [
            name
            for name in (*masked_panel.profiles, *masked_panel.visible_variables)
            if name not in excluded and len(panel.questions[name].options) > 1
        ]
        has_rows = len(panel.row_respondent) > 0
        present = np.unique(panel.row_respondent if has_rows else masked_panel.evaluated_indices)
        self.sample = present[np.argsort(panel.respondent_hashes[present])[:MAX_SAMPLE_SIZE]]
        self.get_variable = cache(self._build_variable)
        self._get_wave_mean = cache(self._compute_wave_mean)
        self._get_std = cache(self._compute_std)
        self._get_pooled_sample = cache(self._pool_sample)

    def compute_similarities(self, question: Question) -> Floats:
        """Return the cosine similarity of `question` to each of `names`."""
        if not self.names:
            return np.zeros(0)
        return self._topic_vectors @ self._embed_topics([question])[0]

    def compute_scores(
        self, masked_panel: MaskedPanel, respondent_indices: Ints, names: Sequence[str], wave: int
    ) -> Floats:
        """Return [respondents, columns of `names`], from the answers up to `wave`."""
        columns = [
            self._pool_answers(masked_panel, respondent_indices, name, wave) / self._get_std(name)
            for name in names
        ]
        return np.hstack([np.zeros((len(respondent_indices), 0)), *columns])

    def get_sample_scores(
        self, names: Sequence[str], wave: int | None = None, rows: Ints | slice = slice(None)
    ) -> Floats:
        """Return the cached `compute_scores` of `sample[rows]`, by default at the last wave."""
        wave = self.masked_panel.wave if wave is None else wave
        columns = [self._get_pooled_sample(n, wave)[rows] / self._get_std(n) for n in names]
        return np.hstack([np.zeros((len(self.sample[rows]), 0), np.float32), *columns])

    def compute_wave_scores(
        self, masked_panel: MaskedPanel, respondent_indices: Ints, name: str
    ) -> dict[int, Floats]:
        """Return what each wave's answer contributes to the present scores."""
        by_wave = self._weigh_answers(masked_panel, respondent_indices, name, masked_panel.wave)
        return {wave: scores / self._get_std(name) for wave, scores in by_wave.items()}

    def get_columns(self, names: Sequence[str]) -> tuple[Ints, np.ndarray]:
        """Return each column's index in `names`, and whether it is an axis or the extremity."""
        widths = np.array([self.get_variable(name).values.shape[1] for name in names], dtype=int)
        is_axis = np.ones(widths.sum(), dtype=bool)
        is_axis[widths.cumsum() - 1] = False
        return np.repeat(np.arange(len(names)), widths), is_axis

    @cached_property
    def _topic_vectors(self) -> Floats:
        return self._embed_topics([self.masked_panel.panel.questions[name] for name in self.names])

    def _embed_topics(self, questions: Sequence[Question]) -> Floats:
        """The label counts separately, since the full wording is often mostly a battery's stem."""
        labels, texts = [question.label for question in questions], map(format_question, questions)
        wordings = [
            text if label == text else f"{label}. {text}"
            for label, text in zip(labels, texts, strict=True)
        ]
        return np.hstack(np.split(self._embeddings.embed(labels + wordings), 2)) / np.sqrt(2)

    def _build_variable(self, name: str) -> PredictorVariable:
        masked_panel, panel = self.masked_panel, self.masked_panel.panel
        question = panel.questions[name]
        if name in masked_panel.profiles:
            proportions = estimate_proportions(masked_panel.profiles[name], len(question.options))
            return PredictorVariable(question, proportions, np.arange(0), masked_panel.wave)
        answers = panel.answers[name]
        counts = np.bincount(panel.row_wave[answers != NO_ANSWER])
        newest_wave = int(np.flatnonzero(counts >= MIN_WAVE_COVERAGE * counts.max())[-1])
        proportions = estimate_proportions(answers, len(question.options))
        return PredictorVariable(question, proportions, np.flatnonzero(counts), newest_wave)

    def _compute_wave_mean(self, name: str, wave: int) -> Floats:
        """Respondents are compared within a wave, so that ageing is not mistaken for a trait."""
        variable = self.get_variable(name)
        answers = variable.get_answers(self.masked_panel, self.sample, wave)
        answers = answers[answers != NO_ANSWER]
        return variable.values[answers].sum(axis=0) / (len(answers) + 1)

    def _weigh_answers(
        self, masked_panel: MaskedPanel, respondent_indices: Ints, name: str, last_wave: int
    ) -> dict[int, Floats]:
        variable = self.get_variable(name)
        waves = variable.waves[variable.waves <= last_wave] if len(variable.waves) else [last_wave]
        weights = np.ones(len(respondent_indices))
        total_weights, by_wave = np.full_like(weights, PRIOR_PSEUDO_COUNT), {}
        for wave in map(int, waves[::-1]):
            answers = variable.get_answers(masked_panel, respondent_indices, wave)
            wave_weights = np.where(answers == NO_ANSWER, 0, weights)
            centered = variable.values[answers] - self._get_wave_mean(name, wave)
            by_wave[wave] = wave_weights[:, None] * centered
            total_weights += wave_weights
            weights = np.where(answers == NO_ANSWER, weights, ANSWER_DECAY * weights)
        return {wave: scores / total_weights[:, None] for wave, scores in by_wave.items()}

    def _pool_answers(
        self, masked_panel: MaskedPanel, respondent_indices: Ints, name: str, wave: int
    ) -> Floats:
        zeros = np.zeros((len(respondent_indices), self.get_variable(name).values.shape[1]))
        by_wave = self._weigh_answers(masked_panel, respondent_indices, name, wave)
        return sum(by_wave.values(), zeros).astype(np.float32)

    def _pool_sample(self, name: str, wave: int) -> Floats:
        waves = self.get_variable(name).waves
        if len(waves) and wave > waves[0] and wave not in waves:  # Shares the earlier wave's array.
            return self._get_pooled_sample(name, int(waves[waves < wave][-1]))
        return self._pool_answers(self.masked_panel, self.sample, name, wave)

    def _compute_std(self, name: str) -> Floats:
        scores = self._get_pooled_sample(name, self.masked_panel.wave)
        return np.sqrt(np.square(scores).sum(axis=0) / max(len(scores), 1) + 0.01)
