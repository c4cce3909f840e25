"""Answers a question from a respondent's own events and profile, where they settle it.

Model time depends on the question only: each statement is judged once, for all respondents.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial

import numpy as np

from lifemem_local.core.types import NO_ANSWER, CustomEvent, Event, Floats, Ints, Question
from lifemem_local.masking import MaskedPanel
from lifemem_local.memory.embedding import Embeddings
from lifemem_local.memory.entailment import Entailment
from lifemem_local.memory.record_judge import Judge, match_identical, select_anchors
from lifemem_local.text.claims import build_claims, format_claim, format_text_claim
from lifemem_local.text.statements import build_custom_event, build_event, format_question

READER_VERSION = 3  # Part of the cache key of predictions. Increment it when readings change.
VARIABLE_COUNT = 3  # Variables judged for one question.
TEXT_COUNT = 4  # Custom events and profile sentences judged for one question and respondent.
MAX_INDEXED_OPTIONS = 100
MIN_COSINE = 0.15
MAX_COSINE_GAP = 0.2  # A variable this much less similar than the best one is not judged.
# The judge's probability maps linearly to a weight: 0 at the lower bound, the maximum at the upper.
SETTLED_RANGE = 0.3, 0.8
MAX_WEIGHT = 0.99
CONTROL_COUNT = 3  # Variables on which a reading is tested against real answers.
MIN_CONTROL_ROWS = 30
PARALLEL_SCALE_WEIGHT = 0.4  # By judgment: similar rating scales often get different answers.
DECISIVE_WEIGHT = 0.5  # From this weight, newer evidence precedes stronger evidence.


@dataclass(frozen=True, eq=False)
class Evidence:
    """What one variable, or one sentence of one respondent, implies for a question."""

    rows: Ints  # Indices into the respondents that were asked.
    mass: Floats  # [rows, options]. A row sums to the weight of the evidence, at most MAX_WEIGHT.
    recency: Floats  # [rows]. The wave index, plus a fraction for custom events; -1 for a profile.
    events: Sequence[Event]  # Only if one respondent was asked.


class RecordReader:
    """Bound to the survey data of `masked_panel`. Profiles and custom events may vary by call."""

    def __init__(
        self,
        masked_panel: MaskedPanel,
        embeddings: Embeddings,
        entailment: Entailment,
        decay: float,
    ) -> None:
        self.masked_panel, self._decay = masked_panel, decay
        self._embeddings, self._entailment = embeddings, entailment
        self._read_variables = lru_cache(maxsize=256)(self._judge_variables)
        self._read_text = lru_cache(maxsize=1024)(self._judge_text)

    def predict(
        self, masked_panel: MaskedPanel, respondent_indices: Ints, question: Question
    ) -> Floats:
        """[respondents, options]. A row sums to how far the record settles `question`."""
        mass = np.zeros((len(respondent_indices), len(question.options)))
        for evidence in self._combine_evidence(masked_panel, respondent_indices, question):
            mass[evidence.rows] += evidence.mass
        return mass

    def find_events(
        self, masked_panel: MaskedPanel, respondent_index: int, question: Question
    ) -> list[tuple[Event, float]]:
        """The events that settle `question` for one respondent, with their weights."""
        combined = self._combine_evidence(masked_panel, np.array([respondent_index]), question)
        weighted = [(item.events[0], float(item.mass.sum())) for item in combined]
        return sorted(weighted, key=lambda pair: -pair[1])

    def _combine_evidence(
        self, masked_panel: MaskedPanel, respondent_indices: Ints, question: Question
    ) -> list[Evidence]:
        """Average evidence of equal priority, within the weight that higher priorities leave."""
        if len(question.options) < 2:
            return []
        evidence = [
            item
            for collect in (self._collect_answers, self._collect_texts)
            for item in collect(masked_panel, respondent_indices, question)
            if item.mass.any()
        ]
        if not evidence:
            return []
        rows = np.concatenate([item.rows for item in evidence])
        mass = np.concatenate([item.mass for item in evidence])
        recency = np.concatenate([item.recency for item in evidence])
        weights = mass.sum(axis=1)
        is_decisive = weights >= DECISIVE_WEIGHT
        # A group is one respondent's decisive evidence of one recency, or all their weak evidence.
        keys = np.column_stack([rows, ~is_decisive, -recency * is_decisive])
        groups, group_indices = np.unique(keys, axis=0, return_inverse=True)
        log_remainders = np.bincount(group_indices, np.log1p(-weights))
        # Undecayed weights, so that an overridden answer does not return as the newer one ages.
        cumulative = np.cumsum(log_remainders) - log_remainders
        available = np.exp(cumulative - cumulative[np.searchsorted(groups[:, 0], groups[:, 0])])
        group_weights = available * np.minimum(-np.expm1(log_remainders), MAX_WEIGHT)
        totals = np.bincount(group_indices, weights).clip(min=np.finfo(float).tiny)
        ages = np.where(recency < 0, 0, masked_panel.wave - np.floor(recency))
        scales = (group_weights / totals)[group_indices] * np.exp(-self._decay * ages)
        parts = np.split(mass * scales[:, None], np.cumsum([len(item.rows) for item in evidence]))
        return [
            Evidence(item.rows, part, item.recency, item.events)
            for item, part in zip(evidence, parts, strict=False)
        ]

    def _collect_answers(
        self, masked_panel: MaskedPanel, respondent_indices: Ints, question: Question
    ) -> Iterator[Evidence]:
        panel = masked_panel.panel
        if question.name in panel.targets and question.name in masked_panel.visible_variables:
            return  # A model fitted to the target's own answers already weighs every variable.
        for name, by_answer in self._read_variables(question).items():
            if name in masked_panel.profiles:
                answers = masked_panel.profiles[name][respondent_indices]
                waves = np.full(len(answers), -1)
            else:
                table = panel.get_answers_by_wave(name)[respondent_indices]
                waves = masked_panel.wave - (table != NO_ANSWER)[:, ::-1].argmax(axis=1)
                answers = table[np.arange(len(table)), waves]
            rows = np.flatnonzero(answers != NO_ANSWER)
            events = [
                build_event(
                    panel.questions[name], int(answers[row]), int(waves[row]) % len(panel.waves)
                )
                for row in rows[:1]
            ]
            yield Evidence(rows, by_answer[answers[rows]], waves[rows].astype(float), events)

    def _collect_texts(
        self, masked_panel: MaskedPanel, respondent_indices: Ints, question: Question
    ) -> Iterator[Evidence]:
        panel = masked_panel.panel
        if not panel.custom_events and not panel.custom_profiles:
            return
        custom_events: defaultdict[str, list[CustomEvent]] = defaultdict(list)
        for custom_event in panel.custom_events:
            custom_events[custom_event.respondent_id].append(custom_event)
        for row, index in enumerate(respondent_indices.tolist()):
            person = panel.respondent_ids[index]
            # (recency, wave index, sentence, whose data it is or None if it must not be stored)
            candidates: list[tuple[float, int, str, str | None]] = [
                (-1, masked_panel.wave, sentence, person)
                for sentence in _split_sentences(panel.custom_profiles.get(person, ""))
            ]
            for position, item in enumerate(custom_events[person], start=1):
                wave, owner = panel.waves.index(item.wave), None if item.is_hypothetical else person
                recency = wave + position / (position + 1)
                candidates += [(recency, wave, text, owner) for text in _split_sentences(item.text)]
            stored = [candidate for candidate in candidates if candidate[3]]
            hypothetical = [candidate for candidate in candidates if not candidate[3]]
            if len(stored) > TEXT_COUNT:
                cosines = self._compute_relevance(question, [text for _, _, text, _ in stored])
                ages = masked_panel.wave - np.array([wave for _, wave, _, _ in stored])
                order = np.argsort(-cosines * np.exp(-self._decay * ages), kind="stable")
                stored = [stored[position] for position in order[:TEXT_COUNT]]
            for recency, wave, text, owner in stored + hypothetical:
                mass = self._read_text(text, question, owner)
                event = build_custom_event(text, wave)
                yield Evidence(np.array([row]), mass, np.array([recency]), [event])

    def _judge_variables(self, question: Question) -> dict[str, Floats]:
        """For the variables most similar to `question`, the mass of each answer."""
        names, ages, texts, offsets = self._index
        if not names:
            return {}
        cosines = np.maximum.reduceat(self._compute_relevance(question, texts), offsets)
        scores = cosines * np.exp(-self._decay * ages)
        # The best match is judged however old it is: it may be the only answer to the question.
        scores[cosines.argmax()] = np.inf
        threshold = max(MIN_COSINE, float(cosines.max()) - MAX_COSINE_GAP)
        order = np.argsort(-scores, kind="stable")
        judge = Judge(
            partial(self._entailment.classify, sources="everyone"),
            self._embeddings.compute_similarities,
        )
        variables = self.masked_panel.panel.questions
        masses = {
            names[index]: convert_to_mass(judge.read_variable(variables[names[index]], question))
            for index in order[cosines[order] >= threshold][:VARIABLE_COUNT]
        }
        doubtful_names = [
            name
            for name, mass in masses.items()
            if mass.any() and _may_be_parallel_item(variables[name], question)
        ]
        precisions = [
            self._measure_precision(judge, variables[n], question) for n in doubtful_names
        ]
        if precisions and (precision := min(precisions)) < 1:
            # Their errors are correlated, so together they get no more than the weight of one.
            for name in doubtful_names:
                masses[name] *= precision / len(doubtful_names)
        return masses

    def _measure_precision(self, judge: Judge, source: Question, question: Question) -> float:
        """Return the weight, from 0 to 1, that real answers support for a reading of `source`.

        The judge cannot tell a rewording from another item of the same battery. So it also reads
        `source` against visible variables on the same scale that resemble it about as much as
        `question` does. If it settles one of them, that variable's answers show how right it is.
        A rating scale costs many more model calls, so there such a variable's presence suffices.
        """
        panel = self.masked_panel.panel
        labels = [option.label for option in source.options]
        controls = [
            control
            for control in map(panel.questions.__getitem__, self.masked_panel.visible_variables)
            if control.name != source.name
            and [option.label for option in control.options] == labels
        ]
        if not controls or source.name not in self.masked_panel.visible_variables:
            return 1.0
        texts = [format_question(item) for item in (question, *controls)]
        cosines = self._embeddings.compute_similarities(texts, [format_question(source)])[:, 0]
        for index in np.argsort(-cosines[1:], kind="stable")[:CONTROL_COUNT].tolist():
            if cosines[1 + index] < cosines[0] - MAX_COSINE_GAP:
                break
            if len(question.options) > 2:
                return PARALLEL_SCALE_WEIGHT
            pairs = np.array([panel.answers[source.name], panel.answers[controls[index].name]])
            pairs = pairs[:, (pairs != NO_ANSWER).all(axis=0)]
            if pairs.shape[1] < MIN_CONTROL_ROWS:
                continue
            mass = convert_to_mass(judge.read_variable(source, controls[index]))[pairs[0]]
            if mass.sum(axis=1).mean() >= DECISIVE_WEIGHT:
                return fit_mixture_weight(mass, pairs[1])
        return 1.0

    def _judge_text(self, text: str, question: Question, owner: str | None) -> Floats:
        embeddings = self._embeddings
        judge = Judge(
            partial(self._entailment.classify, sources=[owner] if owner else None),
            embeddings.compute_similarities if owner else embeddings.compute_unstored_similarities,
        )
        queries = [format_question(question), *build_claims(question).texts]
        if judge.compute_cosines(queries, [format_text_claim(text), text]).max() < MIN_COSINE:
            return np.zeros((1, len(question.options)))
        return convert_to_mass(judge.read_text(text, question))

    def _compute_relevance(self, question: Question, texts: Sequence[str]) -> Floats:
        queries = [format_question(question), *build_claims(question).texts]
        return self._embeddings.compute_similarities(queries, texts).max(axis=0)

    @cached_property
    def _index(self) -> tuple[list[str], Ints, list[str], Ints]:
        """Variable names, the age in waves of each, all their claims, and offsets into these."""
        masked_panel, panel = self.masked_panel, self.masked_panel.panel
        ages = dict.fromkeys(masked_panel.profiles, 0) | {
            name: masked_panel.wave - panel.row_wave[panel.answers[name] != NO_ANSWER].max()
            for name in masked_panel.visible_variables
        }
        claims = [_list_claims(panel.questions[name]) for name in ages]
        texts = [text for variable_claims in claims for text in variable_claims]
        offsets = np.cumsum([0, *map(len, claims)])[:-1]
        return list(ages), np.array(list(ages.values())), texts, offsets


def convert_to_mass(reading: Floats) -> Floats:
    """Rescales each row of the judge's output, so that weak evidence has no effect at all."""
    totals = reading.sum(axis=1, keepdims=True)
    weights = np.interp(totals, SETTLED_RANGE, (0, MAX_WEIGHT))
    return reading / np.maximum(totals, SETTLED_RANGE[0]) * weights


