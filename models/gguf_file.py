"""Reads and writes GGUF files, one tensor in memory at a time."""

import math
import mmap
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
from gguf import (
    GGML_QUANT_SIZES,
    GGMLQuantizationType,
    GGUFValueType,
    GGUFWriter,
    quant_shape_to_byte_shape,
)

from lifemem_local.core.errors import UserError

_STRUCT_CODES = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))  # By GGUFValueType.
_FLOAT_DTYPES = {"F32": np.float32, "F16": np.float16}  # Other types are loaded as bytes.


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    load: Callable[[], np.ndarray]
    kind: str = "F32"  # A GGML type, which `load` returns the bytes of.

    @classmethod
    def of(cls, array: np.ndarray, kind: str = "F32") -> Tensor:
        return cls(array.shape, lambda: array, kind)


def write_gguf(
    path: Path,
    architecture: str,
    metadata: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    advance: Callable[[int], None] = lambda steps: None,
) -> None:
    """Integers in `metadata` are written as uint32, alone or in a tuple, and as int32 in a list."""
    writer = GGUFWriter(path, architecture)
    for key, value in metadata.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif type(value) is int:
            writer.add_uint32(key, value)
        elif isinstance(value, tuple):
            writer.add_key_value(key, value, GGUFValueType.ARRAY, GGUFValueType.UINT32)
        else:
            writer.add_key_value(key, value, GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        kind = GGMLQuantizationType[tensor.kind]
        block, block_bytes = GGML_QUANT_SIZES[kind]
        size = int(np.prod(tensor.shape)) // block * block_bytes
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), size, raw_dtype=kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        # GGUFWriter.write_tensor_data uses ndarray.tofile, which loses the error of a full disk.
        file = cast(list[Any], writer.fout)[0]
        for tensor in tensors.values():
            writer.write_padding(file, file.tell())
            file.write(np.ascontiguousarray(tensor.load()).view(np.uint8).data)
            advance(1)
        writer.write_padding(file, file.tell())
    finally:
        writer.close()


def read_gguf(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the metadata and the memory-mapped tensors.

    `gguf.GGUFReader` creates arrays for each token of a vocabulary, which takes several seconds.
    """
    try:
        with path.open("rb") as file:
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return _parse_gguf(content)
    except (OSError, IndexError, ValueError, KeyError, OverflowError, struct.error) as error:
        raise UserError(f"{path} is not a whole GGUF file ({error}).") from error


def _parse_gguf(content: mmap.mmap) -> tuple[dict[str, Any], dict[str, Tensor]]:
    def unpack(layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", content.read(struct.calcsize(f"<{layout}")))

    def read_string() -> str:
        (length,) = struct.unpack("<Q", content.read(8))
        return content.read(length).decode()

    def read_values(value_type: int, count: int) -> list[Any]:
        if value_type == GGUFValueType.STRING:
            return [read_string() for _ in range(count)]
        if value_type == GGUFValueType.ARRAY:
            return [read_values(*unpack("IQ")) for _ in range(count)]
        return list(unpack(f"{count}{_STRUCT_CODES[value_type]}"))

    magic, version, tensor_count, key_count = unpack("4sIQQ")
    if magic != b"GGUF" or version not in (2, 3):
        raise ValueError("its header is not that of GGUF version 2 or 3")
    metadata = {read_string(): read_values(unpack("I")[0], 1)[0] for _ in range(key_count)}
    entries: list[tuple[Any, ...]] = [
        (read_string(), unpack(f"{unpack('I')[0]}Q")[::-1], *unpack("IQ"))
        for _ in range(tensor_count)
    ]
    data_offset = content.tell() + -content.tell() % (metadata.get("general.alignment") or 32)
    tensors = {}
    for name, shape, type_id, offset in entries:
        ggml_type = GGMLQuantizationType(type_id)
        byte_shape = quant_shape_to_byte_shape(shape, ggml_type)
        data = np.frombuffer(content, np.uint8, math.prod(byte_shape), data_offset + offset)
        data = data.reshape(byte_shape).view(_FLOAT_DTYPES.get(ggml_type.name, np.uint8))
        tensors[name] = Tensor(shape, data.view, ggml_type.name)
    return metadata, tensors
