"""Predicts from a prompt: the base model, with the respondent's adapter if the method has one,
reads the profile, the selected events and the question, and scores each option."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched
from pathlib import Path

import numpy as np

from lifemem_local.core.hashing import compute_cache_key
from lifemem_local.core.progress import Progress
from lifemem_local.core.types import Ints, Lora, Question
from lifemem_local.inference.server import Prompt, Request, Server
from lifemem_local.masking import MaskedPanel
from lifemem_local.methods.base import Prediction, Predictor, RetrievedEvent, TextRequest
from lifemem_local.methods.prompted import free_text
from lifemem_local.methods.prompted import prompt_variants as variants
from lifemem_local.methods.prompted.adapters import PersonalAdapters
from lifemem_local.methods.prompted.conversation import (
    TextStream,
    encode_conversation,
    select_turn_events,
)
from lifemem_local.methods.prompted.event_selection import (
    EventSelector,
    ReplyEventSelector,
    format_event_line,
)
from lifemem_local.methods.prompted.method import PromptedMethod
from lifemem_local.prompts import (
    ChatTokenizer,
    Tokens,
    format_choice_prompt,
    format_system_prompt,
    format_word_prompt,
)
from lifemem_local.results import AdapterStates
from lifemem_local.storage.codec import Arrays
from lifemem_local.storage.database import Sources, Store

RESPONDENT_BATCH_SIZE = 1024


@dataclass(frozen=True, eq=False)
class PromptedPredictor(Predictor):
    method: PromptedMethod
    select_events: EventSelector
    select_reply_events: ReplyEventSelector
    adapters: PersonalAdapters | None
    tokenizer: ChatTokenizer
    server: Server
    store: Store
    progress: Progress
    seed: int
    scores_words: bool

    def predict_probabilities(
        self, masked_panel: MaskedPanel, respondent_indices: Ints, questions: Sequence[Question]
    ) -> list[Prediction]:
        if not questions:
            return []
        rows = []
        with self.progress.stage("Answering", len(respondent_indices)) as advance:
            for batch in batched(respondent_indices, RESPONDENT_BATCH_SIZE, strict=False):
                selected = self.select_events(masked_panel, np.array(batch), questions)
                for index, events in zip(batch, selected, strict=True):
                    rows.append(self._predict_respondent(masked_panel, index, questions, events))
                    advance(1)
        return [
            Prediction(
                np.array([row[f"probabilities {question_index}"] for row in rows]),
                np.array([row["in_options"][question_index] for row in rows]),
            )
            for question_index in range(len(questions))
        ]

    def get_supporting_events(
        self, masked_panel: MaskedPanel, respondent_index: int, question: Question
    ) -> list[RetrievedEvent]:
        return self.select_events(masked_panel, np.array([respondent_index]), [question])[0][0]

    def generate_text(
        self,
        masked_panel: MaskedPanel,
        respondent_index: int,
        question: Question,
        request: TextRequest,
    ) -> tuple[str, list[RetrievedEvent]]:
        stream = TextStream(
            lambda tokens: free_text.trim_partial_reply(self.tokenizer.decode(tokens)),
            request.on_text,
        )
        select_events = partial(self.select_reply_events, masked_panel, respondent_index)
        events = select_turn_events(select_events, question, request.history)
        if events is None:
            return stream.finish(free_text.NO_RECORD_REPLY), []
        profile = (
            masked_panel.get_profile_text(respondent_index) if self.method.uses_profile else ""
        )
        system_prompt, user_prompt = free_text.format_reply_prompt(
            profile,
            [retrieved.event for retrieved in events],
            free_text.get_hypothetical_events(masked_panel, respondent_index),
            question.text,
            bool(request.history),
        )
        system_prompt = self._apply_variant(masked_panel, respondent_index, system_prompt)
        if self.method.variant == "multilingual":
            respondent_id = masked_panel.panel.respondent_ids[respondent_index]
            language = variants.draw_language(respondent_id, self.seed)
            system_prompt += f"\n{language.persona_instruction}"
        max_tokens = min(
            request.max_tokens or free_text.MAX_REPLY_TOKENS, free_text.MAX_REPLY_TOKENS
        )
        token_budget = self.server.context_tokens - max_tokens
        tokens = encode_conversation(
            self.tokenizer, system_prompt, user_prompt, request.history, token_budget
        )
        reply = self.server.generate(
            tokens,
            self._get_adapter_path(respondent_index),
            max_tokens,
            request.temperature,
            request.seed,
            stream.update if request.on_text else None,
        )
        return stream.finish(free_text.trim_reply(self.tokenizer.decode(reply))), events

    def get_adapter(self, masked_panel: MaskedPanel, respondent_index: int) -> Lora | None:
        return self.adapters.load_latest(respondent_index) if self.adapters else None

    def compute_adapter_states(
        self, masked_panel: MaskedPanel, respondent_indices: Ints
    ) -> AdapterStates | None:
        return self.adapters.compute_states(respondent_indices) if self.adapters else None

    def _get_adapter_path(self, respondent_index: int) -> Path | None:
        return self.adapters.get_latest_path(respondent_index) if self.adapters else None

    def _predict_respondent(
        self,
        masked_panel: MaskedPanel,
        respondent_index: int,
        questions: Sequence[Question],
        events_by_question: list[list[RetrievedEvent]],
    ) -> Arrays:
        """Predict all `questions`. Identical prompts and adapters share one cache entry."""
        respondent_id = masked_panel.panel.respondent_ids[respondent_index]
        prompts = []
        for question, events in zip(questions, events_by_question, strict=True):
            system_prompt = self._build_system_prompt(masked_panel, respondent_index, events)
            replies = self._encode_options(question)
            prompts += [
                Prompt(
                    self.tokenizer.encode_prompt(system_prompt, user_prompt),
                    len(question.options),
                    replies,
                )
                for user_prompt in self._build_user_prompts(respondent_id, question, bool(replies))
            ]
        adapter_path = self._get_adapter_path(respondent_index)

        def compute_arrays() -> Arrays:
            [results] = self.server.predict_option_probabilities([Request(prompts, adapter_path)])
            groups = np.arange(len(prompts)).reshape(len(questions), -1)
            option_mass = np.array([result.option_mass for result in results])
            return {
                f"probabilities {index}": np.mean([results[i].probabilities for i in group], axis=0)
                for index, group in enumerate(groups)
            } | {"in_options": option_mass[groups].mean(axis=1)}

        adapter_key = adapter_path.stem if adapter_path else None
        key = compute_cache_key("readings", self.server.content_hash, adapter_key, prompts)
        sources: Sources = (
            "everyone" if self.method.event_selection == "random" else [respondent_id]
        )
        return self.store.get_or_compute(key, "readings", compute_arrays, sources)

    def _encode_options(self, question: Question) -> tuple[Tokens, ...]:
        """Return the options' words, or nothing if `question` is scored by letters."""
        return self.tokenizer.encode_options(question) if self.scores_words else ()

    def _build_system_prompt(
        self, masked_panel: MaskedPanel, respondent_index: int, events: list[RetrievedEvent]
    ) -> str:
        # Oldest wave first. Within a wave the highest score comes last, nearest to the question.
        events = sorted(events, key=lambda retrieved: -retrieved.event.wave)[::-1]
        text = format_system_prompt(
            masked_panel.get_profile_text(respondent_index) if self.method.uses_profile else "",
            [format_event_line(masked_panel, retrieved.event) for retrieved in events],
        )
        return self._apply_variant(masked_panel, respondent_index, text)

    def _apply_variant(self, masked_panel: MaskedPanel, respondent_index: int, text: str) -> str:
        if self.method.variant == "anti-stereotype":
            return f"{text}\n{variants.ANTI_STEREOTYPE_INSTRUCTION}"
        if self.method.variant == "story":
            return f"{text}\nYour story: {self._generate_story(masked_panel, respondent_index)}"
        return text

    def _build_user_prompts(
        self, respondent_id: str, question: Question, uses_words: bool
    ) -> list[str]:
        """Return the wordings of `question`, whose probabilities are averaged."""
        if self.method.variant == "multilingual":
            language = variants.draw_language(respondent_id, self.seed)
            if uses_words:
                return [format_word_prompt(question, language.persona_instruction)]
            return [format_choice_prompt(question, " ".join(language))]
        text = format_word_prompt(question) if uses_words else format_choice_prompt(question)
        if self.method.variant == "story":
            return [f"{framing}\n{text}" for framing in variants.STORY_FRAMINGS]
        return [text]

    def _generate_story(self, masked_panel: MaskedPanel, respondent_index: int) -> str:
        """Sample a life story from the base model and the profile, once for all waves."""
        respondent_id = masked_panel.panel.respondent_ids[respondent_index]
        system_prompt = format_system_prompt(masked_panel.get_profile_text(respondent_index))
        tokens = self.tokenizer.encode_prompt(system_prompt, variants.STORY_REQUEST)
        key = compute_cache_key("story", self.server.content_hash, tokens, self.seed, respondent_id)

        def generate_tokens() -> Arrays:
            story = self.server.generate(
                tokens, None, variants.STORY_TOKENS, temperature=0.7, seed=int(key[:7], 16)
            )
            return {"tokens": np.array(story, dtype=np.int32)}

        arrays = self.store.get_or_compute(key, "story", generate_tokens, [respondent_id])
        return self.tokenizer.decode(arrays["tokens"].tolist()).strip()
