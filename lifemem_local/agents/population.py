"""Describes a poll's respondents by their recorded answers: filters, groups and covariates."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from lifemem_local.core.codes import get_comparison_key, normalize_cell
from lifemem_local.core.errors import UserError, format_suggestion
from lifemem_local.core.types import NO_ANSWER, Floats, Ints, Panel
from lifemem_local.evaluation.cohort import MIN_CELL_SIZE
from lifemem_local.methods.statistical.features import ANSWER_DECAY, build_coding_table, is_ordered

POOLED_GROUP = "Small groups, pooled"
BAND_COUNT = 5
MAX_INDICATOR_COUNT = 4  # Of a nominal variable: its most frequent options.

type Labels = list[str | None]


@dataclass(frozen=True, eq=False)
class Population:
    """The answers in `panel` up to the wave index `wave`."""

    panel: Panel
    wave: int
    _blocks: dict[str, Floats] = field(default_factory=dict, init=False, repr=False)

    def list_present(self) -> list[str]:
        rows = self.panel.row_wave == self.wave
        return [self.panel.respondent_ids[index] for index in self.panel.row_respondent[rows]]

    def get_weights(self, ids: Sequence[str]) -> Floats:
        panel = self.panel
        if panel.row_weight is None:
            return np.ones(len(ids))
        weights = panel.row_weight[panel.row_indices[panel.get_indices(ids), self.wave]]
        if not weights.sum() > 0:
            raise UserError(
                f"No agent has a weight in wave {panel.waves[self.wave]}. Choose another --wave."
            )
        return weights.astype(np.float64)

    def get_labels(self, variable: str, ids: Sequence[str]) -> Labels:
        """Return the label of each respondent's newest answer, or None if there is none."""
        labels = [*self.list_option_labels(variable), None]  # NO_ANSWER indexes the last.
        answers = np.append(self._get_newest_answers(variable), [NO_ANSWER])
        return [labels[answer] for answer in answers[self._find_indices(ids)]]

    def list_option_labels(self, variable: str) -> list[str]:
        """Return a group label for each option. Numbers are merged into quantile bands."""
        question, answers = self.panel.questions[variable], self._get_newest_answers(variable)
        numbers = np.array([option.number for option in question.options], dtype=float)
        values = numbers[answers[answers != NO_ANSWER]]
        if question.kind != "numeric" or len(np.unique(values)) <= BAND_COUNT:
            return [option.label for option in question.options]
        quantiles = np.arange(1, BAND_COUNT) / BAND_COUNT
        cuts = np.unique(np.quantile(values, quantiles, method="inverted_cdf"))
        value_bands, labels = np.searchsorted(cuts, values), {}
        for band in np.unique(value_bands):
            low, high = (normalize_cell(bound(values[value_bands == band])) for bound in (min, max))
            labels[band] = low if low == high else f"{low} to {high}"
        return [labels.get(band, "") for band in np.searchsorted(cuts, numbers)]

    def filter_respondents(self, ids: Sequence[str], conditions: Iterable[str]) -> list[str]:
        """Keep those who meet every condition, each written VARIABLE=VALUE,VALUE."""
        for condition in conditions:
            name, _, values = condition.partition("=")
            if not values.strip():
                raise UserError(f'--where "{condition}" must have the form VARIABLE=CODE,CODE.')
            variable = match_variable(name, self.panel.questions)
            options = self._match_options(variable, values)
            is_selected = np.isin(self._get_newest_answers(variable), options)
            ids = [id_ for id_ in ids if is_selected[self.panel.index_by_id[id_]]]
            if not ids:
                raise UserError(f'No agent is left after --where "{condition}".')
        return list(ids)

    def encode_covariates(self, relevance: Mapping[str, float], ids: Sequence[str]) -> Floats:
        """Return [ids, columns], centred on the whole panel. `relevance` sets their variance."""
        names, indices = (
            filter(self.panel.questions.__contains__, relevance),
            self._find_indices(ids),
        )
        blocks = [relevance[name] ** 0.5 * self._encode_variable(name)[indices] for name in names]
        return np.hstack([np.zeros((len(ids), 0)), *blocks])

    def _encode_variable(self, name: str) -> Floats:
        """Return standardised codes, averaged with decay over waves, and a last row of zeros."""
        if name not in self._blocks:
            question = self.panel.questions[name]
            answers = self.panel.get_answers_by_wave(name)[:, : self.wave + 1]
            table = build_coding_table(question, answers.ravel())
            table = table[:, : 1 if is_ordered(question) else MAX_INDICATOR_COUNT]
            is_answered = answers != NO_ANSWER
            weights = is_answered * ANSWER_DECAY ** is_answered[:, ::-1].cumsum(axis=1)[:, ::-1]
            weights /= np.maximum(weights.sum(axis=1, keepdims=True), 1e-9)
            block = np.einsum("iw,iwc->ic", weights, table[answers])
            block -= block.mean(axis=0)
            block /= max(np.sqrt(block.var(axis=0).sum()), 0.5)  # Rare answers keep a low variance.
            has_answer = is_answered.any(axis=1)
            if 0.05 < has_answer.mean() < 0.95:  # A skipped question is informative.
                block = np.column_stack([block, has_answer - has_answer.mean()])
            self._blocks[name] = np.pad(block, ((0, 1), (0, 0))).astype(np.float32)
        return self._blocks[name]

    def _find_indices(self, ids: Sequence[str]) -> Ints:
        """An id that left the data after a poll was stored gets -1."""
        return np.array([self.panel.index_by_id.get(id_, -1) for id_ in ids], dtype=np.int64)

    def _get_newest_answers(self, variable: str) -> Ints:
        answers = self.panel.get_answers_by_wave(variable)[:, self.wave :: -1]
        return answers[np.arange(len(answers)), (answers != NO_ANSWER).argmax(axis=1)]

    def _match_options(self, variable: str, values: str) -> list[int]:
        """Match each comma-separated value to a code, or else to an option's or a band's label."""
        options, labels = self.panel.questions[variable].options, self.list_option_labels(variable)

        def find_options(value: str) -> list[int]:
            key = get_comparison_key(normalize_cell(value))
            for texts in ([option.code for option in options], labels):
                if matches := [i for i, t in enumerate(texts) if get_comparison_key(t) == key]:
                    return matches
            return []

        if matches := find_options(values):  # A label may contain a comma.
            return matches
        for value in values.split(","):
            if not (value_matches := find_options(value)):
                examples = ", ".join(list(dict.fromkeys(filter(None, labels)))[:12])
                raise UserError(
                    f'{variable} has no code or label "{value.strip()}". It has {examples}.'
                )
            matches += value_matches
        return matches


