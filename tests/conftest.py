import os
import shutil

import pandas as pd
import pytest

lazy from tests.studies import run_cli, write_study
lazy from tests.tiny_models import tiny_encoder, tiny_model

pytest_plugins = ["tests.model_fixtures"]


@pytest.fixture(scope="session", autouse=True)
def isolate_cache(tmp_path_factory):
    """Keeps the tests' converted models out of the user's cache."""
    os.environ["LIFEMEM_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    tiny_model(directory / "chat")
    tiny_encoder(directory / "encoder")
    return directory


@pytest.fixture(scope="session")
def finished(models, tmp_path_factory):
    """A study file and its finished run, which no test may change."""
    directory = tmp_path_factory.mktemp("finished")
    study = write_study(
        directory, models, design={"methods": ["profile", "lifemem", "lifemem-plus"]}
    )
    run_cli("run", study, "--out", directory / "run")
    return study, directory / "run"


@pytest.fixture
def study(finished):
    return finished[0]


@pytest.fixture
def run(finished, tmp_path):
    """A copy of the finished run."""
    return shutil.copytree(finished[1], tmp_path / "run")


@pytest.fixture
def person(finished):
    return pd.read_csv(finished[1] / "answers.csv")["respondent"][0]
