from dataclasses import dataclass

import pytest

from lifemem_local.core.hashing import Purpose, compute_cache_key, create_rng
from lifemem_local.core.types import Option, Question


def test_keys_and_draws_equal_the_released_ones():
    question = Question("q", "Topic", "Text?", "nominal", (Option("1", "Yes"),))
    assert compute_cache_key(question) == "98b8839cb9917c8b050f9c48cef73cd8"
    assert create_rng(Purpose.REPLAY, 42).integers(10**9) == 294506848


def test_dataclass_without_explicit_record_is_not_hashed():
    @dataclass
    class Point:
        x: int

    with pytest.raises(AttributeError, match="to_record"):
        compute_cache_key(Point(1))
