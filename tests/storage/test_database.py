from contextlib import closing

import apsw
import numpy as np
import pytest

from lifemem_local import Study, UserError
from lifemem_local.core.hashing import compute_cache_key
from lifemem_local.storage import schema
from lifemem_local.storage.database import Store
from lifemem_local.storage.panels import load_panel, save_panel
from lifemem_local.survey.panel.loading import read_panel


def test_panel_round_trip(study, tmp_path):
    panel = read_panel(Study(study, changes={"data.weight": "income"}).settings)
    with closing(Store(tmp_path / "study.db")) as store:
        save_panel(store, panel)
        assert compute_cache_key(vars(load_panel(store))) == compute_cache_key(vars(panel))


def test_migration_preserves_data(tmp_path, monkeypatch):
    with closing(Store(tmp_path / "study.db")) as store:
        store.save("key", "kind", {"values": np.arange(3)}, ["someone"])
    later = schema.MIGRATIONS | {"later": "CREATE TABLE later (a)"}
    with monkeypatch.context() as patch:
        patch.setattr(schema, "MIGRATIONS", later)
        with closing(Store(tmp_path / "study.db")) as store:
            assert store.connection.pragma("user_version") == len(later)
            assert store.load("key")["values"].tolist() == [0, 1, 2]
    with pytest.raises(UserError, match="Upgrade"):
        Store(tmp_path / "study.db")


def test_released_migrations_never_change():
    assert (
        compute_cache_key(list(schema.MIGRATIONS.items())[:1]) == "37505eaa07ee29d0c5d9e51120b3258b"
    )


def test_foreign_databases_are_rejected_unchanged(tmp_path):
    (tmp_path / "text.db").write_text("not a database" * 100)
    apsw.Connection(str(tmp_path / "other.db")).execute("CREATE TABLE theirs (a)")
    for name, message in [("text.db", "damaged"), ("other.db", "another program")]:
        before = (tmp_path / name).read_bytes()
        with pytest.raises(UserError, match=message):
            Store(tmp_path / name)
        assert (tmp_path / name).read_bytes() == before
