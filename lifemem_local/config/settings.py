"""A study file's keys and their defaults, with one frozen dataclass for each section."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal


def make_range(minimum: float, maximum: float = math.inf) -> dict[str, float]:
    return {"minimum": minimum, "maximum": maximum}


@dataclass(frozen=True)
class AdapterSettings:
    rank: int = field(default=8, metadata=make_range(1, 256))
    alpha: float = field(default=16.0, metadata=make_range(0.001, 1024))
    learning_rate: float = field(default=1e-4, metadata=make_range(0, 1))
    epochs: int = field(default=2, metadata=make_range(1, 1000))
    batch: int = field(default=16, metadata=make_range(1, 4096))
    clip: float = field(default=1.0, metadata=make_range(0.001))
    replay: int = field(default=4, metadata=make_range(0, 10_000))
    replay_weight: float = field(default=0.5, metadata=make_range(0, 100))
    stability: float = field(default=0.01, metadata=make_range(0, 1000))

    def to_record(self) -> dict[str, Any]:
        return {
            "rank": self.rank,
            "alpha": self.alpha,
            "learning_rate": self.learning_rate,
            "epochs": self.epochs,
            "batch": self.batch,
            "clip": self.clip,
            "replay": self.replay,
            "replay_weight": self.replay_weight,
            "stability": self.stability,
        }


@dataclass(frozen=True)
class PlusSettings:
    steps: int = field(default=160, metadata=make_range(0, 100_000))  # The most for one basis.
    rank: int = field(default=16, metadata=make_range(4, 256))
    layers: int = field(default=6, metadata=make_range(1, 1000))
    held_out: int = field(
        default=24, metadata=make_range(0, 1000)
    )  # Questions to assess itself on.
    entailment: str = "MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli"  # Empty for none.
    item_model: str = ""  # A weights file. Empty for the bundled one.

    def to_record(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "rank": self.rank,
            "layers": self.layers,
            "held_out": self.held_out,
            "entailment": self.entailment,
            "item_model": self.item_model,
        }


Task = Literal["unasked", "impute", "forecast"]


@dataclass(frozen=True)
class DataSettings:
    files: tuple[Path, ...] | dict[str, Path] = ()  # A table goes from wave to file.
    id: str = ""
    wave: str | None = None
    columns: str | None = None
    missing: tuple[str, ...] = ()
    codebook: Path | None = None
    weight: str | None = None
    encoding: str | None = None  # UTF-8, or what a Stata, SPSS or SAS file declares.
    wording: Path | None = None  # Statements to use in place of the templates'.
    decimal: Literal[".", ","] | None = None  # Needed only where "1,234" could be either.
    check_ids: bool = True  # Refuse an id that links nobody, or different people, across waves.


@dataclass(frozen=True)
class VariableSettings:
    profile: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()
    events: tuple[str, ...] | None = None
    exclude: tuple[str, ...] = ()
    groups: tuple[str, ...] | None = None


@dataclass(frozen=True)
class DesignSettings:
    task: Task = "unasked"
    methods: tuple[str, ...] = ("lifemem-plus",)
    baselines: bool = True
    waves: tuple[str, ...] | None = None
    evaluate: tuple[str, ...] | None = None
    respondents: int | Literal["all"] | None = field(default=None, metadata=make_range(1))
    events_per_wave: int | None = field(default=None, metadata=make_range(1))
    seed: int = 42


@dataclass(frozen=True)
class ModelSettings:
    name: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    quantization: Literal["Q8_0", "Q4_0", "Q4_K_M", "BF16", "F16", "F32"] = "Q8_0"
    backend: Literal["auto", "mlx", "torch"] = "auto"
    context: int = field(default=2048, metadata=make_range(256, 131_072))
    gpu: bool = True  # False keeps llama.cpp and MLX on the CPU.
    scoring: Literal["words", "letters"] | None = None  # The run directory's, or else "words".

    @property
    def scores_words(self) -> bool:
        return self.scoring != "letters"


@dataclass(frozen=True)
class MemorySettings:
    top_k: int = field(default=5, metadata=make_range(1, 1000))
    decay: float = field(default=0.105, metadata=make_range(0, 100))
    encoder: str = "sentence-transformers/all-MiniLM-L6-v2"
    retriever: str | None = None  # The encoder of `event-rag`, where it differs.


@dataclass(frozen=True)
class Settings:
    data: DataSettings = DataSettings()
    variables: VariableSettings = VariableSettings()
    design: DesignSettings = DesignSettings()
    model: ModelSettings = ModelSettings()
    memory: MemorySettings = MemorySettings()
    adapter: AdapterSettings = field(default_factory=AdapterSettings)
    plus: PlusSettings = field(default_factory=PlusSettings)
    source: str = "the study"  # Its name in error messages: usually the study file's path.
