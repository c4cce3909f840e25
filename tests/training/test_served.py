"""llama.cpp serves what was trained, for both kinds of adapter, in every family."""

from contextlib import closing

import numpy as np
import pytest

from lifemem_local.config.settings import AdapterSettings, ModelSettings
from lifemem_local.core.progress import Progress
from lifemem_local.inference.server import Server
from lifemem_local.prompts import ChatTokenizer
from lifemem_local.training.examples import Example, WaveTrainingSet
from lifemem_local.training.optimizer import Parameters
from lifemem_local.training.personal_adapter import PersonalTrainer
from lifemem_local.training.shared_basis import BasisTrainer, Batch
from tests.inference.helpers import make_prompts, predict_served
from tests.tiny_models import FAMILIES


@pytest.fixture(scope="module", params=FAMILIES)
def parts(request, get_model, get_backend, tmp_path_factory):
    model, directory = get_model(request.param), tmp_path_factory.mktemp("run")
    with closing(Server(model, ModelSettings(quantization="F32"), directory, Progress())) as server:
        yield (
            get_backend(request.param),
            server,
            make_prompts(model)[1],
            ChatTokenizer(model).letters,
        )


def test_personal_adapters(parts):
    backend, server, prompt, letters = parts
    trainer = PersonalTrainer(
        backend, AdapterSettings(learning_rate=0.001, epochs=3, stability=0), 1
    )
    examples = [Example(prompt.tokens, (letter,)) for letter in letters[: prompt.option_count]]
    lora = trainer.update(None, WaveTrainingSet((examples[1],), ""))
    weights = Parameters(backend, lora.a, lora.b)
    trained = np.exp(
        [-trainer.compute_gradient(weights, weights.start, [e])[0].item() for e in examples]
    )
    actual = predict_served(server, [prompt], lora)
    np.testing.assert_allclose(actual, trained / trained.sum(), atol=0.003)
    assert actual[1] > predict_served(server, [prompt])[1] + 0.05


def test_shared_basis_adapters(parts):
    backend, server, prompt, letters = parts
    trainer = BasisTrainer(backend, [(prompt.tokens, prompt.option_count)], letters, layers=1)
    codes = np.array([[1, 1, 0, 1], [1, -1, 1, 0.0]])
    batch = Batch(np.array([0]), codes[None], np.eye(3)[None, :2], np.ones((1, 2)))
    basis = trainer.fit([batch] * 8, trainer.initial(rank=4, seed=1), [0.01] * 8)
    actual = np.array([predict_served(server, [prompt], basis.lora(code)) for code in codes])
    np.testing.assert_allclose(actual, np.exp(trainer.predict(basis, 0, codes)), atol=0.003)
    assert actual.argmax(axis=1).tolist() == [0, 1]
