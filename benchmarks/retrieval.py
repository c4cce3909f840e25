"""The decayed top K for a whole study, against a sqlite-vec query for each person and question."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import Comparison, Side
from benchmarks.studies import load_study_settings, mask_scored_waves, open_runtime
from lifemem_local.core.types import NO_ANSWER, Floats
from lifemem_local.masking import MaskedPanel
from lifemem_local.memory.retrieval import build_event_matrix, retrieve_top_events
from lifemem_local.runtime import ModelRuntime
from lifemem_local.text.statements import format_question

# A vec0 table cannot rank by a decayed score, so this is sqlite-vec's own recipe for plain tables.
TOP_K = """
    SELECT (1 - vec_distance_cosine(vector, :query)) * fading AS score, statement, wave
    FROM events WHERE person = :person ORDER BY score DESC LIMIT :k
"""
PEER_PEOPLE = 200  # Its time for each is the same however many there are, and its table is large.


def list_comparisons(study: Path | None) -> list[Comparison]:
    ours = Side("lifemem", partial(time_product, study))
    peer = Side("sqlite-vec, a query for each", partial(time_sql_queries, study), goal=10)
    return [Comparison("Decayed top K", "a person and question", ours, (peer,))]


def time_product(study: Path | None, directory: Path, quick: bool) -> Iterator[float]:
    settings = load_study_settings(study, directory)
    masked_panel, questions = mask_scored_waves(settings)[-1]
    queries = list(map(format_question, questions))
    with open_runtime(directory / "retrieval", settings) as runtime:
        query_top_scores(masked_panel, queries, runtime)  # Neither side is timed on embedding.
        yield 0
        yield query_top_scores(masked_panel, queries, runtime)[..., 0].size


def time_sql_queries(study: Path | None, directory: Path, quick: bool) -> Iterator[float]:
    """Its table is in memory beforehand, with the decay worked out. Its results are checked."""
    settings = load_study_settings(study, directory)
    masked_panel, questions = mask_scored_waves(settings)[-1]
    queries, memory = list(map(format_question, questions)), settings.memory
    lives = build_event_matrix(masked_panel, masked_panel.evaluated_indices[:PEER_PEOPLE])
    with open_runtime(directory / "retrieval", settings) as runtime:
        embeddings, connection = runtime.get_embeddings(), runtime.store.connection
        vectors = embeddings.embed([event.statement for event in lives.distinct_events])
        present = lives.event_indices != NO_ANSWER
        columns = np.nonzero(present)[0], lives.event_indices[present], lives.waves[present]
        with connection:
            connection.execute(
                "CREATE TEMP TABLE events (person INTEGER, statement, wave, fading, vector);"
                "CREATE INDEX by_person ON events (person)"
            )
            fading = np.exp(-memory.decay * np.arange(masked_panel.wave, -1, -1)).tolist()
            connection.executemany(
                "INSERT INTO events VALUES (?, ?, ?, ?, ?)",
                (
                    (person, statement, wave, fading[wave], vectors[statement].tobytes())
                    for person, statement, wave in np.transpose(columns).tolist()
                ),
            )
        asked = [vector.tobytes() for vector in embeddings.embed(queries)]
        yield 0
        found = {
            (at, person): connection.execute(
                TOP_K, {"query": query, "person": person, "k": memory.top_k}
            ).fetchall()
            for person in range(len(lives.event_indices))
            for at, query in enumerate(asked)
        }
        yield len(found)
        ours = query_top_scores(masked_panel, queries, runtime, PEER_PEOPLE)
        for index, rows in found.items():
            scores = ours[index][np.isfinite(ours[index])]
            np.testing.assert_allclose(scores, [row[0] for row in rows], atol=1e-5)


def query_top_scores(
    masked_panel: MaskedPanel, queries: list[str], runtime: ModelRuntime, most: int | None = None
) -> Floats:
    memory, people = runtime.settings.memory, masked_panel.evaluated_indices[:most]
    return retrieve_top_events(
        masked_panel, people, queries, runtime.get_embeddings(), memory.top_k, memory.decay
    ).scores
