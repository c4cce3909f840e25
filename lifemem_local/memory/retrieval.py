"""Time-decayed retrieval of each respondent's top K events (the paper's equation 6).

For a question at wave t and an event from wave τ:

    score = cosine(question, event statement) × exp(-decay × (t - τ))
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lifemem_local.core.types import NO_ANSWER, Event, Floats, Ints
from lifemem_local.masking import MaskedPanel
from lifemem_local.memory.embedding import Embeddings
from lifemem_local.text.statements import build_event

RESPONDENT_BATCH_SIZE = 256  # Keeps one batch of scores in the CPU cache.


@dataclass(frozen=True, eq=False)
class EventMatrix:
    """Events as [respondent, slot] indices into `distinct_events`, or NO_ANSWER for none."""

    distinct_events: list[Event]  # Their `wave` is a placeholder for the entry in `waves`.
    event_indices: Ints
    waves: Ints


@dataclass(frozen=True, eq=False)
class TopEvents(EventMatrix):
    """Retrieved events as [query, respondent, rank], padded with NO_ANSWER."""

    scores: Floats

    def get_events(self, query_index: int, row: int) -> list[tuple[Event, float]]:
        """Return one respondent's (event, score) pairs, highest score first."""
        columns = (
            array[query_index, row] for array in (self.event_indices, self.waves, self.scores)
        )
        return [
            (replace(self.distinct_events[event_index], wave=int(wave)), float(score))
            for event_index, wave, score in zip(*columns, strict=True)
            if event_index != NO_ANSWER
        ]


def retrieve_top_events(
    masked_panel: MaskedPanel,
    respondent_indices: Ints,
    queries: Sequence[str],
    embeddings: Embeddings,
    top_k: int,
    decay: float,
) -> TopEvents:
    """Return the exact `top_k` events of each respondent for each query."""
    matrix = build_event_matrix(masked_panel, respondent_indices)
    shape = len(queries), len(respondent_indices), min(top_k, matrix.event_indices.shape[1])
    top_slots, top_scores = np.zeros(shape, dtype=np.int64), np.zeros(shape, dtype=np.float32)
    if top_slots.size:
        statements = [event.statement for event in matrix.distinct_events]
        cosines = embeddings.compute_similarities(queries, statements)
        # NO_ANSWER (-1) indexes the appended column, so that an empty slot scores -inf.
        cosines = np.hstack([cosines, np.full((len(queries), 1), -np.inf)]).astype(np.float32)
        wave_ages = masked_panel.wave - np.arange(masked_panel.wave + 1)
        # The floor avoids 0 * -inf, which is NaN.
        wave_factors = np.maximum(np.exp(-decay * wave_ages), 1e-30).astype(np.float32)
        for start in range(0, len(respondent_indices), RESPONDENT_BATCH_SIZE):
            batch = slice(start, start + RESPONDENT_BATCH_SIZE)
            event_indices = matrix.event_indices[batch].astype(np.intp)
            decay_factors = wave_factors[matrix.waves[batch]]
            for query, query_cosines in enumerate(cosines):
                scores = query_cosines[event_indices]
                scores *= decay_factors
                _select_top_k(scores, top_slots[query, batch], top_scores[query, batch])
    top_cells = np.arange(len(respondent_indices))[:, None], top_slots
    top_indices = np.where(np.isfinite(top_scores), matrix.event_indices[top_cells], NO_ANSWER)
    return TopEvents(matrix.distinct_events, top_indices, matrix.waves[top_cells], top_scores)


def build_event_matrix(masked_panel: MaskedPanel, respondent_indices: Ints) -> EventMatrix:
    panel, variables = masked_panel.panel, masked_panel.visible_variables
    rows = panel.row_indices[respondent_indices]
    is_present = rows >= 0
    distinct_events: list[Event] = []
    table = np.full((len(variables), *rows.shape), NO_ANSWER, dtype=np.int32)
    for variable_table, name in zip(table, variables, strict=True):
        question, answers = panel.questions[name], panel.answers[name][rows[is_present]]
        observed = np.flatnonzero(np.bincount(answers[answers != NO_ANSWER], minlength=1))
        index_by_answer = np.full(len(question.options) + 1, NO_ANSWER, dtype=np.int32)
        index_by_answer[observed] = len(distinct_events) + np.arange(len(observed))
        variable_table[is_present] = index_by_answer[answers]
        distinct_events += [build_event(question, answer, 0) for answer in observed.tolist()]
    # One slot for each answered (wave, variable). Newer waves come first, and so win ties.
    slot_ages, slot_variables = np.nonzero((table != NO_ANSWER).any(axis=1).T[::-1])
    slot_waves = (masked_panel.wave - slot_ages).astype(np.int32)
    event_indices = table[slot_variables, :, slot_waves].T

    custom_events = []
    if panel.custom_events:
        custom_events = [masked_panel.get_custom_events(index) for index in respondent_indices]
    custom_shape = 2, len(respondent_indices), max(map(len, custom_events), default=0)
    custom_indices, custom_waves = np.full(custom_shape, NO_ANSWER, dtype=np.int32)
    for row, events in enumerate(custom_events):
        for slot, event in enumerate(events):
            custom_indices[row, slot], custom_waves[row, slot] = len(distinct_events), event.wave
            distinct_events.append(event)
    return EventMatrix(
        distinct_events,
        np.hstack([event_indices, custom_indices]),
        np.hstack([np.broadcast_to(slot_waves, event_indices.shape), custom_waves]),
    )


def _select_top_k(scores: Floats, top_slots: Ints, top_scores: Floats) -> None:
    """Fill `top_slots` and `top_scores` in place, overwriting `scores`.

    For small K, repeated argmax is faster than a partition and breaks ties deterministically.
    """
    rows = np.arange(len(scores))
    for rank in range(top_slots.shape[1]):
        top_slots[:, rank] = slots = scores.argmax(axis=1)
        top_scores[:, rank] = scores[rows, slots]
        scores[rows, slots] = -np.inf
