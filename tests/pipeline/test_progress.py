"""A run reports its overall progress, and writes its answers before the trust checks."""

import os
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from lifemem_local import Study
from lifemem_local.cli import terminal
from lifemem_local.core.progress import Progress
from tests.studies import write_study


class RunObserver(Progress):
    def __init__(self, run_directory):
        self._run_directory = run_directory
        self.pending_seconds, self.files_at_checks = None, {}

    @contextmanager
    def track_run(self, step_seconds):
        self.pending_seconds = list(step_seconds)
        yield self.pending_seconds.pop

    @contextmanager
    def working_on(self, subject):
        if "trust checks" in subject and not self.files_at_checks:
            self.files_at_checks = {
                f.name: f.read_bytes() for f in self._run_directory.glob("*.csv")
            }
        yield


def test_final_answers_are_written_before_the_trust_checks(models, tmp_path):
    design = {"methods": ["direct", "profile"], "waves": [2001, 2002], "evaluate": [2002]}
    observer = RunObserver(tmp_path / "run")
    Study(write_study(tmp_path, models, design=design), progress=observer).run(tmp_path / "run")
    names = "answers.csv", "probabilities.csv"
    assert observer.files_at_checks == {n: (tmp_path / "run" / n).read_bytes() for n in names}
    assert observer.pending_seconds == []


def test_remaining_time_follows_the_observed_speed(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(terminal, "time", SimpleNamespace(monotonic=lambda: clock.now))
    timer = terminal.RunTimer([1000, 1000, 1000])
    assert timer.estimate_progress() == (0, 3000)
    clock.now = 2000  # Twice as slow as expected, and the first step is still running.
    assert timer.estimate_progress()[1] > 4000
    timer.finish_step()
    assert timer.estimate_progress() == pytest.approx((1 / 3, 4000), rel=0.02)
    assert f"{timer}" == "about 66 min remaining"


@pytest.mark.parametrize(("setting", "expected"), [(None, "passive"), ("active", "active")])
def test_openmp_threads_sleep_unless_the_user_chose_otherwise(setting, expected):
    environment = {name: value for name, value in os.environ.items() if name != "OMP_WAIT_POLICY"}
    if setting:
        environment["OMP_WAIT_POLICY"] = setting
    script = "import lifemem_local, os; print(os.environ['OMP_WAIT_POLICY'])"
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.strip() == expected
