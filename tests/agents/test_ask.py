import json

import pandas as pd
import pytest

from lifemem_local import Study, UserError
from lifemem_local.agents.questions import build_question
from tests.studies import generate_panel_frame, list_adapter_files, run_cli, write_study

QUESTION, OPTIONS = "Do you trust your neighbours?", ["Yes", "No"]


@pytest.fixture
def agents(run):
    with Study.open(run) as opened:
        yield opened


@pytest.mark.parametrize("method", ["profile", "lifemem", "lifemem-plus"])
def test_asking_a_target_gives_the_probabilities_of_the_run(agents, person, method):
    reply = agents.ask(
        person, "How is your health?", ["Poor", "Fair", "Good"], wave=2002, method=method
    )
    table = agents.tables()["probabilities"]
    rows = table.query("method == @method and respondent == @person and wave == '2002'")
    expected = rows[rows["question"] == "health"]["probability"].tolist()
    assert list(reply.probabilities.values()) == pytest.approx(expected, abs=2e-3)
    assert {memory.wave for memory in reply.memories} <= {"2001", "2002"}
    assert bool(reply.memories) == (method != "profile")


def test_json_has_probabilities_memories_and_the_self_assessment(run, person):
    output = run_cli("ask", run, person, QUESTION, "--option", "Yes", "--option", "No", "--json")
    reply = json.loads(output.stdout)
    assert (reply["simulated"], reply["method"], reply["wave"]) == (True, "lifemem-plus", "2003")
    assert sum(reply["probabilities"].values()) == pytest.approx(1)
    assert set(reply["memories"][0]) == {"wave", "statement", "score"}
    assert any(caveat.startswith("Self-assessment") for caveat in reply["caveats"])


def test_dissimilar_question_gets_a_caveat(agents, person, monkeypatch):
    def has_caveat(question):
        caveats = agents.ask(person, question, OPTIONS).caveats
        return any("No remembered event is close" in caveat for caveat in caveats)

    monkeypatch.setattr("lifemem_local.agents.caveats.MIN_COSINE_SIMILARITY", 0.999)
    assert has_caveat(QUESTION)
    assert not has_caveat("Do you sleep well?")


@pytest.mark.parametrize("method", ["lifemem", "lifemem-plus"])
def test_hypothetical_event_applies_to_one_call(agents, person, method):
    before = agents.ask(person, QUESTION, OPTIONS, method=method)
    supposed = agents.ask(person, QUESTION, OPTIONS, method=method, events="You lost your job")
    assert supposed.probabilities != before.probabilities
    assert "not a causal estimate" in supposed.caveats[0]
    assert agents.ask(person, QUESTION, OPTIONS, method=method) == before


@pytest.mark.parametrize("method", ["lifemem", "lifemem-plus"])
def test_remembered_event_changes_a_survey_agents_answer(agents, person, method):
    before = agents.ask(person, QUESTION, OPTIONS, method=method)
    assert agents.remember(person, QUESTION) == 1
    after = agents.ask(person, QUESTION, OPTIONS, method=method)
    assert after.probabilities != before.probabilities
    assert QUESTION in [memory.statement for memory in after.memories]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--method", "profile", "--event", "You moved"], "could not change its answer"),
        (["--method", "event-rag"], "--methods event-rag"),
        (["--wave", "1999"], "2001, 2002, 2003"),
        (["--option", "Yes"], "2 to 26 options"),
        (["--option", "Yes", "--option", "yes"], "the same"),
        (["--method", "uniform"], "--option"),
    ],
)
def test_invalid_arguments_are_rejected(run, person, arguments, message):
    assert message in run_cli("ask", run, person, QUESTION, *arguments, code=2).stderr


def test_question_without_options_gets_a_text_reply(agents, person):
    reply = agents.ask(person, "<b>How is life?</b>", method="lifemem")
    assert reply.text and not reply.probabilities
    assert "&lt;b&gt;How is life" in reply._repr_html_()


def test_study_with_no_targets_can_be_asked(models, tmp_path):
    study = write_study(tmp_path, models, variables={"targets": []})
    with Study(study) as opened:
        assert opened.run(tmp_path / "run", methods="lifemem-plus")["value"].isna().all()
        reply = opened.ask(generate_panel_frame()["id"][0], QUESTION, OPTIONS)
    assert sum(reply.probabilities.values()) == pytest.approx(1)


