"""Paths of test data. Real surveys are kept beside the repository, and tests skip without them."""

from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"
AWKWARD_DIRECTORY = Path(__file__).resolve().parent / "data" / "awkward"
EXPORTS_DIRECTORY = AWKWARD_DIRECTORY.with_name("exports")


def shared(relative):
    path = SHARED / relative
    if not path.exists():
        pytest.skip(f"needs {relative} in a folder named shared beside the repository")
    return path
