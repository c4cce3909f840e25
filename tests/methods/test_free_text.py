"""Free-text replies: fact selection, the silent record, trimming and the personal adapter."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lifemem_local import Study
from lifemem_local.core.types import CustomEvent
from lifemem_local.methods.prompted import free_text
from lifemem_local.methods.prompted.conversation import select_turn_events
from lifemem_local.text.statements import build_custom_event
from tests.methods.panels import make_panel, make_question, mask_last_wave
from tests.studies import generate_panel_frame


def compute_keyword_similarities(queries, texts):
    return np.array([[float(query.lower() in text.lower()) for text in texts] for query in queries])


def select_statements(query, custom_events=(), top_k=1):
    tables = {"sleep": [[0, 1]], "diet": [[1, -1]], "region": [[0, 0]]}
    masked_panel = mask_last_wave(make_panel(tables, [], ["region"]), "unasked", 1)
    embeddings = SimpleNamespace(compute_similarities=compute_keyword_similarities)
    masked_panel = masked_panel.with_custom_events(custom_events)
    selected = free_text.select_reply_events(masked_panel, 0, query, embeddings, top_k, 0.1)
    if selected is None:
        return None
    return [(r.event.question and r.event.question.name, r.event.wave) for r in selected]


def test_only_the_newest_relevant_answer_is_selected():
    assert select_statements("sleep") == [("sleep", 1)]
    assert select_statements("diet") == [("diet", 0)]


def test_record_is_silent_unless_a_fact_or_a_general_question_matches():
    assert select_statements("canoe") is None
    assert select_statements("region") == []
    assert len(select_statements("Who are you?")) == 1
    assert select_statements("diet", top_k=2) == [("diet", 0), ("sleep", 1)]
    hypothetical = CustomEvent("p0", "2001", "You moved.", is_hypothetical=True)
    assert select_statements("canoe", [hypothetical]) == [(None, 1)]


@pytest.mark.parametrize(("text", "expected"), [("Why?", []), ("Do you own a canoe?", None)])
def test_only_a_follow_up_inherits_the_previous_topic(text, expected):
    def select_events(question):
        return [] if "sleep" in question.text else None

    question = replace(make_question("typed", 0), text=text)
    assert select_turn_events(select_events, question, [("Do you sleep?", "Yes.")]) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("I am retired. I am retired. I am", "I am retired."),
        ("I teach. I like it. I also cook.", "I teach. I like it."),
        ("I see Dr. Lee in the U.S. Army. I earn $2.50 and", "I see Dr. Lee in the U.S. Army."),
        ("I like to go out, I like to go out, I like to", "I like to go out."),
        ("Very good", "Very good."),
        ("", ""),
    ],
)
def test_reply_is_short_finished_and_free_of_loops(text, expected):
    assert free_text.trim_reply(text) == expected


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["a ", "b ", "a", ", ", ". ", "\n", "?"]), max_size=16))
def test_streamed_text_is_a_prefix_of_the_final_reply(pieces):
    final_reply = free_text.trim_reply("".join(pieces))
    for length in range(len(pieces)):
        assert final_reply.startswith(free_text.trim_partial_reply("".join(pieces[:length])))


def test_default_method_replies_with_an_adapter_once_it_is_trained(run, person):
    with Study.open(run) as study:
        sampled_ids = set(study.tables()["answers"]["respondent"])
        respondent = min(set(generate_panel_frame()["id"]) - sampled_ids)
        assert "own adapter" not in " ".join(study.ask(respondent, "Do you sleep well?").caveats)
        assert study.train(respondent) == [respondent]
        assert not study.prune(dry_run=True)
        reply = study.ask(respondent, "Do you sleep well?")
        assert "own adapter" in " ".join(reply.caveats)
        assert reply.text == study.ask(respondent, reply.question, method="lifemem").text


def test_a_hypothetical_event_is_the_last_fact_and_precedes_the_question():
    real, hypothetical = build_custom_event("You teach.", 0), build_custom_event("You retired.", 0)
    system, user = free_text.format_reply_prompt("", [hypothetical, real], [hypothetical], "Work?")
    assert system.endswith("\nI teach.\nToday: I retired.")
    assert user.startswith("You retired. Work?")
