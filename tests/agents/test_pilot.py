"""Whom a poll asks, and the path of a pilot's answers through the commands."""

import pandas as pd
import pytest

from lifemem_local import Study, UserError
from tests.studies import generate_panel_frame, read_output_tables, run_cli

NEWEST = generate_panel_frame().query("year == 2003").set_index("id")


@pytest.fixture
def questions(tmp_path):
    (tmp_path / "q.csv").write_text("variable,question,values\nsing,Do you sing?,1=Yes|0=No\n")
    return tmp_path / "q.csv"


def test_groups_and_filters_use_the_newest_answers(run, questions):
    with Study.open(run) as study:
        everyone, filtered = study.poll(questions), study.poll(questions, where="walks=1,Daily")
        stored = study.stored_poll("q")
    sizes = everyone.shares("tired").groupby("group")["agents"].first()
    assert sizes["Yes"] == NEWEST["tired"].sum() and sizes.sum() == 30
    assert set(filtered.respondent_ids) == set(NEWEST.query("walks != 2").index)
    assert list(everyone.shares("income")["agents"]) == [6] * 5 * 2
    pd.testing.assert_frame_equal(stored.gaps("tired"), everyone.gaps("tired"))


def test_pilot_is_drawn_used_exported_and_forgotten(run, questions):
    tables_before, path = read_output_tables(run), questions.with_name("q-pilot.csv")
    run_cli("poll", run, questions, "--draw-pilot", 20)
    pilot = pd.read_csv(path)
    assert pilot["respondent"].nunique() == 20 and pilot["sing"].isna().all()
    pilot["sing"] = pilot["respondent"].map(NEWEST["happy"]).map({1: "yes", 0: "0"})
    pilot.to_csv(path, index=False)
    assert "already exists" in run_cli("poll", run, questions, "--draw-pilot", 9, code=2).stderr

    output = run_cli("poll", run, questions, "--pilot", path, "--by", "sex").stdout
    assert "pilot alone" in output and "20 real answers are worth" in output
    assert read_output_tables(run) == tables_before
    run_cli("export", run, "--poll", "q", "--format", "csv", "--format", "stata")
    total = pd.read_csv(run / "export/shares-q.csv").query("group == 'all' and option == 'Yes'")
    assert total["pilot_share"].item() == pytest.approx((pilot["sing"] == "yes").mean())
    assert total["low"].item() < NEWEST["happy"].mean() < total["high"].item()

    with Study.open(run) as study:
        study.forget(pilot["respondent"][0])
        assert study.stored_poll("q").answers()["sing_real"].count() == 19
        assert study.poll(questions, pilot=path).pilot()["pilot_size"].item() == 19


def test_invalid_pilots_and_filters_are_rejected(run, questions):
    with Study.open(run) as study:
        pilot = study.draw_pilot(questions, 6).assign(sing="Yes")
        assert list(study.draw_pilot(questions, 9)["respondent"][:6]) == list(pilot["respondent"])
        for arguments, message in [
            ({"pilot": pilot.assign(sing="Maybe")}, '"Maybe" is not a code'),
            ({"pilot": pilot.assign(sing="")}, "has no answers"),
            ({"pilot": pilot[:4]}, "has 4 answers"),
            ({"pilot": pd.concat([pilot, pilot[:1]])}, "has an earlier row"),
            ({"pilot": pilot.assign(respondent=list("abcdef"))}, 'no respondent "a"'),
            ({"pilot": pilot, "events": "You moved"}, "have not lived"),
            ({"where": {"sex": 3}}, 'no code or label "3"'),
            ({"where": "sex"}, "must have the form"),
            ({"where": ["sex=1", "sex=2"]}, "No agent is left"),
            ({"events": "You moved", "method": "profile"}, "could not change"),
        ]:
            with pytest.raises(UserError, match=message):
                study.poll(questions, **arguments)


def test_poll_event_matches_ask(run, questions, person):
    event = "Do you sing?"  # The tiny encoder retrieves only identical text reliably.
    with Study.open(run) as study:
        before, after = (
            study.poll(questions, method="lifemem", events=events).answers().set_index("respondent")
            for events in ((), event)
        )
        reply = study.ask(person, "Do you sing?", ["Yes", "No"], method="lifemem", events=event)
    assert (before["sing_p1"] != after["sing_p1"]).all()
    assert after.at[person, "sing_p1"] == pytest.approx(reply.probabilities["Yes"], abs=2e-3)
