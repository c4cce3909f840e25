import numpy as np
import pandas as pd
import pytest

from benchmarks import quality
from lifemem_local.methods.base import Method, Prediction, Predictor
from tests.studies import write_study


class SleepPredictor(Predictor):
    """Answers "Yes" for those who sleep well, and asserts that the question itself is hidden."""

    def predict_probabilities(self, masked_panel, respondent_indices, questions):
        [question] = questions
        assert question.name not in masked_panel.visible_variables
        options = masked_panel.panel.questions["sleep"].options
        answers = masked_panel.panel.get_answers_by_wave("sleep")[respondent_indices, -1]
        is_yes = np.array([options[answer].label == "Yes" for answer in answers])
        matches = is_yes[:, None] == [option.label == "Yes" for option in question.options]
        weights = np.where(matches, 4, 1)
        return [Prediction(weights / weights.sum(axis=1, keepdims=True))]


class SleepMethod(Method):
    def fit(self, masked_panel, respondent_indices, runtime):
        return SleepPredictor()


def test_benchmark_scores_hidden_and_record_questions(models, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(quality, "RECOMMENDED_METHOD", SleepMethod(name="sleep"))
    study, record = write_study(tmp_path, models), tmp_path / "record.csv"
    record.write_text(
        "variable,question,type,values,source,yes_codes,no_codes\n"
        "q1,Do you sleep soundly?,nominal,1=Yes|2=No,sleep,1,0\n"
        "q2,Do you sleep badly?,nominal,1=Yes|2=No,sleep,0,1\n"
        "q3,Do you ski?,nominal,1=Yes|2=No,absent,1,0\n"
    )
    arguments = [study, "--out", tmp_path, "--record", record, "--set", "design.respondents=30"]
    quality.main(list(map(str, arguments)))
    rows = pd.read_csv(tmp_path / "questions.csv").set_index(["mode", "question"])
    assert rows.balanced_accuracy["record"].tolist() == [1, 0]
    assert rows.recorded_probability["record"].tolist() == pytest.approx([0.8, 0.2])
    auc = rows.person_auc["question"]
    assert sorted(auc.index) == ["happy", "health", "sleep", "tired", "walks"]
    assert auc["tired"] < auc["sleep"] == 0.5 < auc["happy"]
    assert "backwards" in capsys.readouterr().out


def test_group_gap_slope_is_ratio_of_real_to_predicted_gap():
    groups = np.repeat([0, 1], 20)
    probabilities = np.array([[0.6, 0.4], [0.4, 0.6]])[groups]
    moments = quality.compare_group_gaps(probabilities, groups, groups[:, None])
    assert moments["gap_product"] / moments["predicted_gap_square"] == pytest.approx(5)
