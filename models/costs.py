"""The cost model: time and memory for inference and training, estimated with no model loaded."""

import timeit
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

from lifemem_local.config.settings import ModelSettings, Settings
from lifemem_local.core.errors import UserError
from lifemem_local.core.formatting import format_bytes
from lifemem_local.models import hardware
from lifemem_local.models.catalogue import (
    CATALOGUE,
    RECOMMENDED_MODELS,
    CatalogueEntry,
    get_parameter_count,
)
from lifemem_local.models.download import find_model_path, is_gguf_name
lazy from lifemem_local.models.weights import count_stored_parameters

BYTES_PER_PARAMETER = {"Q4_0": 0.57, "Q4_K_M": 0.62, "Q8_0": 1.07, "BF16": 2, "F16": 2, "F32": 4}
KV_CACHE_BYTES_PER_PARAMETER = 0.1  # Includes llama.cpp's compute buffers.
LIBRARY_BYTES = 0.5e9
MAX_ACTIVATION_BYTES = 2**31  # Of one forward and backward pass.
MLX_CACHE_BYTES = 2**29  # Freed buffers that MLX may keep for reuse.
SUGGESTION_MEMORY_FRACTION = 0.8  # A suggested model leaves the rest of the limit free.
# The default helper models' sizes, assumed for any that is not yet downloaded.
ENCODER_PARAMETERS, ENTAILMENT_PARAMETERS = 23e6, 184e6

# Parameters times prompt tokens that one core processes per second, measured on SmolLM2-135M.
PREFILL_RATE = {"Q8_0": 5.5e10, "BF16": 9e10}
UNSHARED_TOKEN_FRACTION = 0.6  # Training tokens left after common prefixes are merged.
FLOPS_UTILIZATION = 0.5  # Of the measured matrix rate, once smaller operations are counted.
BFLOAT16_SPEEDUP = 3  # Over float32, with native instructions.


@cache
def measure_flops() -> float:
    """Measure the CPU's matrix product rate, in about 50 ms. A GPU is assumed to match it.

    One core is timed, in short runs, because on a busy computer threads wait for each other.
    """
    inputs, weights = np.ones((256, 512), np.float32), np.ones((512, 512), np.float32)
    blas = ThreadpoolController().select(user_api="blas")
    with blas.limit(limits=1):
        seconds = min(timeit.repeat(lambda: inputs @ weights, number=1, repeat=25))
    cores = hardware.get_thread_count() if len(blas) else 1  # Accelerate cannot be limited to one.
    speedup = BFLOAT16_SPEEDUP if hardware.has_bfloat16() else 1
    return 2 * len(inputs) * weights.size / seconds * cores * speedup


def estimate_pass_seconds(tokens: float, parameters: float) -> float:
    """Estimate a forward and backward pass of `tokens` through `parameters` frozen weights."""
    return 4 * tokens * parameters / (FLOPS_UTILIZATION * measure_flops())


def estimate_training_seconds(tokens: float, parameters: float) -> float:
    """Estimate personal adapter training. `tokens` is summed over all examples and epochs."""
    return estimate_pass_seconds(tokens * UNSHARED_TOKEN_FRACTION, parameters)


def estimate_inference_seconds(
    parameters: float, tokens: float, quantization: str = "Q8_0"
) -> float:
    """Estimate llama.cpp's prompt processing on the CPU. A GPU is faster."""
    uses_bfloat16 = quantization == "BF16" or should_dequantize(parameters, quantization)
    rate = PREFILL_RATE["BF16" if uses_bfloat16 and hardware.has_bfloat16() else "Q8_0"]
    return parameters * tokens / rate / hardware.get_thread_count()


def should_dequantize(parameters: float, quantization: str) -> bool:
    """Whether to serve Q8_0 values as bfloat16, which is faster if the CPU supports it."""
    fits = 2 * parameters < hardware.get_total_memory() / 4
    return quantization == "Q8_0" and hardware.has_bfloat16() and fits


def choose_weight_bits(parameters: float, backend: hardware.BackendChoice) -> int:
    """Return the frozen weights' precision. MLX quantises them to fit in a third of RAM."""
    if hardware.choose_backend(backend) == "torch":
        return 16 if hardware.has_bfloat16() else 32
    budget = hardware.get_total_memory() / 3
    return next((bits for bits in (16, 8) if parameters * bits / 8 <= budget), 4)


def estimate_training_bytes(parameters: float, backend: hardware.BackendChoice) -> float:
    bits = choose_weight_bits(parameters, backend)
    scale_bits = 0.5 if bits < 16 else 0
    working_bytes = min(MAX_ACTIVATION_BYTES, 8 * parameters)
    if hardware.choose_backend(backend) == "mlx":
        working_bytes += MLX_CACHE_BYTES
    return parameters * (bits + scale_bits) / 8 + working_bytes


