"""The registry, and what cache keys depend on."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from lifemem_local import Study, UserError
from lifemem_local.config.settings import Settings
from lifemem_local.methods.base import Method, Prediction, Predictor
from lifemem_local.methods.registry import METHODS, choose_default_method
from tests.studies import RecordingProgress, list_adapter_files, write_study

SMALL_DESIGN = {"methods": ["lifemem-no-retrieval"], "waves": [2001], "respondents": 1}


class FirstOptionPredictor(Predictor):
    def predict_probabilities(self, masked_panel, respondent_indices, questions):
        first_options = np.zeros(len(respondent_indices), dtype=int)
        return [Prediction(np.eye(len(question.options))[first_options]) for question in questions]


class FirstOptionMethod(Method):
    def fit(self, masked_panel, respondent_indices, runtime):
        return FirstOptionPredictor()


def test_a_registered_method_runs_and_is_reported(models, tmp_path, monkeypatch):
    monkeypatch.setitem(METHODS, "first-option", FirstOptionMethod(name="first-option"))
    study = Study(write_study(tmp_path, models, design={"methods": ["first-option"]}))
    assert list(study.check().costs["method"]) == ["first-option", "uniform"]
    study.run(tmp_path / "run")
    answers = pd.read_csv(tmp_path / "run/answers.csv")
    assert set(answers.query("method == 'first-option' and question == 'health'")["sampled"]) == {1}
    assert "first-option" in (tmp_path / "run/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_cache_key_depends_on_the_version_and_on_each_model(method):
    settings = Settings()
    hashes = dict.fromkeys(method.get_model_names(settings), "hash")
    keys = [
        method.compute_cache_key(settings, hashes, ()),
        replace(method, version="other").compute_cache_key(settings, hashes, ()),
        *(method.compute_cache_key(settings, hashes | {role: "other"}, ()) for role in hashes),
    ]
    assert len(set(keys)) == len(keys)
    tagged_key = method.compute_cache_key(settings, hashes, (2, "torch"))
    assert (tagged_key != keys[0]) == method.requires_training


def test_default_method_prefers_one_that_reads_events():
    assert choose_default_method(["uniform", "profile", "event-rag"]).name == "event-rag"
    assert choose_default_method(["event-rag", "lifemem"]).name == "lifemem"


def test_a_new_trainer_version_or_back_end_retrains(models, tmp_path, monkeypatch):
    study, run_directory = write_study(tmp_path, models, design=SMALL_DESIGN), tmp_path / "run"

    def count_trained_adapters():
        progress = RecordingProgress()
        Study(study, progress=progress).run(run_directory)
        return progress.total("Training adapters")

    assert count_trained_adapters() == 1
    with monkeypatch.context() as patch:
        patch.setattr("lifemem_local.runtime.TRAINER_VERSION", 1000)
        assert count_trained_adapters() == 1
    with monkeypatch.context() as patch:
        patch.setattr("lifemem_local.runtime.choose_backend", lambda choice: "mlx")
        assert count_trained_adapters() == 1
    assert count_trained_adapters() == 0
    assert len(list_adapter_files(run_directory)) == 3


def test_earlier_methods_and_sweep_validation_download_nothing(study, run, monkeypatch):
    monkeypatch.setattr("lifemem_local.pipeline.run.find_model_path", lambda name: None)
    metrics = Study(study).run(run, methods="uniform")
    assert set(metrics["method"]) == {"profile", "lifemem", "lifemem-plus", "uniform"}
    absent = Study(study, changes={"model.name": "nobody/absent", "design.methods": "profile"})
    with pytest.raises(UserError, match="changes nothing"):
        absent.sweep({"memory.top_k": [1, 2]}, run)
