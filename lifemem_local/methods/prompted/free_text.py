"""Free-text replies: selects the relevant facts, builds the prompt and trims the generated text."""

import re
from collections.abc import Sequence

import numpy as np

from lifemem_local.core.types import Event, Floats
from lifemem_local.masking import MaskedPanel
from lifemem_local.memory.embedding import Embeddings
from lifemem_local.methods.base import RetrievedEvent
from lifemem_local.text.grammar import convert_to_first_person
from lifemem_local.text.statements import format_question

MAX_REPLY_TOKENS = 48
MAX_REPLY_SENTENCES = 2
REPEAT_LENGTH = 3  # In an unfinished sentence, a repeated run of this many words starts a loop.
# The thresholds suit all-MiniLM-L6-v2. The best cosine of an unrelated event grows with the
# number of events, so a relevant one needs MIN_COSINE + MIN_COSINE_SLOPE * log(event count + 1).
MIN_COSINE, MIN_COSINE_SLOPE = 0.15, 0.055
MAX_SCORE_GAP = 0.15  # Below the best event's score. A small model mixes in loosely related facts.
MIN_GENERAL_COSINE = 0.55
# Any fact about the respondent answers a question that resembles one of these.
GENERAL_QUESTIONS = (
    "Tell me about yourself.",
    "Who are you?",
    "How is your life going?",
    "How are you?",
    "Hello!",
)
NO_RECORD_REPLY = "I can't say: nothing in my record covers that."
ROLE = "You are a person in an interview. You know only these facts about yourself:"
INSTRUCTION = (
    "Reply in the first person, in one short sentence, using only your facts. "
    "If they do not cover the question, say so."
)
# Under INSTRUCTION, a small model answers "Why do you say that?" by repeating its last reply.
REASON_INSTRUCTION = (
    'Give the reason for your last answer in one short sentence that starts with "Because". '
    "Use only your facts."
)

_REASON_REQUEST = re.compile(
    r"(?:(?:and|but|so),? )?(?:why|how (?:so|come))(?: not| .*\b(?:that|this|so))?\W*", re.I
)
_SENTENCE_END = re.compile(
    r'(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b[DM]r\.)\s+|(?<=[.!?]["”])\s+|\n+|(?<=[。！？])'
)


def select_reply_events(
    masked_panel: MaskedPanel,
    respondent_index: int,
    query: str,
    embeddings: Embeddings,
    top_k: int,
    decay: float,
) -> list[RetrievedEvent] | None:
    """Return the events that bear on `query`, or None if neither they nor the profile do."""
    panel = masked_panel.panel
    real = masked_panel.with_custom_events(e for e in panel.custom_events if not e.is_hypothetical)
    selected = [
        RetrievedEvent(e, 1.0) for e in get_hypothetical_events(masked_panel, respondent_index)
    ]
    # Only the newest answer to each variable is a candidate, so that the facts do not conflict.
    newest_events = {
        event.question.name if event.question else event: event
        for event in real.get_events(respondent_index)
    }
    events = list(newest_events.values())

    def compute_cosines(texts: Sequence[str]) -> Floats:
        return embeddings.compute_similarities([query], texts)[0] if texts else np.zeros(0)

    cosines = np.maximum(
        compute_cosines([event.statement for event in events]),
        compute_cosines(
            [format_question(e.question) if e.question else e.statement for e in events]
        ),
    )
    scores = cosines * np.exp([-decay * (masked_panel.wave - event.wave) for event in events])
    min_cosine = MIN_COSINE + MIN_COSINE_SLOPE * np.log(len(events) + 1)
    is_selected = cosines >= min_cosine
    is_selected &= scores >= scores[is_selected].max(initial=0) - MAX_SCORE_GAP
    if not is_selected.any():
        profile_texts = split_sentences(masked_panel.get_profile_text(respondent_index))
        profile_texts += [format_question(panel.questions[name]) for name in masked_panel.profiles]
        if compute_cosines(GENERAL_QUESTIONS).max() >= MIN_GENERAL_COSINE:
            is_selected[:] = True
        elif not selected and compute_cosines(profile_texts).max(initial=0) < min_cosine:
            return None
    if len(events) <= top_k:  # A short record cannot crowd the prompt, so it is given whole.
        is_selected[:] = True
    ranking = [index for index in np.argsort(-scores, kind="stable") if is_selected[index]]
    return selected + [RetrievedEvent(events[i], float(scores[i])) for i in ranking[:top_k]]


def format_reply_prompt(
    profile: str,
    events: Sequence[Event],
    hypothetical_events: Sequence[Event],
    question: str,
    has_history: bool = False,
) -> tuple[str, str]:
    """Return the system and user turns. `events` come most relevant first."""
    facts = [convert_to_first_person(profile)] if profile else []
    # Oldest wave first. Within a wave the most relevant comes last, nearest to the question.
    for event in sorted(events, key=lambda event: -event.wave)[::-1]:
        if event not in hypothetical_events:
            facts.append(event.first_person_text)
    # Stated in both turns, or an adapter that was trained on the real events overrides it.
    suppositions = [event for event in hypothetical_events if event in events]
    facts += [f"Today: {event.first_person_text}" for event in suppositions]
    asks_for_reason = has_history and _REASON_REQUEST.fullmatch(question)
    instruction = REASON_INSTRUCTION if asks_for_reason else INSTRUCTION
    question = " ".join([*(event.statement for event in suppositions), question])
    return "\n".join([ROLE, *facts]), f"{question}\n{instruction}"


def get_hypothetical_events(masked_panel: MaskedPanel, respondent_index: int) -> list[Event]:
    events = (event for event in masked_panel.panel.custom_events if event.is_hypothetical)
    return masked_panel.with_custom_events(events).get_custom_events(respondent_index)


def trim_reply(text: str) -> str:
    """Keep the first sentences, up to a repeat. An unfinished sentence is kept only if alone."""
    sentences: list[str] = []
    for sentence in split_sentences(text)[:MAX_REPLY_SENTENCES]:
        is_finished = _is_finished(sentence)
        if sentences and (sentence in sentences or not is_finished):
            break
        sentences.append(sentence if is_finished else f"{_cut_at_repeat(sentence)}.")
    return " ".join(sentences)


def trim_partial_reply(text: str) -> str:
    """Return the start of a reply in progress that `trim_reply` is certain to keep."""
    *finished, current = split_sentences(text) or [""]
    if finished:
        return trim_reply("\n".join(finished))
    return _cut_at_repeat(current, held_back_count=REPEAT_LENGTH)


def split_sentences(text: str) -> list[str]:
    return [
        " ".join(sentence.split()) for sentence in _SENTENCE_END.split(text) if sentence.strip()
    ]


def _is_finished(sentence: str) -> bool:
    return sentence.rstrip('"”)').endswith(tuple(".!?。！？"))


def _cut_at_repeat(sentence: str, held_back_count: int = 0) -> str:
    """Return the words before the first repeated run, and before the last `held_back_count`."""
    words = sentence.split()
    runs = [words[start : start + REPEAT_LENGTH] for start in range(len(words) - REPEAT_LENGTH + 1)]
    loop_start = next((start for start, run in enumerate(runs) if run in runs[:start]), len(words))
    return " ".join(words[: max(0, min(loop_start, len(words) - held_back_count))]).rstrip(" ,;:")