def test_repeated_question_does_not_load_the_encoder(models, tmp_path, monkeypatch):
    frame = generate_panel_frame()
    first, second = frame["id"].unique()[:2]
    frame.loc[frame["id"] == first, "walks"] = None
    with Study(write_study(tmp_path, models, frame)) as opened:
        opened.run(tmp_path / "run", methods="lifemem-plus")
        opened.ask(first, QUESTION, OPTIONS)
    monkeypatch.delattr("lifemem_local.memory.embedding.Embeddings._encoder")
    with Study.open(tmp_path / "run") as opened:
        assert sum(opened.ask(second, QUESTION, OPTIONS).probabilities.values()) == pytest.approx(1)


def test_forecast_can_be_asked_about_the_next_wave(study, tmp_path, person):
    with Study(study) as opened:
        opened.run(tmp_path / "run", task="forecast", methods="lifemem-no-adapter")
        seen = {
            wave: {m.wave for m in opened.ask(person, QUESTION, OPTIONS, wave=wave).memories}
            for wave in ("2002", "next")
        }
    assert seen["2002"] == {"2001"}
    assert "2003" in seen["next"]


def test_custom_agent_uses_events_immediately_and_trains_on_request(run, tmp_path):
    run_cli("new", run, "nurse", "--profile", "A nurse of 45")
    (tmp_path / "life.csv").write_text("Text;Wave\nYou trained in a city;1\nYou moved;2\n")
    assert (
        "2 new memories"
        in run_cli("remember", run, "nurse", "--file", tmp_path / "life.csv").stdout
    )
    assert "0 new" in run_cli("remember", run, "nurse", "You moved").stdout
    adapters = list_adapter_files(run)
    with Study.open(run) as opened:
        before = opened.ask("nurse", QUESTION, OPTIONS)
        assert {memory.wave for memory in before.memories} == {"1", "2"}
        assert list_adapter_files(run) == adapters
        assert "nurse" in run_cli("train", run).stdout
        assert len(list_adapter_files(run)) == len(adapters) + 2
        assert opened.ask("nurse", QUESTION, OPTIONS).probabilities != before.probabilities
        assert len(opened.ask("nurse", QUESTION, OPTIONS, wave=1).memories) == 1
        assert opened.prune(dry_run=True) == []
        with pytest.raises(UserError, match="already has"):
            opened.new("nurse", "Someone else")


def test_study_can_be_a_dictionary_and_a_data_frame():
    frame = pd.DataFrame({"id": [1, 2], "pet": ["cat", "dog"], "age": [30, 40]})
    study = Study({"data": {"id": "id"}}, data=frame, changes={"variables.exclude": "age"})
    assert study.events()["code"].tolist() == ["cat", "dog"]


def test_event_file_is_validated_and_events_can_be_removed(run, person, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "e.csv").write_text("text,year\nYou moved,2001\n")
    assert '"wave"' in run_cli("remember", run, person, "--file", "e.csv", code=2).stderr
    assert "--file e.csv" in run_cli("remember", run, person, "e.csv", code=2).stderr
    with Study.open(run) as opened:
        before = opened.ask(person, QUESTION, OPTIONS)
        opened.remember(person, "You moved")
        assert "1 fewer" in run_cli("remember", run, person, "You moved", "--remove").stdout
        assert opened.ask(person, QUESTION, OPTIONS) == before


def test_trained_adapter_is_usable_without_lifemem_in_the_run(study, tmp_path, person):
    with Study(study) as opened:
        opened.run(tmp_path / "run", methods="direct")
        opened.remember(person, "You moved")
        opened.train()
        assert opened.ask(person, QUESTION, OPTIONS, method="lifemem").method == "lifemem"


def test_forecast_defaults_to_the_wave_after_the_data(study, tmp_path):
    questions = pd.DataFrame({"variable": ["q"], "question": ["Sing?"], "values": ["1=Yes|2=No"]})
    with Study(study, changes={"memory.top_k": 50}) as forecast:
        forecast.run(tmp_path, task="forecast", methods="lifemem-no-adapter")
        poll = forecast.poll(questions)
        reply = forecast.ask(poll.answers()["respondent"][0], "Do you sing?", ["Yes", "No"])
    assert reply.wave == poll.wave == "next"
    assert {memory.wave for memory in reply.memories} == {"2001", "2002", "2003"}


def test_graded_options_imply_an_ordered_scale():
    assert build_question("Sing?", ["Never", "Sometimes", "Often"], False).kind == "ordinal"
    assert build_question("Pet?", ["Cat", "Dog", "Fish"], False).kind == "nominal"
