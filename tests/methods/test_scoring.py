"""Scoring options by their words: the option tree, training parity and stored scoring."""

import shutil
from itertools import product

import numpy as np
import pytest

from lifemem_local import Study
from lifemem_local.config.settings import AdapterSettings
from lifemem_local.core.types import Option, Question
from lifemem_local.inference.option_tree import find_branches, multiply_branches
from lifemem_local.inference.server import Prompt
from lifemem_local.prompts import ChatTokenizer, format_system_prompt, format_word_prompt
from lifemem_local.text.statements import build_event
from lifemem_local.training.examples import Example, build_wave_training_set
from lifemem_local.training.optimizer import Parameters
from lifemem_local.training.personal_adapter import PersonalTrainer
from tests.inference.helpers import predict_served
from tests.test_format1 import FIXTURE, list_adapters

LABELS = ["Very good", "Very poor", "Good", "Good enough"]


def make_question(labels):
    options = tuple(Option(str(code), label) for code, label in enumerate(labels))
    return Question("health", "Health", "How is your health?", "nominal", options)


def test_only_branch_points_count_so_length_has_no_effect():
    replies = [(1, 2, 3, 4), (1, 2, 3, 5), (6,)]
    assert find_branches(replies) == {(): (1, 6), (1, 2, 3): (4, 5)}
    branches = {(): {1: 0.8, 6: 0.2}, (1, 2, 3): {4: 0.75, 5: 0.25}}
    assert multiply_branches(replies, branches) == pytest.approx([0.6, 0.2, 0.2])


def test_options_are_cut_where_they_differ_or_fall_back_to_letters(get_model):
    tokenizer = ChatTokenizer(get_model())
    replies = tokenizer.encode_options(make_question(LABELS))
    assert replies[2] == tokenizer.encode_reply("Good")  # Only its end token identifies it.
    assert not any(a != b and a == b[: len(a)] for a, b in product(replies, repeat=2))
    assert list(map(len, tokenizer.encode_options(make_question(["Yes", "No way at all"])))) == [
        1,
        1,
    ]
    assert tokenizer.encode_options(make_question(["Other", " Other"])) == ()


@pytest.mark.parametrize(
    ("family", "library"), [("llama", "torch"), ("llama", "mlx"), ("qwen3_5", "torch")]
)
def test_served_word_probabilities_equal_the_trained_ones(
    family, library, get_model, get_backend, start_server
):
    model, backend, question = (
        get_model(family),
        get_backend(family, library),
        make_question(LABELS),
    )
    tokenizer, server = ChatTokenizer(model), start_server(model)
    settings = AdapterSettings(learning_rate=0.002, epochs=4, stability=0)
    training_set = build_wave_training_set(
        tokenizer, [build_event(question, 1, 0)], 0, settings, 1, "p", scores_words=True
    )
    tokens = tokenizer.encode_prompt(format_system_prompt(), format_word_prompt(question))
    replies = tokenizer.encode_options(question)
    assert Example(tokens, replies[1]) in training_set.examples
    trainer = PersonalTrainer(backend, settings, 1)
    lora = trainer.update(None, training_set)
    parameters, branches = Parameters(backend, lora.a, lora.b), {}
    for prefix, candidates in find_branches(replies).items():
        examples = [Example(tokens + prefix, (token,)) for token in candidates]
        losses = [trainer.compute_gradient(parameters, parameters.start, [e])[0] for e in examples]
        weights = np.exp([-loss.item() for loss in losses])
        branches[prefix] = dict(zip(candidates, weights / weights.sum(), strict=True))
    prompts = [Prompt(tokens, len(replies), replies)]
    actual = predict_served(server, prompts, lora)
    np.testing.assert_allclose(actual, multiply_branches(replies, branches), atol=0.005)
    assert actual[1] > predict_served(server, prompts)[1] + 0.05


def test_a_directory_keeps_its_scoring_until_the_study_sets_one(tmp_path):
    project = shutil.copytree(FIXTURE / "project", tmp_path / "project")

    def run_study(**changes):
        with Study(project / "study.toml", changes=changes) as study:
            study.run(project / "run", methods="lifemem-no-retrieval", respondents=2)
        return list_adapters(project / "run")

    letter_adapters = run_study()
    assert letter_adapters.keys() == list_adapters(FIXTURE / "project" / "run").keys()
    word_adapters = run_study(**{"model.scoring": "words"})
    assert word_adapters.items() > letter_adapters.items()
    assert run_study() == word_adapters
    assert Study.open(project / "run").settings.model.scoring == "words"
