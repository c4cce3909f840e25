"""NumPy bindings for llama.cpp's C interface. Only the worker process imports this module."""

import ctypes
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import llama_cpp as llama
import numpy as np
from llama_cpp._ggml import libggml

MAX_BATCH_TOKENS = 512  # A batch larger than the context's n_batch aborts the process.
TARGET_BATCH_TOKENS = 112  # Above this, matrix products get no faster on a CPU.
GGML_LOG_LEVEL_ERROR = 4

_logged_errors: list[bytes] = []


@llama.llama_log_callback
def _log_error(level: int, text: bytes, _: Any) -> None:
    if level == GGML_LOG_LEVEL_ERROR:
        _logged_errors.append(text)
        sys.stderr.buffer.write(text)
        sys.stderr.flush()


llama.llama_log_set(_log_error, None)
llama.llama_backend_init()


def _check_result(result: Any, action: str) -> Any:
    if not result:  # A null pointer is falsy, but is not None.
        raise RuntimeError(f"llama.cpp could not {action}")
    return result


def _as_pointer(array: np.ndarray, element_type: Any) -> Any:
    return array.ctypes.data_as(ctypes.POINTER(element_type))


def get_system_info() -> str:
    """Return this build's devices and instruction sets, such as "CPU : AVX2 = 1 | ..."."""
    return llama.llama_print_system_info().decode()


def quantize_model(source: str, target: str, quantization: str, threads: int) -> None:
    params = llama.llama_model_quantize_default_params()
    params.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{quantization}")
    params.nthread = threads
    if llama.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(params)):
        raise RuntimeError(f"llama.cpp could not quantise the model to {quantization}")


class Model:
    def __init__(self, path: str, threads: int, gpu: bool = True) -> None:
        params = llama.llama_model_default_params()
        # LoRA on weights repacked for AMX has been reported to crash.
        params.use_extra_bufts = "AMX_INT8 = 1" not in get_system_info()
        self._no_devices = (ctypes.c_void_p * 1)()  # An empty, null-terminated list.
        if not gpu:  # With n_gpu_layers = 0 alone, large batches are still offloaded.
            params.n_gpu_layers, params.devices = 0, ctypes.addressof(self._no_devices)
        pointer = llama.llama_model_load_from_file(os.fsencode(path), params)
        self.pointer = _check_result(pointer, f"load {path}")
        self.threads = threads
        self.hidden_size: int = llama.llama_model_n_embd(self.pointer)
        self.is_hybrid: bool = llama.llama_model_is_hybrid(self.pointer)
        self._vocabulary = llama.llama_model_get_vocab(self.pointer)
        self.vocabulary_size: int = llama.llama_vocab_n_tokens(self._vocabulary)

    def is_end_token(self, token: int) -> bool:
        return llama.llama_vocab_is_eog(self._vocabulary, token)


@dataclass(frozen=True)
class Span:
    """Inputs that continue `sequence` from position `start`."""

    sequence: int
    start: int
    inputs: np.ndarray  # Token ids, or hidden states as [tokens, hidden_size].
    return_logits: bool = False  # For the last input.


def _split_batches(span_ends: Sequence[int]) -> Iterator[slice]:
    """End each batch with the first span that brings it to TARGET_BATCH_TOKENS.

    Each token's attention visits the cache cells of all sequences in its batch, so larger
    batches waste work.
    """
    start = 0
    for end in span_ends:
        while end - start >= TARGET_BATCH_TOKENS or start < end == span_ends[-1]:
            stop = min(end, start + MAX_BATCH_TOKENS)
            yield slice(start, stop)
            start = stop


