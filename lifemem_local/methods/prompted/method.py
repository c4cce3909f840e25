"""The paper's method, its ablations and its comparison methods, as registry entries."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from lifemem_local.config.settings import Settings
from lifemem_local.core.types import Ints
from lifemem_local.masking import MaskedPanel
from lifemem_local.methods.base import ENCODER, RETRIEVER, Cost, Method, Predictor, Workload
from lifemem_local.methods.prompted.event_selection import (
    EventSelection,
    create_event_selector,
    create_reply_event_selector,
)
from lifemem_local.methods.prompted.prompt_variants import (
    LANGUAGES,
    STORY_FRAMINGS,
    STORY_TOKENS,
    PromptVariant,
)
lazy from lifemem_local.methods.prompted.adapters import PersonalAdapters
lazy from lifemem_local.methods.prompted.predictor import PromptedPredictor
lazy from lifemem_local.models.costs import estimate_inference_seconds, estimate_training_seconds
lazy from lifemem_local.prompts import format_choice_prompt
lazy from lifemem_local.runtime import ModelRuntime

MIN_PROBE_COUNT = 20
# Token counts, measured on survey text with SmolLM2's tokenizer.
CHARACTERS_PER_TOKEN, TURN_TOKENS, STATEMENT_TOKENS, TRAINING_TOKENS_PER_EVENT = 3.6, 20, 24, 120
GENERATION_COST = 12  # The time to generate one token, in prompt tokens.
ADAPTER_BYTES_PER_RANK = 27  # Times the square root of the model's parameter count.


@dataclass(frozen=True, kw_only=True)
class PromptedMethod(Method):
    """Puts a profile and selected events in the prompt, and reads the option probabilities."""

    uses_language_model: bool = True
    supports_custom_agents: bool = True
    uses_profile: bool = True
    event_selection: EventSelection | None = None
    variant: PromptVariant | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "uses_events", self.event_selection not in (None, "random"))

    def fit(
        self, masked_panel: MaskedPanel, respondent_indices: Ints, runtime: ModelRuntime
    ) -> Predictor:
        adapters = None
        if self.uses_personal_adapters:
            adapters = PersonalAdapters(masked_panel, respondent_indices, runtime)
            adapters.train()
        return PromptedPredictor(
            self,
            create_event_selector(self.event_selection, runtime),
            create_reply_event_selector(self.event_selection, runtime),
            adapters,
            runtime.chat,
            runtime.server,
            runtime.store,
            runtime.progress,
            runtime.settings.design.seed,
            runtime.settings.model.scores_words,
        )

    def get_model_names(self, settings: Settings) -> dict[str, str]:
        names = super().get_model_names(settings)
        if self.event_selection == "decayed":
            names[ENCODER] = settings.memory.encoder
        elif self.event_selection == "similar":
            names[RETRIEVER] = settings.memory.retriever or settings.memory.encoder
        return names

    def get_key_parts(self, settings: Settings, model_hashes: Mapping[str, str]) -> list[object]:
        parts: list[object] = []
        if self.event_selection == "decayed":
            parts = [settings.memory.top_k, settings.memory.decay, model_hashes[ENCODER]]
        elif self.event_selection == "similar":
            parts = [settings.memory.top_k, model_hashes[RETRIEVER]]
        elif self.event_selection == "random":
            parts = [settings.memory.top_k]
        if settings.model.scores_words:
            parts.append("words")
        return [*parts, settings.adapter if self.uses_personal_adapters else None]

    def get_probe_count(self, respondent_count: int) -> int:
        """Probe at most a quarter of a large sample, as each probe costs two whole prompts."""
        return min(
            super().get_probe_count(respondent_count), max(MIN_PROBE_COUNT, respondent_count // 4)
        )

    def estimate_cost(self, workload: Workload) -> Cost:
        settings, parameter_count = workload.settings, workload.parameter_count
        seconds = estimate_inference_seconds(
            parameter_count, self._estimate_prompt_tokens(workload), settings.model.quantization
        )
        if not self.uses_personal_adapters or workload.has_personal_adapters:
            return Cost(seconds)
        counts, adapter = workload.event_counts, settings.adapter
        replay_counts = np.minimum(counts.cumsum(axis=1) - counts, adapter.replay) * (counts > 0)
        event_count = workload.respondent_count * (counts + replay_counts).sum(axis=1).mean()
        token_count = event_count * TRAINING_TOKENS_PER_EVENT * adapter.epochs
        file_count = workload.respondent_count * (counts > 0).sum(axis=1).mean()
        disk_bytes = file_count * ADAPTER_BYTES_PER_RANK * adapter.rank * parameter_count**0.5
        seconds += estimate_training_seconds(token_count, parameter_count)
        return Cost(seconds, disk_bytes=disk_bytes, adapter_bytes=disk_bytes)

    def _estimate_prompt_tokens(self, workload: Workload) -> float:
        settings, agent_count = workload.settings, workload.respondent_count
        waves = list(workload.questions_by_wave.items())
        varies_by_wave = self.event_selection is not None or self.uses_personal_adapters
        prefix_tokens: float = TURN_TOKENS
        if self.uses_profile:
            prefix_tokens += len(workload.panel.profile) * STATEMENT_TOKENS / 2
        total_tokens, framing_count = 0.0, 1
        if self.variant == "story":
            prefix_tokens += STORY_TOKENS
            total_tokens = agent_count * STORY_TOKENS * GENERATION_COST
            framing_count = len(STORY_FRAMINGS)
        elif self.variant == "multilingual":  # Identical prompts are evaluated once.
            agent_count = min(agent_count, len(LANGUAGES))
        elif not varies_by_wave:
            agent_count = min(
                agent_count, workload.distinct_profile_count if self.uses_profile else 1
            )
        for wave, questions in waves if varies_by_wave else waves[-1:]:
            if not questions:
                continue
            event_count = workload.event_counts[:, : wave + 1].sum(axis=1).mean()
            tokens = prefix_tokens + framing_count * sum(
                len(format_choice_prompt(question)) / CHARACTERS_PER_TOKEN + TURN_TOKENS
                for question in questions
            )
            if self.event_selection == "newest":
                tokens += min(event_count * STATEMENT_TOKENS, settings.model.context * 0.75)
            elif self.event_selection:
                retrieved_count = min(event_count, settings.memory.top_k) * len(questions)
                tokens += retrieved_count * STATEMENT_TOKENS
            total_tokens += agent_count * tokens
            if wave == waves[-1][0]:
                probe_count = self.get_probe_count(agent_count) * (2 if varies_by_wave else 1)
                total_tokens += probe_count * tokens
        return total_tokens


LIFEMEM_METHOD = PromptedMethod(
    name="lifemem", event_selection="decayed", uses_personal_adapters=True, priority=1
)
PROMPTED_METHODS = (
    PromptedMethod(name="direct", uses_profile=False),
    PromptedMethod(name="profile"),
    PromptedMethod(name="anti-stereotype", variant="anti-stereotype"),
    PromptedMethod(name="multilingual", variant="multilingual", uses_profile=False),
    PromptedMethod(name="simvbg", variant="story"),
    PromptedMethod(name="full-history", event_selection="newest"),
    PromptedMethod(name="event-rag", event_selection="similar"),
    PromptedMethod(name="random-event", event_selection="random", supports_custom_agents=False),
    LIFEMEM_METHOD,
    PromptedMethod(name="lifemem-no-adapter", event_selection="decayed", is_ablation=True),
    PromptedMethod(name="lifemem-no-retrieval", uses_personal_adapters=True, is_ablation=True),
)
