import numpy as np
import pandas as pd
import pyreadstat
import pytest

from lifemem_local import Study
from tests.studies import generate_panel_frame, run_cli, write_study

QUESTIONS = """variable,question,type,values,variant_of,shares
trust,Do you trust your neighbours?,nominal,1=Yes|2=No,,
trust2,Can your neighbours be trusted?,nominal,1=Yes|2=No,trust,
rest,How rested are you?,ordinal,1=Hardly|2=Fairly|3==1+1,,0.2|0.3|0.5
pets,Which pets do you have?,multi,1=Cat|2=Dog,,
"""


@pytest.fixture
def questions(tmp_path):
    (tmp_path / "Spring.csv").write_text(QUESTIONS)
    return tmp_path / "Spring.csv"


def test_poll_probabilities_match_ask(run, questions, person):
    with Study.open(run) as opened:
        poll = opened.poll(questions)
        alone = opened.ask(person, "Do you trust your neighbours?", ["Yes", "No"])
        pd.testing.assert_frame_equal(opened.stored_poll("spring").answers(), poll.answers())
    answers, shares = poll.answers().set_index("respondent"), poll.shares()
    assert len(answers) == 30 and len(poll.questions) == 5
    assert answers.at[person, "trust_p1"] == pytest.approx(alone.probabilities["Yes"], abs=2e-3)
    assert shares[shares["question"] == "rest"]["share"].tolist() == pytest.approx([0.2, 0.3, 0.5])
    change = (answers["trust2_p1"] - answers["trust_p1"]).mean()
    assert poll.variants()["change"][0] == pytest.approx(change)


def test_shares_by_group_are_weighted(models, tmp_path, questions):
    frame = generate_panel_frame().assign(w=np.arange(90) + 1.0)
    study = write_study(tmp_path, models, frame, data={"weight": "w"}, design={"respondents": 20})
    with Study(study) as opened:
        opened.run(tmp_path / "run", methods="event-rag")
        poll = opened.poll(pd.read_csv(questions).head(1))
    women = poll.answers().query("sex == 'Female'")
    weights = frame[frame["year"] == 2003].set_index("id")["w"][women["respondent"]]
    share = poll.shares("Sex").query("group == 'Female' and option == 'Yes'")["share"].item()
    assert share == pytest.approx(np.average(women["trust_p1"], weights=weights))


def test_different_poll_with_the_same_name_gets_a_suffix(run, questions):
    output = run_cli("poll", run, questions, "--by", "sex").stdout
    assert "Self-assessment" in output and "Female" in output and '"spring"' in output
    assert '"spring"' in run_cli("poll", run, questions).stdout
    assert '"spring-2"' in run_cli("poll", run, questions, "--method", "profile").stdout
    assert "has no variable" in run_cli("poll", run, questions, "--by", "age", code=2).stderr


def test_exports_keep_labels_and_say_that_they_are_simulated(run, questions):
    run_cli("poll", run, questions)
    formats = [part for form in ("csv", "parquet", "stata", "spss") for part in ("--format", form)]
    run_cli("export", run, *formats)
    plain = pd.read_csv(run / "export/poll-spring.csv")
    for read, suffix in [(pyreadstat.read_dta, "dta"), (pyreadstat.read_sav, "sav")]:
        frame, metadata = read(run / f"export/poll-spring.{suffix}")
        assert frame["trust"].tolist() == plain["trust"].tolist()
        assert set(metadata.variable_value_labels["sex"].values()) <= {"Male", "Female"}
        assert metadata.variable_value_labels["rest"] == {1: "Hardly", 2: "Fairly", 3: "=1+1"}
        assert metadata.column_names_to_labels["trust"].startswith("Simulated: Do you trust")
        assert {"weight", "sex"} < set(frame) and frame["simulated"].all()
        answers, _ = read(run / f"export/answers.{suffix}")
        assert set(answers["greedy_label"]) <= {"Poor", "Fair", "Good", "Yes", "No"}
        assert set(answers["wave"]) == {2001, 2002, 2003}
    table = pd.read_parquet(run / "export/probabilities.parquet")
    assert np.allclose(table["probability"], pd.read_csv(run / "probabilities.csv")["probability"])
    assert table["simulated"].all()


def test_export_writes_charts_where_there_are_enough_people(study, run):
    assert "five evaluated" in run_cli("export", run, "--format", "charts", code=2).stderr
    with Study(study) as opened:
        opened.run(run, methods="direct", respondents=12)
        assert {path.suffix for path in opened.export("charts")} == {".svg", ".pdf"}


def test_export_writes_adapters(run, person):
    with Study.open(run) as opened:
        own = opened.export("gguf", "peft", "mlx", respondent=person, method="lifemem")
        shared = opened.export("gguf", "peft", respondent=person, wave=2002)
    assert len(set(own + shared)) == 5 and all(path.exists() for path in own + shared)
    result = run_cli("export", run, "--respondent", person, "--format", "mlx", code=2)
    assert "only at the answer" in result.stderr


def test_users_file_in_polls_directory_is_kept(run):
    (run / "polls").mkdir()
    (run / "polls/mine.csv").write_text(QUESTIONS)
    assert '"mine-2"' in run_cli("poll", run, run / "polls/mine.csv").stdout
    assert (run / "polls/mine.csv").read_text() == QUESTIONS
    assert "Simulated poll: mine-2" in (run / "polls/mine-2.html").read_text()


def test_misspelled_column_is_rejected(run, questions):
    questions.write_text(QUESTIONS.replace("shares", "share"))
    assert 'Rename it to "shares"' in run_cli("poll", run, questions, code=2).stderr


def test_exports_of_two_runs_are_never_mixed(study, run, questions):
    run_cli("poll", run, questions)
    run_cli("export", run, "--format", "stata")
    run_cli("run", study, "--out", run, "--seed", 7, "--methods", "direct")
    assert not (run / "export/answers.dta").exists()
    assert "earlier run" in run_cli("export", run, "--format", "csv").stderr
    assert not (run / "export/poll-spring.csv").exists()
    assert "poll-spring.csv" in run_cli("export", run, "--poll", "spring").stdout


def test_exports_are_deleted_only_when_results_change(study, run):
    for change in ("variables.groups=tired", "data.weight=income"):
        run_cli("run", study, "--out", run)
        run_cli("export", run, "--format", "csv")
        run_cli("run", study, "--out", run)
        assert (run / "export/metrics.csv").exists()
        run_cli("run", study, "--out", run, "--set", change)
        assert not (run / "export/metrics.csv").exists()


def test_ids_that_differ_in_case_export_to_different_files(run):
    with Study.open(run) as opened:
        for name in ("Ab", "aB"):
            opened.new(name, "Someone")
            opened.remember(name, "You moved.")
        opened.train()
        names = {opened.export(respondent=name)[0].name.lower() for name in ("Ab", "aB")}
    assert len(names) == 2
