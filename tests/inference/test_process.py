"""The worker may die at any time, and never outlives its parent or leaves a file behind."""

import gc
import os
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path
from threading import Timer

import numpy as np
import psutil
import pytest

from lifemem_local.config.settings import ModelSettings
from lifemem_local.core.errors import RunError
from lifemem_local.core.progress import Progress
from lifemem_local.inference.process import WorkerProcess
from lifemem_local.inference.server import Server
from tests.inference.helpers import list_workers, make_prompts, make_random_lora, predict_served

# The second decode returns 0 without computing, and logs its error only when it is awaited.
FAIL_LIKE_METAL = """
import llama_cpp
from llama_cpp._ggml import libggml

decode, calls = llama_cpp.llama_decode, []

def skip_second_decode(context, batch):
    calls.append(batch)
    return 0 if len(calls) == 2 else decode(context, batch)

def log_error_before(function):
    def call(context):
        if len(calls) == 2:
            libggml.ggml_log_internal(4, b"command buffer failed")
        return function(context)
    return call

llama_cpp.llama_decode = skip_second_decode
llama_cpp.llama_synchronize = log_error_before(llama_cpp.llama_synchronize)
llama_cpp.llama_get_logits = log_error_before(llama_cpp.llama_get_logits)
"""
FAIL_TWICE = """
import os, sys
if os.path.exists({marker!r}):
    os._exit(3)
open({marker!r}, "w").close()
{failure}
"""
REJECT_GPU = """
import ctypes, llama_cpp

load = llama_cpp.llama_model_load_from_file

def load_on_cpu(path, params):
    if params.n_gpu_layers or ctypes.c_void_p.from_address(params.devices).value:
        raise RuntimeError("GPU requested")
    return load(path, params)

llama_cpp.llama_model_load_from_file = load_on_cpu
"""
SERVE_IN_LOOP = """
import sys
from pathlib import Path
from lifemem_local.models.language_model import load_language_model
from lifemem_local.core.progress import Progress
from lifemem_local.inference.server import Server
from lifemem_local.config.settings import ModelSettings
from tests.inference.helpers import make_prompts, make_random_lora, predict_served

connections = []
sys.addaudithook(lambda event, _: event.startswith("socket.") and connections.append(event))
model = load_language_model(sys.argv[1], Progress())
server = Server(model, ModelSettings(), Path(sys.argv[2]), Progress())
prompts, lora = make_prompts(model), make_random_lora(model)
predict_served(server, prompts, lora)
print(connections, sorted({"llama_cpp", "torch"} & set(sys.modules)), flush=True)
while True:
    predict_served(server, prompts, lora)
"""


def suspend_worker():
    """Stopped, so that whatever comes next finds the parent waiting for a reply."""
    worker = list_workers()[-1]
    worker.suspend()
    return worker


def test_results_are_unchanged_after_a_crash_or_interrupt(get_model, start_server):
    model = get_model()
    server, prompts, lora = start_server(model), make_prompts(model), make_random_lora(model)
    expected = predict_served(server, prompts, lora)
    list_workers()[-1].kill()
    np.testing.assert_array_equal(predict_served(server, prompts, lora), expected)
    Timer(0.05, suspend_worker().kill).start()
    np.testing.assert_array_equal(predict_served(server, prompts, lora), expected)
    suspend_worker()
    Timer(0.2, os.kill, (os.getpid(), signal.SIGALRM)).start()
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        predict_served(server, prompts, make_random_lora(model, seed=1))
    signal.signal(signal.SIGALRM, previous)
    np.testing.assert_array_equal(predict_served(server, prompts, lora), expected)


def test_a_model_that_cannot_load_is_a_run_error(get_model, tmp_path, monkeypatch):
    monkeypatch.setenv("LIFEMEM_CACHE", str(tmp_path))
    model = get_model()
    with closing(Server(model, ModelSettings(quantization="F32"), tmp_path, Progress())) as server:
        file = server.ensure_base_file()
        file.write_bytes(file.read_bytes()[:-5000])
        with pytest.raises(RunError, match=r"stopped twice.*could not load"):
            predict_served(server, make_prompts(model))


