import os
import shutil
import subprocess
import sys

import pytest

from lifemem_local.config.settings import Settings
from lifemem_local.models.catalogue import RECOMMENDED_MODELS
from tests.tiny_models import tiny_encoder, tiny_judge, tiny_model
from tests.usage.manual import ROOT


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A git repository of the project's files as they are now."""
    directory = tmp_path_factory.mktemp("source")
    for name in ("lifemem_local", "cli", "models"):
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, directory / name, symlinks=True, ignore=ignore)
    for name in ("pyproject.toml", "README.md", "LICENSE", "CHANGELOG.md", "MANIFEST.in"):
        shutil.copy(ROOT / name, directory)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for step in (["init"], ["add", "."], [*author, "commit", "--message", "Everything"]):
        subprocess.run(["git", *step], cwd=directory, check=True, capture_output=True)
    return directory


@pytest.fixture(scope="session")
def install(tmp_path_factory):
    def installed(requirement):
        target = tmp_path_factory.mktemp("installed")
        options = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--target", target]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, requirement], check=True)
        return target

    return installed


@pytest.fixture(scope="session")
def from_wheel(source, install, tmp_path_factory):
    """Installed from a wheel that was built from the source package."""
    built = tmp_path_factory.mktemp("built")
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", built, source]
    subprocess.run(build, check=True, capture_output=True)
    return install(next(built.glob("*.whl")))


@pytest.fixture(scope="session")
def with_tiny_defaults(tmp_path_factory):
    """An environment whose Hugging Face cache has tiny models under the default names."""
    cache, settings = tmp_path_factory.mktemp("hub"), Settings()
    builders = {
        **{entry.name: tiny_model for entry in RECOMMENDED_MODELS},
        settings.memory.encoder: tiny_encoder,
        settings.plus.entailment: tiny_judge,
    }
    for name in builders:
        directory = cache / f"models--{name.replace('/', '--')}"
        builders[name](directory / "snapshots" / ("0" * 40))
        (directory / "refs").mkdir()
        (directory / "refs" / "main").write_text("0" * 40)
    plain = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    return plain | {"HF_HUB_CACHE": str(cache), "LIFEMEM_CACHE": str(cache / "lifemem")}
