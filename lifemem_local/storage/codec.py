"""Encodes database values: records as JSON, and arrays as safetensors or as a dtype and bytes.

SQLite does not detect damage inside a value, so the decoders raise `apsw.CorruptError` for it.
"""

import json
import zlib
from collections.abc import Mapping
from typing import Any

import apsw
import numpy as np
import safetensors.numpy

Arrays = Mapping[str, np.ndarray]
_CHECKSUM_ARRAY = "__crc32__"  # Absent from rows written by 0.1.0.


def serialize_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def parse_json(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise apsw.CorruptError("a stored record is not valid JSON") from error


def encode_json(value: Any) -> np.ndarray:
    """Return `value` as a byte array, so that it can be saved among `Arrays`."""
    return np.frombuffer(serialize_json(value).encode(), dtype=np.uint8)


def decode_json(array: np.ndarray) -> Any:
    return parse_json(array.tobytes())


def serialize_column(column: np.ndarray) -> tuple[str, bytes]:
    return column.dtype.str, column.tobytes()


def serialize_arrays(arrays: Arrays) -> bytes:
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    checksum = np.array(_compute_checksum(contiguous), np.uint32)
    return safetensors.numpy.save(contiguous | {_CHECKSUM_ARRAY: checksum})


def parse_arrays(blob: bytes) -> Arrays:
    try:
        arrays = safetensors.numpy.load(blob)
    except safetensors.SafetensorError as error:
        raise apsw.CorruptError("a stored array has an invalid header") from error
    checksum = arrays.pop(_CHECKSUM_ARRAY, None)
    if checksum is not None and checksum != _compute_checksum(arrays):
        raise apsw.CorruptError("a stored array does not match its checksum")
    return arrays


def _compute_checksum(arrays: Arrays) -> int:
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].ravel().view(np.uint8), checksum)
    return checksum
