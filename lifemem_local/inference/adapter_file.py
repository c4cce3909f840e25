"""LoRA adapters as GGUF files: stored on disk, or passed to the worker process."""

import os
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFReader

from lifemem_local.core.errors import UserError
from lifemem_local.core.files import write_atomically
from lifemem_local.core.types import Floats, Lora
from lifemem_local.models.gguf_file import Tensor, read_gguf, write_gguf
from lifemem_local.models.language_model import LanguageModel
from lifemem_local.models.tensor_layout import (
    from_gguf_layout,
    get_gguf_names,
    renumber_layer,
    to_gguf_layout,
)
from lifemem_local.prompts import ChatTokenizer

LORA_METADATA = {"general.type": "adapter", "adapter.type": "lora"}
_ALPHA_KEY = "adapter.lora.alpha"
_INVOCATION_KEY = "adapter.alora.invocation_tokens"
_BASE_HASH_KEY = "lifemem.base_identity"  # llama.cpp itself checks only that the shapes fit.
# A CRC-32 of every other byte of the file. Adapters written by 0.1.0 do not have one.
_CHECKSUM_KEY = "lifemem.crc32"
_ZEROED_SECTOR = bytes(512)
# llama.cpp's fast matrix product needs whole vector registers, so the rank is padded with zeros.
RANK_MULTIPLE = 16


class AdapterBuffer:
    """A memory-mapped GGUF file that each adapter overwrites in place.

    The file is in the run directory. On POSIX it is unlinked at once, so that even a killed
    process leaves no respondent's data behind.
    """

    def __init__(self, model: LanguageModel, directory: Path) -> None:
        self._model = model
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._views: dict[str, np.ndarray] = {}
        self._descriptor, name = tempfile.mkstemp(".partial", "serving-", directory)
        self.path = Path(name)
        self.descriptors: tuple[int, ...] = ()  # For the worker to inherit.
        if os.name == "posix":
            self.path.unlink()
            self.path = Path(f"/dev/fd/{self._descriptor}")
            self.descriptors = (self._descriptor,)

    def write(self, lora: Lora, first_layer: int) -> None:
        """Write `lora` for a model whose layer 0 is `first_layer`."""
        matrices = {
            renumber_layer(name, first_layer): matrix
            for name, matrix in _iterate_gguf_matrices(lora, self._model)
        }
        shapes = {name: matrix.shape for name, matrix in matrices.items()}
        if shapes != self._shapes:
            self._allocate(shapes)
        for name, matrix in matrices.items():
            self._views[name][: matrix.shape[0], : matrix.shape[1]] = matrix
        self._rewind()

    def close(self) -> None:
        self._views = {}
        os.close(self._descriptor)
        if not self.descriptors:
            self.path.unlink()

    def _allocate(self, shapes: dict[str, tuple[int, ...]]) -> None:
        self._shapes, self._views = {}, {}
        zeros = {}
        for name, shape in shapes.items():
            padded, axis = list(shape), int(name.endswith("lora_b"))
            padded[axis] += -padded[axis] % RANK_MULTIPLE
            zeros[name] = Tensor.of(np.zeros(padded, np.float32))
        self._rewind()
        write_gguf(self.path, self._model.architecture, LORA_METADATA, zeros)
        mapped = GGUFReader(self.path, "r+").tensors
        self._shapes = shapes
        self._views = {tensor.name: np.asarray(tensor.data) for tensor in mapped}

    def _rewind(self) -> None:
        """On macOS, a process that opens /dev/fd/N shares this file offset."""
        os.lseek(self._descriptor, 0, os.SEEK_SET)


def get_lora_rank(lora: Lora) -> int:
    ranks = {len(a) for a in lora.a.values()}
    if len(ranks) != 1:
        raise ValueError(f"An adapter has one rank, not {sorted(ranks)}.")
    return ranks.pop()


def _iterate_gguf_matrices(lora: Lora, model: LanguageModel) -> Iterator[tuple[str, Floats]]:
    """Yield each A and B matrix with llama.cpp's name and layout."""
    for module in sorted(lora.a):
        weight = f"{module}.weight"
        if weight not in get_gguf_names(model) or "linear_attn" in weight:
            raise ValueError(f"{module} cannot be adapted.")
        yield f"{get_gguf_names(model)[weight]}.lora_a", lora.a[module]
        yield (
            f"{get_gguf_names(model)[weight]}.lora_b",
            to_gguf_layout(weight, lora.b[module], model),
        )


def write_adapter(lora: Lora, model: LanguageModel, path: Path) -> None:
    metadata: dict[str, Any] = LORA_METADATA | {
        _CHECKSUM_KEY: 0,
        _BASE_HASH_KEY: model.content_hash,
    }
    metadata[_ALPHA_KEY] = float(lora.scale * get_lora_rank(lora))
    if lora.answer_only:
        metadata[_INVOCATION_KEY] = (ChatTokenizer(model).last_prompt_token,)
    tensors = {
        name: Tensor.of(matrix.astype(np.float16), "F16")
        for name, matrix in _iterate_gguf_matrices(lora, model)
    }
    with write_atomically(path) as temporary_path:
        write_gguf(temporary_path, model.architecture, metadata, tensors)
        temporary_path.write_bytes(_fill_checksum(temporary_path.read_bytes()))


def _fill_checksum(content: bytes) -> bytes:
    """Return an adapter file's `content` with the value of its checksum key recomputed."""
    start = content.index(_CHECKSUM_KEY.encode()) + len(_CHECKSUM_KEY) + 4  # After the type tag.
    head, tail = content[:start], content[start + 4 :]
    return head + zlib.crc32(tail, zlib.crc32(head)).to_bytes(4, "little") + tail


def is_adapter_intact(path: Path) -> bool:
    """Return whether the adapter at `path` exists and is neither truncated nor altered.

    A file with no checksum must parse and have no zeroed sector, which trained weights never have.
    """
    if not path.is_file():
        return False
    content = path.read_bytes()
    if _CHECKSUM_KEY.encode() in content:
        return content == _fill_checksum(content)
    try:
        read_gguf(path)
    except UserError:
        return False
    return _ZEROED_SECTOR not in content


def read_adapter(path: Path, model: LanguageModel) -> Lora:
    metadata, tensors = read_gguf(path)
    if metadata.get(_BASE_HASH_KEY) != model.content_hash:
        raise UserError(
            f'{path} was not trained on the model "{model.name}" as it is now. Set model.name to '
            "the model that it was trained on, or train it again."
        )
    a, b = {}, {}
    for weight, gguf_name in get_gguf_names(model).items():
        if f"{gguf_name}.lora_a" in tensors:
            module = weight.removesuffix(".weight")
            a[module] = np.array(tensors[f"{gguf_name}.lora_a"].load(), np.float32)
            stored = np.array(tensors[f"{gguf_name}.lora_b"].load(), np.float32)
            b[module] = from_gguf_layout(weight, stored, model)
    rank = len(next(iter(a.values())))
    return Lora(a, b, metadata[_ALPHA_KEY] / rank, answer_only=_INVOCATION_KEY in metadata)
