"""The method interface: a `Method` is fitted to a masked panel and returns a `Predictor`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from lifemem_local.config.settings import Settings, Task
from lifemem_local.core.hashing import compute_cache_key
from lifemem_local.core.types import Event, Floats, Ints, Lora, Panel, Question
from lifemem_local.masking import MaskedPanel
from lifemem_local.results import AdapterStates, HeldOutScore
lazy from lifemem_local.inference.server import compute_server_hash
lazy from lifemem_local.runtime import ModelRuntime

# The roles in which a method uses a model. The report lists each as "{role} hash".
LANGUAGE_MODEL, ENCODER, RETRIEVER, NLI_MODEL = "Model", "Encoder", "Retriever", "Entailment model"
MAX_PROBE_COUNT = 100


@dataclass(frozen=True, eq=False)
class Prediction:
    """Several respondents' answer probabilities for one question."""

    probabilities: Floats  # [respondents, options]
    option_mass: Floats | None = None  # The language model's probability on the option letters.
    ablations: Mapping[str, Floats] = field(default_factory=dict)
    # For each respondent, the part of `probabilities` that their own record settles, from 0 to 1.
    record_weights: Floats | None = None


@dataclass(frozen=True)
class Reliability:
    """How far to trust the prediction of a question that has no visible answers."""

    correlation: float  # Expected, between the predicted ranking and the real answers.
    correlation_std: float
    share_logit_std: float  # Of logit(real share) - logit(predicted share), for one option.


@dataclass(frozen=True)
class RetrievedEvent:
    event: Event
    score: float


@dataclass(frozen=True)
class TextRequest:
    """The conversation before a free-text question, and how to generate the reply."""

    history: Sequence[tuple[str, str]] = ()  # (question, reply) pairs, oldest first.
    max_tokens: int | None = None  # The method's own limit applies as well.
    temperature: float = 0
    seed: int = 0
    on_text: Callable[[str], None] | None = None  # Receives the reply, piece by piece.


class Predictor(ABC):
    """A fitted method.

    Each `masked_panel` argument is the panel given to `Method.fit`, or a copy with other
    `profiles` or more custom events. A question may be new, or a target with reordered options.
    """

    @abstractmethod
    def predict_probabilities(
        self, masked_panel: MaskedPanel, respondent_indices: Ints, questions: Sequence[Question]
    ) -> list[Prediction]:
        """Return one `Prediction` for each of `questions`."""

    def get_supporting_events(
        self, masked_panel: MaskedPanel, respondent_index: int, question: Question
    ) -> list[RetrievedEvent]:
        """Return the events that a prediction is based on, highest score first."""
        return []

    def get_reliability(self, question: Question) -> Reliability | None:
        return None

    def generate_text(
        self,
        masked_panel: MaskedPanel,
        respondent_index: int,
        question: Question,
        request: TextRequest,
    ) -> tuple[str, list[RetrievedEvent]]:
        """Return a free-text reply and the events in its prompt. Only prompted methods can."""
        raise NotImplementedError

    def get_adapter(self, masked_panel: MaskedPanel, respondent_index: int) -> Lora | None:
        return None

    def compute_adapter_states(
        self, masked_panel: MaskedPanel, respondent_indices: Ints
    ) -> AdapterStates | None:
        """Return a vector for each respondent's adapter at each wave, for the report's chart."""
        return None

    def get_assessment(self) -> tuple[HeldOutScore, ...]:
        """Return the method's own scores on held-out questions."""
        return ()


@dataclass(frozen=True, eq=False)
class Workload:
    """The size of a planned run, from which a method estimates its cost."""

    settings: Settings
    panel: Panel
    questions_by_wave: Mapping[int, Sequence[Question]]  # By index of each scored wave.
    respondent_count: int
    distinct_profile_count: int
    event_counts: Ints  # [evaluated respondent, visible wave], after design.events_per_wave.
    total_event_count: int  # In the whole panel.
    parameter_count: float  # Of the language model.
    mask_last_wave: Callable[[], MaskedPanel]
    has_personal_adapters: bool = False  # An earlier method of the run has trained them.

    @property
    def question_count(self) -> int:
        return sum(map(len, self.questions_by_wave.values()))


@dataclass(frozen=True)
class Cost:
    """A method's time, and its disk space in addition to the stored answers."""

    seconds: float = 0.0
    disk_bytes: float = 0.0
    adapter_bytes: float = 0.0  # The part of `disk_bytes` that holds personal adapters.


@dataclass(frozen=True, kw_only=True)
class Method(ABC):
    """A method's name, requirements, cache key and cost. `registry.METHODS` lists the instances."""

    name: str
    # Change it whenever the same data and settings would give different predictions.
    version: str = "0.1.0"
    tasks: tuple[Task, ...] = ("unasked", "impute", "forecast")
    priority: int = 0  # `ask` and `poll` default to the run's method with the highest.
    is_ablation: bool = False
    uses_language_model: bool = False  # False for a baseline.
    uses_events: bool = False  # The respondent's own events are read at prediction time.
    uses_personal_adapters: bool = False  # The paper's LoRA, which `lifemem train` updates.
    uses_shared_basis: bool = False
    supports_custom_agents: bool = False  # It needs no other respondents.
    has_self_assessment: bool = False
    averages_option_orders: bool = False
    polls_everyone: bool = False  # It is fast enough to poll more than the evaluated respondents.
    text_method_name: str | None = None  # The method that writes its free-text replies instead.

    @property
    def requires_training(self) -> bool:
        return self.uses_personal_adapters or self.uses_shared_basis

    @property
    def uses_personal_data(self) -> bool:
        """Whether the respondent's own events affect the prediction in any way."""
        return self.uses_events or self.requires_training

    @abstractmethod
    def fit(
        self, masked_panel: MaskedPanel, respondent_indices: Ints, runtime: ModelRuntime
    ) -> Predictor:
        """Train, or load from the store, all that is needed to predict `respondent_indices`.

        A method that `uses_personal_adapters` can predict only those respondents.
        """

    def get_model_names(self, settings: Settings) -> dict[str, str]:
        """Return the name of each model that the method loads, by role."""
        return {LANGUAGE_MODEL: settings.model.name} if self.uses_language_model else {}

    def get_key_parts(self, settings: Settings, model_hashes: Mapping[str, str]) -> list[object]:
        """Return the method's own settings and model hashes that affect its predictions."""
        return []

    def estimate_cost(self, workload: Workload) -> Cost:
        return Cost()

    def get_probe_count(self, respondent_count: int) -> int:
        """Return how many respondents are asked again for the report's trust checks."""
        return min(respondent_count, MAX_PROBE_COUNT)

    def compute_cache_key(
        self, settings: Settings, model_hashes: Mapping[str, str], trainer_tag: Sequence[object]
    ) -> str:
        """Hash everything but the data that predictions depend on. Loads and downloads nothing.

        `model_hashes` has the roles of `get_model_names`; `trainer_tag` is the runtime's.
        """
        parts: list[object] = [self.name, self.version, settings.design.seed]
        if self.uses_language_model:
            server_hash = compute_server_hash(model_hashes[LANGUAGE_MODEL], settings.model)
            parts += [server_hash, settings.model.context]
        parts += self.get_key_parts(settings, model_hashes)
        return compute_cache_key(*parts, *(trainer_tag if self.requires_training else ()))
