"""The benchmarks do the work that they claim to, on tiny models."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from benchmarks import retrieval, training
from benchmarks.recall import OWN, measure_recall
from benchmarks.studies import mask_scored_waves, open_empty_runtime
from lifemem_local.config.study_file import load_settings
from lifemem_local.training.personal_adapter import create_initial_adapter
from tests.tiny_models import tiny_encoder
from tests.training import samples

STUDY = """
data = {{files = ["panel.csv"], id = "id", wave = "wave"}}
variables = {{targets = ["union"]}}
model = {{name = '{model}', quantization = "F32"}}
memory = {{encoder = '{encoder}', top_k = 3}}
adapter = {{learning_rate = 0.003, epochs = 12}}
"""


@pytest.fixture(scope="module")
def study(get_model, tmp_path_factory):
    """Two people who always disagree, and who both change jobs."""
    directory = tmp_path_factory.mktemp("study")
    rows = [
        (
            person,
            wave,
            "Yes" if person else "No",
            "No" if person else "Yes",
            job,
            ["Yes", "No"][wave],
        )
        for person in (0, 1)
        for wave, job in enumerate(["Good", "Poor"])
    ]
    frame = pd.DataFrame(rows, columns=["id", "wave", "married", "school", "job", "union"])
    frame.to_csv(directory / "panel.csv", index=False)
    text = STUDY.format(model=get_model("llama").path, encoder=tiny_encoder(directory / "encoder"))
    (directory / "study.toml").write_text(text)
    return directory / "study.toml"


def test_own_adapter_has_the_highest_recall(study, tmp_path):
    settings = load_settings(study)
    masked_panel, _ = mask_scored_waves(settings)[-1]
    with open_empty_runtime(settings, tmp_path) as runtime:
        scores = measure_recall(masked_panel, masked_panel.evaluated_indices, runtime)
    own = scores.pop(OWN)
    assert all((own > other).all() for other in scores.values())


def test_retrieval_and_its_peer_do_the_same_work(study, tmp_path):
    """The peer raises if any of its scores differs from the product's."""
    for job in (retrieval.time_product, retrieval.time_sql_queries):
        assert list(job(study, tmp_path, True)) == [0, 2]


@pytest.mark.parametrize(
    "trainer", [training.create_product_trainer, training.create_matrix_product_trainer]
)
def test_training_timings_are_scaled_to_their_unit(study, tmp_path, trainer):
    (_, lessons), (_, people) = (
        training.time_training(trainer, study, unit, tmp_path, False)
        for unit in ("lesson", "person")
    )
    assert (lessons, people) == pytest.approx((2, 1), rel=0.05)


def test_the_mlx_peer_trains_the_same_matrices(study, get_model, get_backend, tmp_path, request):
    backend = get_backend("llama", "mlx")
    backend.xp.disable_compile()  # Without a GPU, that takes a C++ compiler and a minute.
    request.addfinalizer(backend.xp.enable_compile)
    settings = replace(load_settings(study), adapter=samples.ADAPTER)
    start = create_initial_adapter(backend.architecture, settings.adapter, 1)
    trained = training.create_mlx_lm_trainer(get_model("llama"), settings, tmp_path)(
        start, samples.make_training_set()
    )
    for name, b in start.b.items():
        assert trained.b[name].shape == b.shape
        assert np.abs(trained.b[name]).max() > 0