@pytest.fixture
def patch_worker(tmp_path, monkeypatch):
    """Runs the given source in each new worker process, before it imports the package."""

    def install(source):
        (tmp_path / "sitecustomize.py").write_text(source)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    return install


def test_a_logged_decode_error_never_returns_stale_logits(get_model, start_server, patch_worker):
    patch_worker(FAIL_LIKE_METAL)
    model = get_model()
    server, prompts = start_server(model), make_prompts(model)[:1]
    first = predict_served(server, prompts, make_random_lora(model, seed=1))
    second_lora = make_random_lora(model, seed=2)
    second = predict_served(
        server, prompts, second_lora
    )  # Fails silently, then succeeds in a new worker.
    assert np.abs(second - first).max() > 0.01
    np.testing.assert_array_equal(second, predict_served(start_server(model), prompts, second_lora))


@pytest.mark.parametrize(
    ("failure", "expected", "blames_memory"),
    [
        ("os.write(2, b'root cause' + b'\\nconsequence' * 50); os._exit(1)", "root cause", False),
        ("os.kill(os.getpid(), 9)", "SIGKILL", True),
    ],
)
def test_the_first_error_is_reported(patch_worker, tmp_path, failure, expected, blames_memory):
    patch_worker(FAIL_TWICE.format(marker=str(tmp_path / "failed"), failure=failure))
    with pytest.raises(RunError, match=expected) as error:
        WorkerProcess({}, ()).call("get_system_info", dict)
    assert ("memory" in str(error.value)) == blames_memory


def test_gpu_false_gives_llama_cpp_no_device(get_model, start_server, patch_worker):
    model = get_model()
    prompts = make_prompts(model)
    expected = predict_served(start_server(model, gpu=False), prompts)
    patch_worker(REJECT_GPU)
    np.testing.assert_array_equal(predict_served(start_server(model, gpu=False), prompts), expected)
    with pytest.raises(RunError, match="GPU requested"):
        predict_served(start_server(model), prompts)


def test_close_releases_the_adapter_buffer(get_model, start_server):
    server = start_server(get_model())
    server.ensure_base_file()
    descriptor_count = psutil.Process().num_fds()
    predict_served(server, make_prompts(get_model()), make_random_lora(get_model()))
    server.close()
    assert psutil.Process().num_fds() <= descriptor_count


def test_garbage_collecting_a_server_stops_its_worker(get_model, tmp_path):
    server = Server(get_model(), ModelSettings(), tmp_path, Progress())
    before = set(psutil.Process().children())
    server.start()
    (worker,) = set(psutil.Process().children()) - before
    del server
    gc.collect()
    assert not worker.is_running()


def test_a_killed_parent_leaves_no_worker_or_respondent_data(get_model, tmp_path):
    directories = {name: tmp_path / name for name in ("run", "TMPDIR", "HOME", "LIFEMEM_CACHE")}
    for directory in directories.values():
        directory.mkdir()
    with subprocess.Popen(
        [sys.executable, "-c", SERVE_IN_LOOP, get_model().path, directories["run"]],
        stdout=subprocess.PIPE,
        cwd=Path(__file__).parents[2],
        env=os.environ | {name: str(directory) for name, directory in directories.items()},
    ) as parent:
        try:
            assert parent.stdout.readline().strip() == b"[] []"
            (worker,) = psutil.Process(parent.pid).children()
            if sys.platform == "linux":
                assert worker.rlimit(psutil.RLIMIT_CORE) == (0, 0)
        finally:
            parent.kill()
    with suppress(psutil.NoSuchProcess):
        deadline = time.monotonic() + 30
        while worker.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                worker.kill()
                pytest.fail("The worker outlived its parent.")
            time.sleep(0.02)
    left = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert left
    for file in left:
        assert file.is_relative_to(directories["LIFEMEM_CACHE"]) and file.name.startswith("Q8_0")
        assert b"lora_a" not in file.read_bytes()
