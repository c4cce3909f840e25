"""Cache keys, and random draws that are seeded by their purpose."""

import hashlib
import json
from collections.abc import Iterable
from enum import StrEnum, unique
from pathlib import PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]


@unique
class Purpose(StrEnum):
    """Seeds a random draw. Changing a value changes released results."""

    ADAPTER_INITIALIZATION = "adapter"
    ADAPTER_SKETCH = "sketch"
    ANSWER_SAMPLING = "sampled"
    BASIS_BATCHES = "plus batches"
    BASIS_SCALES = "scales"
    BOOTSTRAP_DRAW = "draw"
    BOOTSTRAP_WEIGHTS = "bootstrap"
    EVENT_CAP = "events_per_wave"
    EXAMPLE_SHUFFLE = "shuffle"
    HUMAN_FLOOR = "human floor"
    LANGUAGE_CHOICE = "multilingual"
    NEAR_COPY_SAMPLE = "near copies"
    PILOT_SAMPLE = "pilot"
    PROBE_SAMPLE = "probed"
    RANDOM_EVENTS = "random-event"
    READOUT_FOREST = "read-out forest"
    REPLAY = "replay"
    RESPONDENT_SAMPLE = "respondents"
    SILHOUETTE_SAMPLE = "silhouette"
    STATEMENT_SAMPLE = "sample statements"


def _serialize(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        content = hashlib.sha256(np.ascontiguousarray(value).data).hexdigest()
        return [value.dtype.str, value.shape, content]
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, PurePath):
        return str(value)
    # Never the field names themselves, so that renaming or adding a field changes no key.
    return value.to_record()


def compute_cache_key(*parts: Any) -> str:
    """Hash text, numbers, arrays, objects with `to_record`, and lists or dicts of them."""
    encoded = json.dumps(parts, default=_serialize, sort_keys=True).encode()
    return hashlib.sha256(encoded).hexdigest()[:32]


def create_rng(*seed_parts: Any) -> np.random.Generator:
    return np.random.default_rng(int(compute_cache_key(*seed_parts), 16))


def hash_texts(texts: Iterable[str]) -> Hashes:
    digests = b"".join(hashlib.blake2b(text.encode(), digest_size=8).digest() for text in texts)
    return np.frombuffer(digests, dtype="<u8")


def mix_hashes(hashes: Hashes, *seed_parts: Any) -> Hashes:
    """Derive independent hashes for `seed_parts`, with the SplitMix64 finaliser."""
    mixed = hashes ^ np.uint64(int(compute_cache_key(*seed_parts)[:16], 16))
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return mixed ^ (mixed >> np.uint64(31))


def hash_to_uniform(hashes: Hashes, *seed_parts: Any) -> NDArray[np.float64]:
    """Draw from [0, 1) for each hash, independently of the other hashes."""
    return (mix_hashes(hashes, *seed_parts) >> np.uint64(11)) / 2.0**53