def get_population(panel: Panel, wave: str) -> Population:
    """A `wave` that the panel lacks, such as a forecast's next one, means its last wave."""
    return Population(
        panel, panel.waves.index(wave) if wave in panel.waves else len(panel.waves) - 1
    )


def match_variable(user_input: str, variables: Iterable[str]) -> str:
    names, text = list(variables), user_input.strip()
    if matches := [name for name in names if name.casefold() == text.casefold()]:
        return text if text in matches else matches[0]
    raise UserError(
        f'This study has no variable "{user_input}".{format_suggestion(text, names)}'
        + (f" Its variables include {', '.join(names[:12])}." if names else "")
    )


def split_groups(labels: Labels, order: Sequence[str] = ()) -> dict[str, np.ndarray]:
    """Return a mask for each label, in `order`. Groups under `MIN_CELL_SIZE` are pooled."""
    counts = Counter(label for label in labels if label is not None)
    pooled = [label for label, count in counts.items() if count < MIN_CELL_SIZE]
    if 0 < sum(counts[label] for label in pooled) < MIN_CELL_SIZE and len(pooled) < len(counts):
        pooled.append(min(counts.keys() - pooled, key=lambda label: (counts[label], label)))
    array = np.array(labels, dtype=object)
    names = dict.fromkeys([*filter(counts.__contains__, order), *sorted(counts)])
    masks = {name: array == name for name in names if name not in pooled}
    if pooled:
        masks[POOLED_GROUP] = np.array([label in pooled for label in labels])
    return masks
