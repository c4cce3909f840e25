"""Builds the training examples for one respondent's adapter at one wave."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from lifemem_local.config.settings import AdapterSettings
from lifemem_local.core.errors import UserError
from lifemem_local.core.hashing import Purpose, compute_cache_key, create_rng
from lifemem_local.core.types import MAX_OPTIONS, Event, Question
from lifemem_local.prompts import (
    ChatTokenizer,
    Tokens,
    format_choice_prompt,
    format_system_prompt,
    format_word_prompt,
)
from lifemem_local.text.statements import format_question, format_recall_cue

MAX_REPLY_TOKENS = 256  # A longer text is split into several examples, which bounds memory.
MAX_PROMPT_TOKENS = 2048

type Turn = tuple[str, Tokens]  # The user's text and the reply's tokens.


@dataclass(frozen=True)
class Example:
    prompt: Tokens
    reply: Tokens
    weight: float = 1.0

    def to_record(self) -> dict[str, Any]:
        return {"prompt": self.prompt, "reply": self.reply, "weight": self.weight}

    @property
    def input_tokens(self) -> Tokens:
        """The input tokens. The reply's last token is only a target."""
        return (self.prompt + self.reply)[:-1]


@dataclass(frozen=True)
class WaveTrainingSet:
    examples: tuple[Example, ...]
    shuffle_seed: str

    def to_record(self) -> dict[str, Any]:
        return {"examples": self.examples, "shuffle": self.shuffle_seed}

    @property
    def token_count(self) -> int:
        return sum(len(example.prompt) + len(example.reply) for example in self.examples)

    def iterate_batches(self, settings: AdapterSettings) -> Iterator[list[Example]]:
        """Yield one batch per optimizer step. An epoch's last batch may be smaller."""
        for epoch in range(settings.epochs):
            order = create_rng(self.shuffle_seed, epoch).permutation(len(self.examples))
            for start in range(0, len(order), settings.batch):
                yield [self.examples[index] for index in order[start : start + settings.batch]]


def build_wave_training_set(
    tokenizer: ChatTokenizer,
    events: Sequence[Event],
    wave: int,
    settings: AdapterSettings,
    seed: int,
    respondent_id: str,
    *,
    scores_words: bool = False,
) -> WaveTrainingSet | None:
    """Use the events of `wave` and a replay sample of earlier ones. None if `wave` has none."""
    ordered = sorted(events, key=attrgetter("wave", "statement"))
    weighted_events = [(event, 1.0) for event in ordered if event.wave == wave]
    if not weighted_events:
        return None
    earlier = [event for event in ordered if event.wave < wave]
    replay_indices = create_rng(Purpose.REPLAY, seed, respondent_id, wave).permutation(
        len(earlier)
    )[: settings.replay]
    weighted_events += [(earlier[index], settings.replay_weight) for index in replay_indices]
    examples = []
    for event, weight in weighted_events:
        for user_turn, reply in _build_turns(tokenizer, event, scores_words):
            prompt = tokenizer.encode_prompt(format_system_prompt(), user_turn)
            if event.question and len(prompt) > MAX_PROMPT_TOKENS:
                raise UserError(
                    f'The event "{event.question.name}" takes {len(prompt):,} tokens to ask, and '
                    f"training allows {MAX_PROMPT_TOKENS:,}. Shorten its wording in the codebook, "
                    "or add it to variables.exclude."
                )
            for start in range(0, len(reply), MAX_REPLY_TOKENS):
                examples.append(Example(prompt, reply[start : start + MAX_REPLY_TOKENS], weight))
    return WaveTrainingSet(
        tuple(examples), compute_cache_key(Purpose.EXAMPLE_SHUFFLE, seed, respondent_id, wave)
    )


def is_lettered(question: Question) -> bool:
    return question.kind != "numeric" and len(question.options) <= MAX_OPTIONS


def _build_turns(tokenizer: ChatTokenizer, event: Event, scores_words: bool) -> Iterator[Turn]:
    """Yield the paper's two turns for an event: the question, then a recall cue."""
    question = event.question
    if question and is_lettered(question):
        yield _build_choice_turn(tokenizer, question, event.answer, scores_words)
    elif question:
        yield (
            format_question(question),
            tokenizer.encode_reply(question.options[event.answer].label),
        )
    yield format_recall_cue(question), tokenizer.encode_reply(event.first_person_text)


def _build_choice_turn(
    tokenizer: ChatTokenizer, question: Question, answer: int, scores_words: bool
) -> Turn:
    """Ask as inference does. The reply has only the tokens that identify the option."""
    if scores_words and (replies := tokenizer.encode_options(question)):
        return format_word_prompt(question), replies[answer]
    return format_choice_prompt(question), (tokenizer.letters[answer],)
