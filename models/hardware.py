"""Detects this computer's cores, memory and processor features, and chooses a training back end."""

import os
import platform
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import psutil
lazy from numpy._core._multiarray_umath import __cpu_features__ as cpu_features

MATRIX_FEATURES = ("AVX2", "AVX512F", "AVX512VNNI", "AVX512BF16", "ASIMD", "ASIMDDP", "SVE")
METAL_MEMORY_FRACTION = 2 / 3  # Of RAM: the assumed GPU limit where MLX cannot report it.

type BackendChoice = Literal["auto", "mlx", "torch"]


def get_thread_count() -> int:
    """Return OMP_NUM_THREADS, else the performance core count: one slow thread stalls the rest."""
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if requested.isdecimal() and int(requested):
        return int(requested)
    if sys.platform == "darwin":
        query = ["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]
        if output := subprocess.run(query, capture_output=True, check=False).stdout.strip():
            return int(output)
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    return min(cores, len(os.sched_getaffinity(0))) if sys.platform == "linux" else cores


def get_total_memory() -> int:
    """Return the RAM in bytes, or the container's limit if that is lower."""
    total, limit_file = psutil.virtual_memory().total, Path("/sys/fs/cgroup/memory.max")
    limit = limit_file.read_text().strip() if limit_file.exists() else "max"
    return min(total, int(limit)) if limit.isdecimal() else total


def get_gpu_memory_limit() -> int | None:
    """Return the bytes of unified memory that Metal may use. None except on Apple Silicon."""
    if not is_apple_silicon():
        return None
    device_info = import_mlx().device_info() if has_mlx() else {}
    default = METAL_MEMORY_FRACTION * get_total_memory()
    return int(device_info.get("max_recommended_working_set_size", default))


def get_processor_features() -> list[str]:
    """List the processor's instruction sets that affect the speed of matrix products."""
    return [name for name in MATRIX_FEATURES if cpu_features.get(name)]


def has_bfloat16() -> bool:
    """bfloat16 is much faster than float32 with native instructions, and slower without."""
    return "AVX512BF16" in get_processor_features()


def is_apple_silicon() -> bool:
    return sys.platform == "darwin" and platform.machine() == "arm64"


def has_mlx() -> bool:
    return bool(find_spec("mlx") and find_spec("mlx_lm"))


def import_mlx() -> Any:
    """Import `mlx.core`, after setting the variables that are read when Metal initialises."""
    # Without this, which llama.cpp also sets, macOS's GPU watchdog can abort a training step.
    os.environ.setdefault("AGX_RELAX_CDM_CTXSTORE_TIMEOUT", "1")
    os.environ.setdefault("MLX_ENABLE_TF32", "0")  # Keeps float32 products exact on an M5.
    import mlx.core

    return mlx.core


def choose_backend(choice: BackendChoice) -> Literal["mlx", "torch"]:
    if choice != "auto":
        return choice
    return "mlx" if is_apple_silicon() and has_mlx() else "torch"
