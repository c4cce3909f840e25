import stat

import pytest

from lifemem_local.core.files import get_temporary_path, write_atomically


def write_text(path, text):
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text)


def test_users_partial_file_is_kept(tmp_path):
    (tmp_path / "pilot.csv.partial").write_text("user data")
    write_text(tmp_path / "pilot.csv", "new")
    assert (tmp_path / "pilot.csv.partial").read_text() == "user data"


def test_stale_temporary_file_does_not_set_the_mode(tmp_path):
    path = tmp_path / "pilot.csv"
    get_temporary_path(path).write_text("stale")
    get_temporary_path(path).chmod(0o644)
    write_text(path, "new")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("mode", [0o664, 0o400])
def test_replaced_file_keeps_its_mode(tmp_path, mode):
    path = tmp_path / "wording.csv"
    path.write_text("old")
    path.chmod(mode)
    write_text(path, "new")
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("new", mode)