class Context:
    """A KV cache of `max_tokens` cells, in which sequences can share a common prefix."""

    def __init__(
        self, model: Model, max_tokens: int, max_sequences: int, eval_callback: Any = None
    ) -> None:
        params = llama.llama_context_default_params()
        params.n_ctx, params.n_seq_max, params.kv_unified = max_tokens, max_sequences, True
        params.n_batch = params.n_ubatch = MAX_BATCH_TOKENS
        params.n_outputs_max = max_sequences
        params.n_threads = params.n_threads_batch = model.threads
        if eval_callback:
            params.cb_eval = eval_callback
        pointer = llama.llama_init_from_model(model.pointer, params)
        self._pointer = _check_result(pointer, f"create a context of {max_tokens} tokens")
        self._memory = llama.llama_get_memory(self._pointer)
        self.model, self.max_tokens, self.max_sequences = model, max_tokens, max_sequences

    def decode(self, spans: Sequence[Span]) -> np.ndarray:
        """Return one row of logits for each span that has `return_logits`."""
        lengths = [len(span.inputs) for span in spans]
        ends = np.cumsum(lengths)
        inputs = np.concatenate([span.inputs for span in spans])
        sequences = np.repeat([span.sequence for span in spans], lengths).astype(np.int32)
        offsets = np.array([span.start for span in spans]) - (ends - lengths)
        positions = (np.arange(len(inputs)) + np.repeat(offsets, lengths)).astype(np.int32)
        is_output = np.zeros(len(inputs), np.int8)
        is_output[ends - 1] = [span.return_logits for span in spans]
        return np.concatenate(
            [
                self._decode_batch(inputs[rows], sequences[rows], positions[rows], is_output[rows])
                for rows in _split_batches(ends.tolist())
            ]
        )

    def _decode_batch(
        self,
        inputs: np.ndarray,
        sequences: np.ndarray,
        positions: np.ndarray,
        is_output: np.ndarray,
    ) -> np.ndarray:
        # The batch holds raw pointers, so each array stays bound to a local name until decoded.
        batch = llama.llama_batch(n_tokens=len(inputs))
        sequence_counts = np.ones(len(inputs), np.int32)
        if inputs.ndim == 1:
            inputs = inputs.astype(np.int32)
            batch.token = _as_pointer(inputs, ctypes.c_int32)
        else:
            batch.embd = _as_pointer(inputs, ctypes.c_float)
            positions = np.tile(positions, 4)  # Qwen3.5 reads four position axes for a state.
        addresses = sequences.ctypes.data + 4 * np.arange(len(inputs), dtype=np.uintp)
        batch.seq_id = _as_pointer(addresses, ctypes.POINTER(ctypes.c_int32))
        batch.n_seq_id = _as_pointer(sequence_counts, ctypes.c_int32)
        batch.pos = _as_pointer(positions, ctypes.c_int32)
        batch.logits = _as_pointer(is_output, ctypes.c_int8)
        # A failed Metal command is only logged, when it is awaited: the status is 0, and the
        # logits buffer still holds the previous batch, which may be another respondent's.
        _logged_errors.clear()
        status = llama.llama_decode(self._pointer, batch)
        llama.llama_synchronize(self._pointer)
        logits = np.empty((int(is_output.sum()), self.model.vocabulary_size), np.float32)
        if len(logits) and not status:
            logits[:] = np.ctypeslib.as_array(llama.llama_get_logits(self._pointer), logits.shape)
        if status or _logged_errors:
            raise RuntimeError(f"llama.cpp could not decode a batch (status {status})")
        return logits

    @contextmanager
    def apply_adapter(self, path: str | None, scale: float) -> Iterator[None]:
        """Attach a LoRA. The KV cache is not cleared: the caller must drop what the LoRA wrote."""
        if path is None:
            yield
            return
        adapter = llama.llama_adapter_lora_init(self.model.pointer, os.fsencode(path))
        adapters = (llama.llama_adapter_lora_p_ctypes * 1)(
            _check_result(adapter, "load an adapter")
        )
        llama.llama_set_adapters_lora(self._pointer, adapters, 1, (ctypes.c_float * 1)(scale))
        try:
            yield
        finally:  # Detach first, or the next adapter may reuse the address and be taken for it.
            llama.llama_set_adapters_lora(self._pointer, None, 0, None)
            llama.llama_adapter_lora_free(adapter)

    def clear(self) -> None:
        llama.llama_memory_clear(self._memory, False)

    def copy_sequence(self, source: int, target: int) -> None:
        """Make `target` share the cache cells of `source`."""
        llama.llama_memory_seq_rm(self._memory, target, -1, -1)
        llama.llama_memory_seq_cp(self._memory, source, target, -1, -1)

    def truncate_sequence(self, sequence: int, length: int) -> None:
        """Not supported by hybrid models, whose recurrent state cannot be rolled back."""
        llama.llama_memory_seq_rm(self._memory, sequence, length, -1)

    def save_sequence(self, sequence: int) -> np.ndarray:
        state = np.empty(llama.llama_state_seq_get_size(self._pointer, sequence), np.uint8)
        target = _as_pointer(state, ctypes.c_uint8)
        byte_count = llama.llama_state_seq_get_data(self._pointer, target, len(state), sequence)
        _check_result(byte_count, "save a sequence")
        return state

    def restore_sequence(self, sequence: int, state: np.ndarray) -> None:
        source = _as_pointer(state, ctypes.c_uint8)
        byte_count = llama.llama_state_seq_set_data(self._pointer, source, len(state), sequence)
        _check_result(byte_count, "restore a sequence")


def create_layer_callback(
    layer: int, hidden_size: int, on_output: Callable[[np.ndarray], None]
) -> Any:
    """Create an `eval_callback` that passes each batch's output of `layer` to `on_output`."""
    tensor_name = f"l_out-{layer}".encode()
    get_name, get_byte_count = libggml.ggml_get_name, libggml.ggml_nbytes
    get_name.restype, get_byte_count.restype = ctypes.c_char_p, ctypes.c_size_t

    def observe_tensor(address: int, is_query: bool, _: Any) -> bool:
        tensor = ctypes.c_void_p(address)
        if is_query:  # ggml first asks whether to observe the tensor.
            return get_name(tensor) == tensor_name
        states = np.empty(get_byte_count(tensor) // 4, np.float32)
        byte_range = ctypes.c_size_t(0), ctypes.c_size_t(states.nbytes)
        libggml.ggml_backend_tensor_get(tensor, _as_pointer(states, ctypes.c_float), *byte_range)
        on_output(states.reshape(-1, hidden_size))
        return True

    return llama.ggml_backend_sched_eval_callback(observe_tensor)
