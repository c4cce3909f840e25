"""The product as users get it: installed elsewhere, following the manual, with no network."""

import json
import shutil
import subprocess
import sys

import pandas as pd
import pyreadstat
import pytest

from lifemem_local.cli.main import COMMANDS
from tests.usage.manual import ROOT

NO_NETWORK = ["unshare", "--map-root-user", "--net"]


def files_in(package):
    found = (path.relative_to(package) for path in package.rglob("*") if path.is_file())
    return {path for path in found if "__pycache__" not in path.parts}


@pytest.fixture(scope="module")
def walked(from_wheel, with_tiny_defaults, tmp_path_factory):
    directory, temporary = tmp_path_factory.mktemp("walk"), tmp_path_factory.mktemp("temporary")
    isolated = shutil.which("unshare") and not subprocess.run([*NO_NETWORK, "true"]).returncode
    script = [sys.executable, ROOT / "tests/usage/walkthrough.py"]
    done = subprocess.run(
        [*NO_NETWORK, *script, "isolated"] if isolated else [*script, "connected"],
        cwd=directory,
        env=with_tiny_defaults | {"PYTHONPATH": str(from_wheel), "TMPDIR": str(temporary)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    outcome = json.loads((directory / "outcome.json").read_text())
    return outcome | {"folder": directory, "temporary": temporary, "isolated": isolated}


def test_every_command_runs_from_the_wheel_and_opens_no_connection(walked, from_wheel):
    assert set(walked["commands"]) >= set(COMMANDS)
    assert walked["package"].startswith(str(from_wheel))
    assert walked["product"]["attempts"] == []
    assert len(walked["control"]["attempts"]) == 1


def test_nothing_tries_to_leave_a_namespace_with_no_network(walked):
    if not walked["isolated"]:
        pytest.skip("needs Linux network namespaces")
    assert walked["product"]["no_route"] == 0
    assert walked["control"]["no_route"] > 0


def test_nothing_is_left_in_the_temporary_folder(walked):
    assert files_in(walked["temporary"]) == set()


def test_a_command_that_loaded_the_model_libraries_exits_in_silence():
    script = "import sentence_transformers; from lifemem_local.cli.main import main; main()"
    done = subprocess.run([sys.executable, "-c", script, "--version"], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


def test_the_tutorial_ends_with_a_poll(walked):
    poll, _ = pyreadstat.read_dta(walked["folder"] / "results/export/poll-union.dta")
    assert len(poll) == 545 and set(poll["strike"]) <= {1, 2}


def test_the_demo_compares_methods_on_twenty_people_over_three_waves(walked):
    counts = pd.read_csv(walked["folder"] / "lifemem-demo/answers.csv").nunique()
    assert (counts["method"], counts["respondent"], counts["wave"]) == (8, 20, 3)


def test_the_wheel_and_a_git_url_install_every_file(source, install, from_wheel):
    expected = files_in(source / "lifemem_local")
    expected |= {name / path for name in ("cli", "models") for path in files_in(source / name)}
    for target in (from_wheel, install(f"git+{source.as_uri()}")):
        assert files_in(target / "lifemem_local") == expected
        assert {path.name for path in target.iterdir() if "." not in path.name} == {
            "bin",
            "lifemem_local",
        }
