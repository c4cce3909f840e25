"""`doctor` finds what is wrong, and its self-test can fail."""

from contextlib import closing
from dataclasses import replace

import pytest
from click.testing import CliRunner

from lifemem_local.cli.main import lifemem
from lifemem_local.config.settings import MemorySettings, ModelSettings, Settings
from lifemem_local.config.study_file import serialize_settings
from lifemem_local.core.progress import Progress
from lifemem_local.diagnostics.doctor import run_diagnostics
from lifemem_local.diagnostics.self_test import run_self_test
from lifemem_local.inference import adapter_file
from lifemem_local.inference.server import Server
from lifemem_local.storage.run_directory import lock_run_directory, open_store
from tests.inference.helpers import make_random_lora


@pytest.fixture
def run_directory(get_model, tmp_path):
    settings = Settings(
        model=ModelSettings(get_model().name), memory=MemorySettings(encoder="tiny/absent")
    )
    with closing(open_store(tmp_path / "run", create=True)) as store:
        store.set_metadata("settings", serialize_settings(settings))
    return tmp_path / "run"


def format_fixes(results):
    return "\n".join(
        f"{result.topic}: {result.detail}: {result.fix}" for result in results if result.fix
    )


def test_each_problem_in_a_run_directory_has_a_fix(run_directory, get_model):
    for name in "intact", "truncated":
        path = run_directory / "adapters" / f"{name}.gguf"
        adapter_file.write_adapter(make_random_lora(get_model()), get_model(), path)
    path.write_bytes(path.read_bytes()[:-100])
    with lock_run_directory(run_directory):
        run_directory.chmod(0o755)
        (run_directory / "study.db").chmod(0o644)
        results = run_diagnostics(run_directory)
    fixes = format_fixes(results)
    for fix in "models download tiny/absent", "lifemem run STUDY", "chmod 600", "truncated.gguf":
        assert fix in fixes
    assert "intact.gguf" not in fixes
    assert any("working in it now" in result.detail for result in results)
    assert {"Processor", "Memory", "Training", "Serving"} <= {f.topic for f in results}


def test_command_distinguishes_a_corrupt_database_from_a_missing_one(run_directory):
    (run_directory / "study.db").write_text(
        "Not a database, though long enough to be taken for one." * 9
    )
    result = CliRunner().invoke(lifemem, ["doctor", str(run_directory)])
    assert result.exit_code == 1 and "study.db cannot be read" in result.output
    result = CliRunner().invoke(lifemem, ["doctor", str(run_directory / "absent")])
    assert result.exit_code == 2 and not (run_directory / "absent").exists()


def test_the_self_test_passes(run_directory):
    results = run_diagnostics(run_directory, self_test=True)
    self_test_results = results[[result.topic for result in results].index("Conversion") :]
    assert not format_fixes(self_test_results)
    assert {"Parity", "Training speed", "Serving speed", "Peak memory"} <= {
        f.topic for f in self_test_results
    }


def test_self_test_detects_a_wrong_adapter_scale(get_model, monkeypatch):
    hand_over = Server._stage_adapter
    monkeypatch.setattr(
        Server,
        "_stage_adapter",
        lambda self, lora, first: hand_over(self, lora and replace(lora, scale=0.1), first),
    )
    assert "Parity" in format_fixes(run_self_test(ModelSettings(get_model().name), Progress()))
