from contextlib import closing

import numpy as np
import pytest

from lifemem_local.core.errors import UserError
from lifemem_local.core.progress import Progress
from lifemem_local.memory.entailment import Entailment
from lifemem_local.storage.database import Store
from tests.tiny_models import tiny_encoder, tiny_judge


@pytest.fixture
def store(tmp_path):
    with closing(Store(tmp_path / "study.db")) as opened:
        yield opened


def test_logits_are_stored_once_unless_sources_is_none(store, tmp_path):
    model = Entailment(store, str(tiny_judge(tmp_path / "nli")), Progress())
    pairs = [("good job", "yes"), ("poor health", "I was married")]
    logits = model.classify(pairs, ())
    assert logits.shape == (2, 3)
    np.testing.assert_array_equal(model.classify(pairs, ()), logits)
    model.classify([("a secret", "yes")], None)
    assert store.connection.execute("SELECT count(*) FROM derived").get == 1


def test_model_without_entailment_labels_is_rejected(store, tmp_path):
    with pytest.raises(UserError, match=r"plus\.entailment"):
        Entailment(store, str(tiny_encoder(tmp_path / "encoder")), Progress())
