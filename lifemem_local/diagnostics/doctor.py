"""`doctor`: checks this computer and a run directory, and gives a fix for each problem."""

import os
import platform
import re
import shlex
import shutil
import sys
from collections.abc import Iterator
from contextlib import closing
from importlib import metadata
from pathlib import Path

import apsw
import sqlite_vec

from lifemem_local.config.settings import Settings
from lifemem_local.core.errors import RunError, UserError, translate_storage_errors
from lifemem_local.core.formatting import format_bytes
from lifemem_local.core.progress import Progress
from lifemem_local.diagnostics.result import DiagnosticResult as Result
from lifemem_local.inference.adapter_file import is_adapter_intact
from lifemem_local.inference.process import WorkerProcess
from lifemem_local.methods.registry import list_hub_models
from lifemem_local.models import costs, hardware
from lifemem_local.models.cache import get_cache_directory
from lifemem_local.models.catalogue import get_parameter_count
from lifemem_local.models.download import find_model_path
from lifemem_local.models.hardware import choose_backend
from lifemem_local.storage import runs
from lifemem_local.storage.database import Store
from lifemem_local.storage.panels import load_custom_profiles
from lifemem_local.storage.run_directory import DATABASE, is_locked, open_store
from lifemem_local.version import VERSION
lazy from lifemem_local.diagnostics.self_test import run_self_test

MIN_FREE_BYTES = 1e9
REBUILD_FIX = "Run `pip install --force-reinstall --no-deps --no-cache-dir llama-cpp-python`."
ADAPTER_FIX = "`lifemem run` or `train` retrains it, and `prune` deletes it if it is unused."
# llama.cpp's name for each processor feature.
LLAMA_FEATURES = {"AVX2": "AVX2", "AVX512BF16": "AVX512_BF16", "ASIMD": "NEON"}


def run_diagnostics(
    run_directory: Path | None = None, self_test: bool = False, progress: Progress | None = None
) -> list[Result]:
    """Check under the settings of `run_directory`, or the defaults. Only `self_test` downloads."""
    settings, run_results = _check_run(run_directory) if run_directory else (Settings(), [])
    results = [
        *_check_computer(),
        _check_trainer(settings),
        *_catch_errors("Serving", _check_inference()),
        Result("Store", f"SQLite {apsw.sqlite_lib_version()}, sqlite-vec {sqlite_vec.__version__}"),
        *_catch_errors("Model", _check_models(settings)),
        _check_disk("Disk for models", get_cache_directory("converted")),
        *run_results,
    ]
    if self_test:
        results += _catch_errors("Self-test", run_self_test(settings.model, progress or Progress()))
    return results


def _catch_errors(topic: str, results: Iterator[Result]) -> Iterator[Result]:
    """Report a check's error as a failed result, so that the other checks still run."""
    try:
        yield from results
    except (UserError, RunError) as error:
        yield Result(topic, "not ready", str(error))


def _check_computer() -> Iterator[Result]:
    yield Result("lifemem", f"{VERSION}, Python {platform.python_version()}, {platform.platform()}")
    features = ", ".join(hardware.get_processor_features()) or "no wide vector instructions"
    processor = f"{platform.machine()}, {features}; threads: {hardware.get_thread_count()}"
    yield Result("Processor", processor).require(
        platform.machine() != "x86_64" or "ARM64" not in platform.version(),
        "This Python is for Intel and runs emulated. Install lifemem with an arm64 Python.",
    )
    yield Result("Memory", format_bytes(hardware.get_total_memory()))


def _describe_package(name: str) -> str:
    """Return the package's name and version, or "" if it is not installed."""
    return next((f"{name} {package.version}" for package in metadata.distributions(name=name)), "")


def _check_trainer(settings: Settings) -> Result:
    uses_mlx = choose_backend(settings.model.backend) == "mlx"
    packages = ("mlx", "mlx-lm") if uses_mlx else ("torch",)
    if missing := [package for package in packages if not _describe_package(package)]:
        return Result("Training", "not installed", f"Run `pip install {' '.join(missing)}`.")
    is_apple_silicon = sys.platform == "darwin" and platform.machine() == "arm64"
    return Result("Training", ", ".join(map(_describe_package, packages))).require(
        uses_mlx or not is_apple_silicon or settings.model.backend != "auto",
        "MLX would train on this Mac's GPU. Run `pip install mlx mlx-lm`.",
    )


