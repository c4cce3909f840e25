import pytest

from tests.methods.panels import open_runtime


@pytest.fixture
def runtime(tmp_path):
    with open_runtime(tmp_path / "study.db") as runtime:
        yield runtime