def estimate_serving_bytes(parameters: float, model: ModelSettings) -> float:
    served_type = "BF16" if should_dequantize(parameters, model.quantization) else None
    weight_bytes = BYTES_PER_PARAMETER[served_type or model.quantization] * parameters
    if is_gguf_name(model.name) and (path := find_model_path(model.name)):  # Not requantized.
        weight_bytes = path.stat().st_size
    return weight_bytes + KV_CACHE_BYTES_PER_PARAMETER * parameters


def estimate_helper_bytes(encoders: Sequence[str], entailment: str = "") -> float:
    """Estimate the memory of the named encoders and entailment model, which run on the CPU."""

    def count_parameters(name: str, default: float) -> float:
        path = find_model_path(name)
        return count_stored_parameters(path) if path and path.is_dir() else default

    total = sum(4 * count_parameters(name, ENCODER_PARAMETERS) for name in set(encoders))
    if entailment:
        item_size = 2 if hardware.has_bfloat16() else 4
        total += item_size * count_parameters(entailment, ENTAILMENT_PARAMETERS)
    return total


def estimate_default_helper_bytes(settings: Settings) -> float:
    """Estimate the helper models of `lifemem-plus`, the default method."""
    return estimate_helper_bytes([settings.memory.encoder], settings.plus.entailment)


def estimate_memory_bytes(
    parameters: float, model: ModelSettings, trains: bool, helper_bytes: float = 0
) -> float:
    """Estimate a run's peak. The served, trained and helper models are all loaded at once."""
    training_bytes = estimate_training_bytes(parameters, model.backend) if trains else 0
    return LIBRARY_BYTES + helper_bytes + estimate_serving_bytes(parameters, model) + training_bytes


def check_memory_requirements(model: ModelSettings, trains: bool, helper_bytes: float = 0) -> None:
    """Raise `UserError` if a run cannot fit, naming the largest catalogue model that would."""
    parameters = get_parameter_count(model.name)
    if parameters is None:
        return
    shortage = _describe_shortage(parameters, model, trains, helper_bytes)
    if shortage is None:
        return
    remedy = "Use a computer with more memory"
    for entry in CATALOGUE:  # In order of size.
        candidate = replace(model, name=entry.name)
        if not _describe_shortage(
            entry.parameters, candidate, trains, helper_bytes, SUGGESTION_MEMORY_FRACTION
        ):
            remedy = f'Set model.name = "{entry.name}", which fits'
    action = "Training and serving" if trains else "Serving"
    raise UserError(f'{action} the model "{model.name}" needs at least {shortage}. {remedy}.')


def recommend_model(trains: bool = True) -> CatalogueEntry:
    """Return the largest recommended model that fits in memory, or else the smallest."""
    helper_bytes = estimate_default_helper_bytes(Settings())
    for entry in reversed(RECOMMENDED_MODELS):
        if not _describe_shortage(
            entry.parameters, ModelSettings(entry.name), trains, helper_bytes
        ):
            return entry
    return RECOMMENDED_MODELS[0]


def describe_recommendation(entry: CatalogueEntry) -> list[str]:
    """Describe, in sentences, what the recommended model `entry` costs and what it cannot do."""
    smallest, largest = RECOMMENDED_MODELS[0], RECOMMENDED_MODELS[-1]
    helper_bytes = estimate_default_helper_bytes(Settings())
    memory = estimate_memory_bytes(entry.parameters, ModelSettings(entry.name), True, helper_bytes)
    download_size = format_bytes(BYTES_PER_PARAMETER["BF16"] * entry.parameters)
    sentences = [f"It is a {download_size} download, and needs {format_bytes(memory)} of memory."]
    if entry != smallest:
        ratio = entry.parameters / smallest.parameters
        sentences.append(f"{smallest.name} is up to {ratio:.0f} times as fast, for a trial run.")
    if entry != largest:
        sentences.append(f"It often misreads a person's events, but {largest.name} does not fit.")
    return sentences


def _describe_shortage(
    parameters: float, model: ModelSettings, trains: bool, helper_bytes: float, fraction: float = 1
) -> str | None:
    """Describe the first memory limit that the run exceeds `fraction` of, if any."""
    required = estimate_memory_bytes(parameters, model, trains, helper_bytes)
    if required > fraction * (limit := hardware.get_total_memory()):
        return f"{format_bytes(required)} of memory, and this computer has {format_bytes(limit)}"
    if model.gpu and (gpu_limit := hardware.get_gpu_memory_limit()):
        required = estimate_serving_bytes(parameters, model)
        if trains and hardware.choose_backend(model.backend) == "mlx":
            required += estimate_training_bytes(parameters, model.backend)
        if required > fraction * gpu_limit:
            return (
                f"{format_bytes(required)} of GPU memory, and macOS allows "
                f"{format_bytes(gpu_limit)} (model.gpu = false avoids this limit)"
            )
    return None
