"""What a free-text reply needs in a conversation: earlier turns, their events, and streaming."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from lifemem_local.core.types import Question
from lifemem_local.methods.base import RetrievedEvent
from lifemem_local.prompts import MAX_HISTORY_LENGTH, ChatTokenizer, Tokens

type History = Sequence[tuple[str, str]]

_FOLLOW_UP = re.compile(
    r"\b(?:why|how (?:so|come)|really|more|else|that|this|it|them|then)\b", re.I
)


def select_turn_events(
    select_events: Callable[[Question], list[RetrievedEvent] | None],
    question: Question,
    history: History,
) -> list[RetrievedEvent] | None:
    """Select events for `question` and for the previous turn, highest score first.

    A follow-up such as "Why?" has no topic of its own. Separate queries keep the previous topic
    from displacing the events of a new one. None means that the record is silent.
    """
    selections = [select_events(question)]
    if history and (selections[0] is not None or _FOLLOW_UP.search(question.text)):
        previous_turn = " ".join(history[-1])
        selections.append(select_events(replace(question, label=previous_turn, text=previous_turn)))
    if all(selection is None for selection in selections):
        return None
    candidates = [retrieved for selection in selections for retrieved in selection or ()]
    distinct: dict[object, RetrievedEvent] = {}
    for retrieved in sorted(candidates, key=lambda retrieved: -retrieved.score):
        distinct.setdefault(retrieved.event, retrieved)
    return list(distinct.values())


def encode_conversation(
    tokenizer: ChatTokenizer, system: str, user: str, history: History, token_budget: int
) -> Tokens:
    """Encode a prompt with as many of the newest turns of `history` as fit in `token_budget`."""
    tokens = tokenizer.encode_prompt(system, user)
    for length in range(1, min(len(history), MAX_HISTORY_LENGTH) + 1):
        longer = tokenizer.encode_prompt(system, user, history[-length:])
        if len(longer) > token_budget:
            break
        tokens = longer
    return tokens


class TextStream:
    """Converts a growing list of tokens to pieces of text that add up to the final reply."""

    def __init__(
        self, decode: Callable[[Sequence[int]], str], on_text: Callable[[str], None] | None
    ) -> None:
        self._decode, self._on_text = decode, on_text
        self._sent_text = ""

    def update(self, tokens: Sequence[int]) -> None:
        # A trailing U+FFFD may be a character whose remaining bytes are in the next token.
        self._send(self._decode(tokens).rstrip("\ufffd").rstrip())

    def finish(self, text: str) -> str:
        """Send the rest of the final `text`, and return it."""
        self._send(text)
        return text

    def _send(self, text: str) -> None:
        if self._on_text and text.startswith(self._sent_text) and text != self._sent_text:
            self._on_text(text.removeprefix(self._sent_text))
            self._sent_text = text