def _check_inference() -> Iterator[Result]:
    worker = WorkerProcess({}, ())
    try:
        system_info = worker.call("get_system_info", dict)
    except RunError:
        yield Result("Serving", f"llama.cpp does not load ({worker.last_error})", REBUILD_FIX)
        return
    finally:
        worker.stop()
    devices = ", ".join(re.findall(r"(\w+) :", system_info))
    unused_features = ", ".join(
        feature
        for feature in hardware.get_processor_features()
        if feature in LLAMA_FEATURES and f"{LLAMA_FEATURES[feature]} = 1" not in system_info
    )
    yield Result("Serving", f"{_describe_package('llama-cpp-python')} on {devices}").require(
        not unused_features, f"It was built without {unused_features}, so it is slow. {REBUILD_FIX}"
    )


def _check_models(settings: Settings) -> Iterator[Result]:
    for name in dict.fromkeys([settings.model.name, *list_hub_models(settings)]):
        if find_model_path(name):
            yield Result("Model", f"{name} is installed")
        else:
            fix = f"Run `lifemem models download {name}`, or `lifemem models unpack DIR`."
            yield Result("Model", f"{name} is missing", fix)
    if parameter_count := get_parameter_count(settings.model.name):
        helper_bytes = costs.estimate_default_helper_bytes(settings)
        costs.check_memory_requirements(settings.model, True, helper_bytes)
        byte_count = costs.estimate_memory_bytes(
            parameter_count, settings.model, True, helper_bytes
        )
        yield Result("Memory to train", f"at least {format_bytes(byte_count)}")


def _check_disk(topic: str, directory: Path) -> Result:
    existing = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    free_bytes = shutil.disk_usage(existing).free
    return (
        Result(topic, f"{format_bytes(free_bytes)} free at {directory}")
        .require(free_bytes > MIN_FREE_BYTES, "Free some space.")
        .require(os.access(existing, os.W_OK), f"Make {existing} writable.")
    )


def _check_run(directory: Path) -> tuple[Settings, list[Result]]:
    """Return the run's settings and its checks. Raise `UserError` if there is no database."""
    settings, database = Settings(), directory / DATABASE
    try:
        with translate_storage_errors(database), closing(open_store(directory)) as store:
            store.check_integrity()
            settings = runs.load_stored_settings(store)
            results = list(_catch_errors("Run", _check_stored_results(store)))
    except (UserError, RunError) as error:
        if not database.exists():
            raise
        results = [Result("Run", f"{database} cannot be read", str(error))]
    if is_locked(directory):
        results.append(Result("Run", "another lifemem is working in it now"))
    mode = database.stat().st_mode & 0o777
    privacy = Result("Privacy", f"the mode of {database} is {mode:o}").require(
        os.name != "posix" or not (mode & 0o077 and directory.stat().st_mode & 0o077),
        f"Other users can open it. Run `chmod 600 {shlex.quote(str(database))}`.",
    )
    results += [*_check_adapters(directory), privacy, _check_disk("Disk for the run", directory)]
    return settings, results


def _check_stored_results(store: Store) -> Iterator[Result]:
    runs.check_run_finished(store)
    has_run = runs.has_run(store)
    if not has_run and store.path.with_name("sweep.csv").exists():
        yield Result("Run", "a finished sweep")
    elif not has_run and load_custom_profiles(store):
        yield Result("Run", "custom agents, with no survey")
    else:
        methods = runs.load_results(store, runs.load_run(store)).methods
        yield Result("Run", f"finished: {', '.join(methods)}")


def _check_adapters(directory: Path) -> Iterator[Result]:
    paths = sorted(directory.glob("adapters/*.gguf"))
    for path in paths:
        if not is_adapter_intact(path):
            yield Result("Adapters", f"{path} is damaged", ADAPTER_FIX)
    if paths:
        total_bytes = sum(path.stat().st_size for path in paths)
        yield Result("Adapters", f"{len(paths):,} in {format_bytes(total_bytes)}")
