"""Runs that are killed, interrupted or out of disk, in real processes."""

import multiprocessing
import os
import resource
import signal
import threading
from contextlib import contextmanager

import numpy as np
import psutil
import pytest

from lifemem_local import RunError, Study
from lifemem_local.core.progress import Progress
from tests.studies import read_output_tables, write_study

KILL_COUNT = 20


class FaultInjector(Progress):
    """Counts progress steps, and calls `action` `delay` seconds after step number `step`."""

    def __init__(self, step=-1, delay=0.0, action=None):
        self.steps, self._step, self._delay, self._action = [], step, delay, action

    @contextmanager
    def stage(self, title, total):
        self._count(title)
        yield lambda steps: self._count(title)

    def note(self, message):
        pass

    def _count(self, title):
        if len(self.steps) == self._step:
            threading.Timer(self._delay, self._action).start()
        self.steps.append(title)


def kill_self():
    os.kill(os.getpid(), signal.SIGKILL)


def press_ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


def kill_the_worker():
    for child in psutil.Process().children():
        child.kill()


def run_with_fault(study, directory, injector, max_file_bytes=None):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs ignore it.
    if max_file_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    try:
        Study(study, progress=injector).run(directory)
    except KeyboardInterrupt:
        os._exit(130)
    except RunError:
        os._exit(3)


def run_in_subprocess(*arguments):
    # Forked from a process that has imported the libraries, which saves ten seconds each time.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.pipeline.preload"])
    process = context.Process(target=run_with_fault, args=arguments)
    process.start()
    process.join()
    return process.exitcode


@pytest.fixture(scope="module")
def reference_run(models, tmp_path_factory):
    directory, counter = tmp_path_factory.mktemp("reference_run"), FaultInjector()
    design = {"methods": ["lifemem", "lifemem-plus"], "waves": [2001, 2002], "evaluate": [2002]}
    study = write_study(directory, models, design=design)
    Study(study).run(directory / "converts the model")
    Study(study, progress=counter).run(directory / "run")
    return study, read_output_tables(directory / "run"), counter.steps


def assert_resumes(reference_run, directory):
    study, expected, _ = reference_run
    Study(study, progress=FaultInjector()).run(directory)
    assert read_output_tables(directory) == expected
    assert not list(directory.rglob("*.partial"))


@pytest.mark.parametrize("number", range(KILL_COUNT))
def test_a_killed_run_resumes_to_the_same_tables(reference_run, tmp_path, number):
    study, _, steps = reference_run
    stages, rng = list(dict.fromkeys(steps)), np.random.default_rng(number)
    assert len(stages) <= KILL_COUNT
    stage = stages[number % len(stages)]
    step = rng.choice([index for index, title in enumerate(steps[:-1]) if title == stage])
    injector = FaultInjector(step, rng.uniform(0, 0.03), kill_self)
    assert run_in_subprocess(study, tmp_path, injector) == -signal.SIGKILL
    assert_resumes(reference_run, tmp_path)


@pytest.mark.parametrize("stage", ["Training adapters", "Answering"])
def test_ctrl_c_loses_nothing(reference_run, tmp_path, stage):
    study, _, steps = reference_run
    assert (
        run_in_subprocess(study, tmp_path, FaultInjector(steps.index(stage) + 1, 0, press_ctrl_c))
        == 130
    )
    assert_resumes(reference_run, tmp_path)


def test_a_crash_of_the_serving_worker_loses_nothing(reference_run, tmp_path):
    study, _, steps = reference_run
    injector = FaultInjector(steps.index("Answering") + 1, 0, kill_the_worker)
    assert run_in_subprocess(study, tmp_path, injector) == 0  # The worker is restarted.
    assert read_output_tables(tmp_path) == reference_run[1]


@pytest.mark.parametrize("max_file_bytes", [20_000, 300_000])
def test_a_full_disk_is_explained_and_loses_nothing(reference_run, tmp_path, max_file_bytes):
    assert run_in_subprocess(reference_run[0], tmp_path, FaultInjector(), max_file_bytes) == 3
    assert_resumes(reference_run, tmp_path)
