import pandas as pd
import pytest

from lifemem_local import Study
from lifemem_local.core.types import Option, Question
from lifemem_local.text.rewrite_validation import validate_rewrite
from tests.studies import RecordingProgress, run_cli, write_study

SMOKE = "Have you smoked this year?", ["Yes", "No"]
HEALTH = "How is your health?", ["Very good", "Good", "Poor"]
RELIGION = "I don't need religion.", ["True", "False"]


@pytest.mark.parametrize(
    ("question_spec", "answer", "text", "expected_error"),
    [
        (SMOKE, "Yes", "You have smoked this year.", ""),
        (SMOKE, "No", "You haven't smoked this year.", ""),
        (SMOKE, "No", "You have smoked this year.", "flips"),
        (SMOKE, "Yes", "You have never smoked this year.", "flips"),
        (SMOKE, "No", "You have not smoked.", "loses the question"),
        (SMOKE, "Yes", "You have quit smoking this year.", "adds"),
        (SMOKE, "Yes", "Yes.", "not one statement"),
        (HEALTH, "Good", "Your health is good.", ""),
        (HEALTH, "Very good", "Your health is very good.", ""),
        (HEALTH, "Very good", "Your health is good.", "loses the answer"),
        (HEALTH, "Good", "Your health is very good.", "another answer"),
        (HEALTH, "Poor", "Your health is not poor.", "flips"),
        (HEALTH, "Poor", "You are poor.", "loses the question"),
        (RELIGION, "False", "You don't need religion.", "negation"),
    ],
)
def test_a_rewrite_that_loses_or_flips_the_answer_is_rejected(
    question_spec, answer, text, expected_error
):
    wording, labels = question_spec
    options = tuple(Option(str(code), label) for code, label in enumerate(labels))
    question = Question("q", wording, wording, "nominal", options)
    error = validate_rewrite(text, question, options[labels.index(answer)])
    assert expected_error in error if expected_error else error == ""


def test_each_pair_is_rewritten_once_and_edits_are_kept_and_used(models, tmp_path):
    study, path = write_study(tmp_path, models), tmp_path / "wording.csv"
    templates = Study(study).events()
    assert "0 of the 9 answers" in run_cli("reword", study).stdout  # A random model writes noise.
    table = pd.read_csv(path, dtype=str).assign(mine="kept")
    table.loc[(table["variable"] == "sleep") & (table["code"] == "1"), "statement"] = "You rest."
    table[table["variable"] != "walks"].to_csv(path, index=False)

    progress = RecordingProgress()
    worded = Study(study, changes={"data.wording": path}, progress=progress)
    again = worded.reword()
    assert progress.total("Rewording") == 1
    assert len(again) == 9 and (again["mine"] == "kept").sum() == 6
    events = worded.events()
    changed = events[events["statement"].astype(str) != templates["statement"].astype(str)]
    assert set(zip(changed["variable"], changed["statement"], strict=True)) == {
        ("sleep", "You rest.")
    }


def test_valid_rewrites_are_kept_and_a_flipped_one_is_rejected(models, tmp_path, monkeypatch):
    study = write_study(tmp_path, models, variables={"profile": [], "events": ["sleep", "tired"]})
    rewrites = iter(
        [
            "You sleep well.",
            "You do not sleep well.",
            "You are often tired.",
            "You are often tired.",
        ]
    )
    monkeypatch.setattr("lifemem_local.prompts.ChatTokenizer.decode", lambda *_: next(rewrites))
    shared_path = tmp_path / "shared.csv"
    shared_path.write_text("variable,code,statement\n")
    (tmp_path / "wording.csv").symlink_to(shared_path)
    table = Study(study).reword().set_index(["variable", "code"])
    assert (tmp_path / "wording.csv").is_symlink() and "You sleep well." in shared_path.read_text()
    assert list(table.loc["sleep", "statement"]) == ["You sleep well.", "You do not sleep well."]
    assert list(table.loc["tired", "statement"]) == ["", ""]
    assert "flips" in table.at[("tired", "0"), "rejected"]
    assert "another answer got the same" in table.at[("tired", "1"), "rejected"]
