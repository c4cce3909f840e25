"""Converts, trains and serves a model on this computer, with no respondent's data."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event, Thread

import numpy as np
import psutil

from lifemem_local.config.settings import AdapterSettings, ModelSettings
from lifemem_local.core.formatting import format_bytes, format_duration
from lifemem_local.core.progress import Progress
from lifemem_local.core.types import Floats, Lora, Option, Question
from lifemem_local.diagnostics.result import DiagnosticResult as Result
from lifemem_local.inference.adapter_file import read_adapter, write_adapter
from lifemem_local.inference.server import Prompt, Request, Server
from lifemem_local.models.costs import check_memory_requirements
from lifemem_local.models.hardware import choose_backend
from lifemem_local.models.language_model import load_language_model
from lifemem_local.prompts import ChatTokenizer, format_choice_prompt, format_system_prompt
from lifemem_local.training.backend import load_backend
from lifemem_local.training.examples import Example, WaveTrainingSet
from lifemem_local.training.optimizer import Parameters
from lifemem_local.training.personal_adapter import PersonalTrainer

TOPICS = ("health", "sleep", "job", "home", "diet", "income", "hearing", "neighbourhood")
OPTIONS = tuple(Option(label, label) for label in ("Good", "Fair", "Poor"))
QUESTIONS = [
    Question(topic, topic, f"How is your {topic} in general?", "ordinal", OPTIONS)
    for topic in TOPICS
]
# Large enough to change the answers in one update.
ADAPTER_SETTINGS = AdapterSettings(learning_rate=1e-3, epochs=4, stability=0)
# The largest change in a probability due to quantization. A user's GGUF file may have 4 bits.
TOLERANCES = {"F32": 0.05, "F16": 0.05, "BF16": 0.05, "Q8_0": 0.1}
DEFAULT_TOLERANCE = 0.25
FIX = 'Try model.quantization = "BF16" and another model.backend, and report this output.'


def run_self_test(settings: ModelSettings, progress: Progress) -> Iterator[Result]:
    check_memory_requirements(settings, trains=True)
    with TemporaryDirectory() as directory, _monitor_memory() as get_peak_bytes:
        yield from _check_model(settings, Path(directory), progress)
    yield Result("Peak memory", format_bytes(get_peak_bytes()))


def _check_model(settings: ModelSettings, directory: Path, progress: Progress) -> Iterator[Result]:
    model = load_language_model(settings.name, progress)
    tokenizer = ChatTokenizer(model)
    prompts = [
        Prompt(tokenizer.encode_prompt(format_system_prompt(), text), len(OPTIONS))
        for text in map(format_choice_prompt, QUESTIONS)
    ]
    with closing(Server(model, settings, directory, progress)) as server:

        def predict_with_server(adapter: Lora | None) -> Floats:
            (outputs,) = server.predict_option_probabilities([Request(prompts, adapter)])
            return np.array([output.probabilities for output in outputs])

        start_time = time.perf_counter()
        untrained = predict_with_server(None)
        elapsed = format_duration(time.perf_counter() - start_time)
        yield Result("Conversion", f"{server.ensure_base_file()} answered after {elapsed}")

        backend = load_backend(model, settings.backend, progress, settings.gpu)
        trainer = PersonalTrainer(backend, ADAPTER_SETTINGS, seed=0)
        target_index = int(untrained.mean(axis=0).argmin())
        reply = (tokenizer.letters[target_index],)
        examples = tuple(Example(prompt.tokens, reply) for prompt in prompts)
        training_set = WaveTrainingSet(examples, "self-test")
        start_time = time.perf_counter()
        write_adapter(trainer.update(None, training_set), model, directory / "adapter.gguf")
        rate = (
            training_set.token_count * ADAPTER_SETTINGS.epochs / (time.perf_counter() - start_time)
        )
        yield Result(
            "Training speed", f"{rate:,.0f} tokens/s on {choose_backend(settings.backend)}"
        )

        lora, start_time = read_adapter(directory / "adapter.gguf", model), time.perf_counter()
        trained = predict_with_server(lora)
        rate = len(prompts) / (time.perf_counter() - start_time)
        yield Result("Serving speed", f"{rate:,.1f} answers/s")
        before, after = untrained[:, target_index].mean(), trained[:, target_index].mean()
        yield Result(
            "Learning", f"the trained option went from {before:.2f} to {after:.2f}"
        ).require(bool(after > before), FIX)

        def predict_with_trainer(adapter: Lora) -> Floats:
            """Recover the first prompt's probabilities from the loss on each option's letter."""
            parameters = Parameters(backend, adapter.a, adapter.b)
            losses = [
                trainer.compute_gradient(parameters, parameters.start, [example])[0].item()
                for letter in tokenizer.letters[: len(OPTIONS)]
                for example in [Example(prompts[0].tokens, (letter,))]
            ]
            likelihoods = np.exp(np.negative(losses))
            return likelihoods / likelihoods.sum()

        pairs = (
            (untrained[0], predict_with_trainer(trainer.initial)),
            (trained[0], predict_with_trainer(lora)),
        )
        difference = max(np.abs(actual - expected).max() for actual, expected in pairs)
        tolerance = TOLERANCES.get("" if model.gguf else settings.quantization, DEFAULT_TOLERANCE)
        yield Result(
            "Parity", f"training and serving differ by {difference:.3f} (limit {tolerance})"
        ).require(difference <= tolerance, FIX)
        predict_with_server(trainer.initial)
        leakage = np.abs(predict_with_server(lora) - trained).max()
        yield Result(
            "Isolation", f"serving another adapter changed answers by {leakage:g}"
        ).require(leakage == 0, FIX)


@contextmanager
def _monitor_memory() -> Iterator[Callable[[], int]]:
    """Yield a function that returns the peak resident bytes of this process and its children."""
    peak_bytes, stopped, process = 0, Event(), psutil.Process()

    def sample_memory() -> None:
        nonlocal peak_bytes
        while not stopped.wait(0.05):
            with suppress(psutil.Error):  # A worker may end while it is being measured.
                usages = [member.memory_info() for member in (process, *process.children())]
                peak_bytes = max(peak_bytes, sum(usage.rss for usage in usages))

    Thread(target=sample_memory, daemon=True).start()
    try:
        yield lambda: peak_bytes
    finally:
        stopped.set()