def fit_mixture_weight(mass: Floats, answers: Ints) -> float:
    """Return the multiple of `mass` that best predicts `answers` when mixed with their shares."""
    weights = np.linspace(0, 1, 21)[:, None]
    shares = (np.bincount(answers) / len(answers))[answers]
    on_answer = mass[np.arange(len(answers)), answers]
    likelihoods = weights * on_answer + (1 - weights * mass.sum(axis=1)) * shares
    return float(weights[np.log(likelihoods).sum(axis=1).argmax(), 0])


def _may_be_parallel_item(source: Question, question: Question) -> bool:
    """Whether both are binary or both are rating scales, and their wording differs."""
    are_binary = len(source.options) == len(question.options) == 2
    are_scales = source.kind == question.kind == "ordinal" and len(question.options) > 2
    return (are_binary or are_scales) and match_identical(source, question) is None


def _list_claims(variable: Question) -> Sequence[str]:
    if variable.kind == "numeric":
        return [format_claim(variable, variable.options[i]) for i in select_anchors(variable)]
    return build_claims(variable).texts[:MAX_INDEXED_OPTIONS]


def _split_sentences(text: str) -> list[str]:
    return list(filter(None, re.split(r"(?<=\w{3}[.!?;]) +(?=[A-Z])", text)))
