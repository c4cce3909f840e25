"""Answers with each person's adapter, against llama-server and batched transformers + PEFT."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import Comparison, Side
from benchmarks.llama_server import start_llama_server
from lifemem_local.config.settings import AdapterSettings, MemorySettings, ModelSettings
from lifemem_local.core.hashing import create_rng
from lifemem_local.core.progress import Progress
from lifemem_local.core.types import Lora, Option, Question
from lifemem_local.export.adapters import write_adapter_export
from lifemem_local.inference.server import Prompt, Request, Server
from lifemem_local.models.catalogue import get_parameter_count
from lifemem_local.models.costs import should_dequantize
from lifemem_local.models.language_model import LanguageModel, load_language_model
from lifemem_local.prompts import ChatTokenizer, format_choice_prompt, format_system_prompt
from lifemem_local.text.statements import build_event
from lifemem_local.training.architecture import Architecture
from lifemem_local.training.personal_adapter import PROJECTIONS

ADAPTER, SEED, WAVES = AdapterSettings(), 42, 3
OFTEN = "All of the time|Most of the time|Some of the time|None of the time"
QUESTIONS = {  # By topic: the wording and the options.
    "general health": ("In general, how is your health?", "Excellent|Very good|Good|Fair|Poor"),
    "feeling calm": ("How much of the time in the last month have you felt calm?", OFTEN),
    "feeling low": ("How much of the time in the last month have you felt low?", OFTEN),
    "smoking": ("Have you smoked a cigarette since the last interview?", "Yes|No"),
    "union membership": ("Do you belong to a trade union?", "Yes|No"),
    "marital status": (
        "What is your marital status?",
        "Never married|Married|Separated|Divorced|Widowed",
    ),
    "highest degree": (
        "What is the highest degree that you have received?",
        "None|High school diploma|Associate degree|Bachelor's degree|Graduate degree",
    ),
    "job satisfaction": (
        "Which of the following best describes how you feel about your job?",
        "Like it very much|Like it fairly well|Think it is OK|Dislike it somewhat|Dislike it a lot",
    ),
    "days of drinking": ("On how many of the last 30 days did you drink alcohol?", "0|2|5|12|20"),
    "hours of work": ("How many hours a week do you usually work?", "0|20|35|40|50"),
}
PROFILES = (
    "You are female. You were born in {year}. Your race or ethnicity is Hispanic.",
    "You are male. You were born in {year}. Your race or ethnicity is Black.",
)
UNIT = f"a person's answers to {len(QUESTIONS)} questions"


@dataclass(frozen=True)
class Respondent:
    prompts: Sequence[Prompt]
    adapter: Path


def list_comparisons() -> list[Comparison]:
    name = ModelSettings().name
    stock = shutil.which("llama-server") is not None
    widened = should_dequantize(get_parameter_count(name) or 0, "Q8_0")
    peers = (
        Side("llama-server, Q8_0", partial(time_llama_server, quantization="Q8_0"), 2, stock),
        Side(
            "llama-server, BF16",
            partial(time_llama_server, quantization="BF16"),
            2,
            stock and widened,
        ),
        Side("transformers + PEFT, batched", time_batched_peft, goal=2),
    )
    return [
        Comparison("Answers from a full prompt", UNIT, Side("lifemem", time_product), peers),
        Comparison("Answers from one token", UNIT, Side("lifemem", time_answer_only), ()),
    ]


def build_questions() -> list[Question]:
    return [
        Question(topic, topic, text, "nominal", tuple(Option(o, o) for o in labels.split("|")))
        for topic, (text, labels) in QUESTIONS.items()
    ]


def build_prompts(chat: ChatTokenizer, person: int) -> list[Prompt]:
    """Each question brings its own memories to mind, as retrieval would."""
    draws, asked = create_rng(SEED, "answering", person), build_questions()
    memories = [
        f"({2002 + wave}) {build_event(q, int(draws.integers(len(q.options))), wave).statement}"
        for wave in range(WAVES)
        for q in asked
    ]
    profile = PROFILES[person % 2].format(year=1980 + person)
    results = []
    for question in asked:
        recalled = np.sort(draws.choice(len(memories), MemorySettings().top_k, replace=False))
        system = format_system_prompt(profile, [memories[at] for at in recalled])
        results.append(
            Prompt(
                chat.encode_prompt(system, format_choice_prompt(question)), len(question.options)
            )
        )
    return results


def create_random_adapter(model: LanguageModel, seed: int, rank: int, first_layer: int = 0) -> Lora:
    shapes = Architecture(model.config).get_projection_shapes(PROJECTIONS, first_layer)
    draw = partial(create_rng(SEED, "adapter", seed).standard_normal, dtype=np.float32)
    a = {name: 0.02 * draw((rank, inputs)) for name, (_, inputs) in shapes.items()}
    b = {name: 0.02 * draw((outputs, rank)) for name, (outputs, _) in shapes.items()}
    return Lora(a, b, ADAPTER.alpha / ADAPTER.rank)


def build_respondents(
    model: LanguageModel, directory: Path, quick: bool, kind: str
) -> list[Respondent]:
    """The first of them is for warming up."""
    chat, results = ChatTokenizer(model), []
    for person in range(3 if quick else 7):
        lora = create_random_adapter(model, person, ADAPTER.rank)
        path = write_adapter_export(lora, model, kind, directory / f"person-{person}", Progress())
        results.append(Respondent(build_prompts(chat, person)[: None if person else 2], path))
    return results


def time_product(directory: Path, quick: bool) -> Iterator[int]:
    model = _load_model()
    with closing(Server(model, ModelSettings(), directory, Progress())) as server:
        yield from _time_answers(
            build_respondents(model, directory, quick, "gguf"),
            lambda person: list(
                server.predict_option_probabilities([Request(person.prompts, person.adapter)])
            ),
        )


def time_answer_only(directory: Path, quick: bool) -> Iterator[int]:
    """Adapters of rank 32 in the top six layers, as `lifemem-plus` has."""
    model = _load_model()
    chat, count = ChatTokenizer(model), 200 if quick else 1000
    asked = [
        Prompt(chat.encode_prompt(format_system_prompt(), format_choice_prompt(q)), len(q.options))
        for q in build_questions()
    ]
    first = model.config["num_hidden_layers"] - 6
    shared = replace(create_random_adapter(model, SEED, 32, first), answer_only=True)
    requests = (
        Request(asked, replace(shared, a={name: code * a for name, a in shared.a.items()}))
        for code in create_rng(SEED, "codes").standard_normal((count + 1, 32, 1), np.float32)
    )
    with closing(Server(model, ModelSettings(), directory, Progress())) as server:
        readings = server.predict_option_probabilities(requests)
        next(readings)
        yield 0
        yield sum(1 for _ in readings)


def time_llama_server(directory: Path, quick: bool, quantization: str) -> Iterator[int]:
    """All adapters are loaded beforehand, and it reuses what a prompt shares with the last."""
    model = _load_model()
    settings = replace(ModelSettings(), quantization=quantization)
    with closing(Server(model, settings, directory, Progress())) as server:
        base = server.ensure_base_file()
    everyone = build_respondents(model, directory, quick, "gguf")
    with start_llama_server(base, [person.adapter for person in everyone]) as next_token:
        yield from _time_answers(
            everyone,
            lambda person: [
                next_token(tokens, person.adapter)
                for tokens in sorted(prompt.tokens for prompt in person.prompts)
            ],
        )


def time_batched_peft(directory: Path, quick: bool) -> Iterator[int]:
    """All adapters are loaded beforehand. One batch a person, with logits only at its end."""
    import torch
    from peft import PeftModel
    from torch.nn.utils.rnn import pad_sequence
    from transformers import AutoModelForCausalLM

    from lifemem_local.training.torch_backend import choose_dtype

    model = _load_model()
    everyone, letters = (
        build_respondents(model, directory, quick, "peft"),
        list(ChatTokenizer(model).letters),
    )
    base = AutoModelForCausalLM.from_pretrained(model.path, dtype=choose_dtype())
    network = PeftModel.from_pretrained(base, everyone[0].adapter, autocast_adapter_dtype=False)
    for person in everyone:
        network.load_adapter(person.adapter, person.adapter.name, autocast_adapter_dtype=False)

    def answer(person: Respondent) -> object:
        network.set_adapter(person.adapter.name)
        rows = [torch.tensor(prompt.tokens) for prompt in person.prompts]
        tokens = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
        with torch.inference_mode():
            logits = network(
                input_ids=tokens.clamp(min=0),
                attention_mask=tokens >= 0,
                logits_to_keep=1,
                use_cache=False,
            ).logits
        return logits[:, -1].float().softmax(-1)[:, letters]

    yield from _time_answers(everyone, answer)


def _load_model() -> LanguageModel:
    return load_language_model(ModelSettings().name, Progress())


def _time_answers(
    everyone: Sequence[Respondent], answer: Callable[[Respondent], object]
) -> Iterator[int]:
    answer(everyone[0])
    yield 0
    for person in everyone[1:]:
        answer(person)
    yield len(everyone) - 1
