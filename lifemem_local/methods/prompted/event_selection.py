"""Selects the events that go into each respondent's prompt."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import numpy as np

from lifemem_local.core.hashing import Purpose, create_rng
from lifemem_local.core.types import NO_ANSWER, Event, Ints, Question
from lifemem_local.masking import MaskedPanel
from lifemem_local.methods.base import RetrievedEvent
lazy from lifemem_local.memory.embedding import Embeddings
lazy from lifemem_local.memory.retrieval import retrieve_top_events
lazy from lifemem_local.methods.prompted.free_text import select_reply_events
lazy from lifemem_local.prompts import ChatTokenizer
lazy from lifemem_local.runtime import ModelRuntime
lazy from lifemem_local.text.statements import build_event, format_question

type EventSelection = Literal["decayed", "similar", "newest", "random"]
type SelectedEvents = list[list[list[RetrievedEvent]]]  # [respondent][question][rank]
type EventSelector = Callable[[MaskedPanel, Ints, Sequence[Question]], SelectedEvents]
type ReplyEventSelector = Callable[[MaskedPanel, int, Question], list[RetrievedEvent] | None]

RESERVED_TOKENS = 512  # Of model.context, for the chat template and the question.
SEPARATOR_TOKENS = 3


def format_event_line(masked_panel: MaskedPanel, event: Event) -> str:
    return f"({masked_panel.panel.waves[event.wave]}) {event.statement}"


def create_event_selector(selection: EventSelection | None, runtime: ModelRuntime) -> EventSelector:
    settings, memory = runtime.settings, runtime.settings.memory
    match selection:
        case None:
            return lambda _, indices, questions: [[[] for _ in questions] for _ in indices]
        case "random":
            return partial(_select_random, memory.top_k, settings.design.seed)
        case "newest":
            select = partial(_select_newest, runtime.chat, settings.model.context)
        case "similar":
            get_embeddings = partial(runtime.get_embeddings, memory.retriever)
            select = partial(_select_relevant, get_embeddings, memory.top_k, 0.0)
        case "decayed":
            select = partial(_select_relevant, runtime.get_embeddings, memory.top_k, memory.decay)
    return partial(_select_with_hypothetical, select)


def create_reply_event_selector(
    selection: EventSelection | None, runtime: ModelRuntime
) -> ReplyEventSelector:
    """Return the selector for free-text replies, which gives None if the record is silent."""
    if selection not in ("decayed", "similar"):  # With no encoder, relevance is unknown.
        select = create_event_selector(selection, runtime)
        return lambda masked_panel, index, question: select(
            masked_panel, np.array([index]), [question]
        )[0][0]
    memory = runtime.settings.memory
    encoder_name, decay = (
        (memory.retriever, 0.0) if selection == "similar" else (None, memory.decay)
    )
    return lambda masked_panel, index, question: select_reply_events(
        masked_panel,
        index,
        question.text,
        runtime.get_embeddings(encoder_name),
        memory.top_k,
        decay,
    )


def _select_with_hypothetical(
    select: EventSelector,
    masked_panel: MaskedPanel,
    respondent_indices: Ints,
    questions: Sequence[Question],
) -> SelectedEvents:
    """Apply `select` to the real events, and put every hypothetical event first."""
    custom_events = masked_panel.panel.custom_events
    real = masked_panel.with_custom_events(e for e in custom_events if not e.is_hypothetical)
    hypothetical = masked_panel.with_custom_events(e for e in custom_events if e.is_hypothetical)
    selected = select(real, respondent_indices, questions)
    for row, index in enumerate(respondent_indices):
        first = [RetrievedEvent(event, 1.0) for event in hypothetical.get_custom_events(index)]
        selected[row] = [first + events for events in selected[row]]
    return selected


def _select_relevant(
    get_embeddings: Callable[[], Embeddings],  # Deferred: exporting an adapter needs no encoder.
    top_k: int,
    decay: float,
    masked_panel: MaskedPanel,
    respondent_indices: Ints,
    questions: Sequence[Question],
) -> SelectedEvents:
    queries = [format_question(question) for question in questions]
    top = retrieve_top_events(
        masked_panel, respondent_indices, queries, get_embeddings(), top_k, decay
    )
    return [
        [
            [RetrievedEvent(*pair) for pair in top.get_events(query, row)]
            for query in range(len(queries))
        ]
        for row in range(len(respondent_indices))
    ]


def _select_newest(
    tokenizer: ChatTokenizer,
    context_tokens: int,
    masked_panel: MaskedPanel,
    respondent_indices: Ints,
    questions: Sequence[Question],
) -> SelectedEvents:
    """Fill the context with the same events for every question, so that prompts share a prefix."""
    selected = []
    for index in respondent_indices:
        token_budget = context_tokens - min(RESERVED_TOKENS, context_tokens // 2)
        token_budget -= tokenizer.count_tokens(masked_panel.get_profile_text(index))
        events = []
        for event in reversed(masked_panel.get_events(index)):
            token_budget -= tokenizer.count_tokens(format_event_line(masked_panel, event))
            token_budget -= SEPARATOR_TOKENS
            if token_budget < 0:
                break
            events.append(RetrievedEvent(event, 1.0))
        selected.append([events] * len(questions))
    return selected


def _select_random(
    top_k: int,
    seed: int,
    masked_panel: MaskedPanel,
    respondent_indices: Ints,
    questions: Sequence[Question],
) -> SelectedEvents:
    """Draw `top_k` events of other respondents, as a control."""
    panel, variables = masked_panel.panel, masked_panel.visible_variables
    row_event_counts = np.zeros(len(panel.row_respondent), dtype=np.int64)
    for name in variables:
        row_event_counts += panel.answers[name] != NO_ANSWER
    # Events are numbered row by row, so each respondent's own events are one contiguous range.
    row_offsets = np.concatenate([[0], row_event_counts.cumsum()])

    def get_event(event_index: int) -> Event:
        row = int(np.searchsorted(row_offsets, event_index, side="right")) - 1
        answered = [name for name in variables if panel.answers[name][row] != NO_ANSWER]
        name = answered[event_index - row_offsets[row]]
        answer, wave = int(panel.answers[name][row]), int(panel.row_wave[row])
        return build_event(panel.questions[name], answer, wave)

    def draw_events(index: int, question: Question) -> list[RetrievedEvent]:
        start, end = row_offsets[np.searchsorted(panel.row_respondent, [index, index + 1])]
        pool_size = row_offsets[-1] - (end - start)
        rng = create_rng(
            Purpose.RANDOM_EVENTS, seed, panel.respondent_ids[index], panel.waves[-1], question.name
        )
        event_indices = rng.choice(pool_size, min(pool_size, top_k), replace=False)
        event_indices[event_indices >= start] += end - start
        return [RetrievedEvent(get_event(event_index), 0.0) for event_index in event_indices]

    return [
        [draw_events(index, question) for question in questions] for index in respondent_indices
    ]
