import math

import numpy as np
import pytest

from lifemem_local import Study
from lifemem_local.core.progress import Progress
from lifemem_local.core.types import CustomEvent
from lifemem_local.masking import mask_panel
from lifemem_local.memory.embedding import Embeddings
from lifemem_local.memory.retrieval import retrieve_top_events
from lifemem_local.pipeline.plan import plan_study
from lifemem_local.storage.run_directory import lock_run_directory
from tests.studies import RecordingProgress, generate_panel_frame, write_study

QUERIES = ["How is your health?", "Do you like dogs?"]


def make_sparse_panel(models, directory, missing_seed, **design):
    frame, rng = generate_panel_frame().astype(object), np.random.default_rng(missing_seed)
    for column in ("sleep", "walks", "tired", "income"):
        frame.loc[rng.random(len(frame)) < 0.4, column] = None
    plan = plan_study(Study(write_study(directory, models, frame, design=design)).settings)
    return mask_panel(plan.panel, plan.settings.design, np.arange(30), 2)


@pytest.mark.parametrize(("top_k", "decay"), [(1, 0), (3, 0.105), (5, 2), (50, 0.5)])
def test_retrieval_equals_brute_force(models, tmp_path, top_k, decay):
    masked_panel = make_sparse_panel(models, tmp_path, top_k)
    masked_panel = masked_panel.with_custom_events(
        [CustomEvent(masked_panel.panel.respondent_ids[3], "2002", "You got a dog.")]
    )
    with lock_run_directory(tmp_path / "run", create=True) as store:
        embeddings = Embeddings(store, str(models / "encoder"), Progress())
        top_events = retrieve_top_events(
            masked_panel, masked_panel.evaluated_indices, QUERIES, embeddings, top_k, decay
        )
        for query_index, query in enumerate(embeddings.embed(QUERIES)):
            for index in masked_panel.evaluated_indices:
                scores = {
                    (event.statement, event.wave): math.exp(-decay * (2 - event.wave))
                    * float(embeddings.embed([event.statement])[0] @ query)
                    for event in masked_panel.get_events(index)
                }
                retrieved = top_events.get_events(query_index, index)
                actual = [score for _, score in retrieved]
                assert actual == pytest.approx(
                    sorted(scores.values(), reverse=True)[:top_k], abs=1e-5
                )
                expected = [scores[event.statement, event.wave] for event, _ in retrieved]
                assert actual == pytest.approx(expected, abs=1e-5)


def test_each_distinct_text_is_embedded_once(models, tmp_path):
    progress = RecordingProgress()
    with lock_run_directory(tmp_path, create=True) as store:
        for texts in (["married", "not married", "married"], ["not married", "Married"]):
            Embeddings(store, str(models / "encoder"), progress).embed(texts)
    assert progress.stages == [("Embedding", 2), ("Embedding", 1)]


def test_event_cap_keeps_a_seeded_subset_of_each_wave(models, tmp_path):
    uncapped = make_sparse_panel(models, tmp_path, 0)
    capped, other = (
        make_sparse_panel(models, tmp_path, 0, events_per_wave=2, seed=seed) for seed in (1, 2)
    )

    def get_statements(masked_panel, index, wave):
        return {event.statement for event in masked_panel.get_events(index) if event.wave == wave}

    cells = [(index, wave) for index in range(30) for wave in range(3)]
    for cell in cells:
        assert get_statements(capped, *cell) <= get_statements(uncapped, *cell)
        assert len(get_statements(capped, *cell)) == min(2, len(get_statements(uncapped, *cell)))
    assert any(get_statements(capped, *cell) != get_statements(other, *cell) for cell in cells)
