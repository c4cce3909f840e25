"""The report page for edge cases, and what it must not disclose."""

import re
from dataclasses import replace
from html import unescape
from pathlib import Path

import numpy as np
import pytest

from lifemem_local.config.settings import DataSettings, ModelSettings, Settings
from lifemem_local.evaluation.comparisons import (
    build_ablations_table,
    build_comparisons_table,
    build_metrics_table,
)
from lifemem_local.evaluation.scores import Scores
from lifemem_local.report.page import write_report
from tests.evaluation import synthetic
from tests.evaluation.synthetic import (
    generate_panel,
    make_panel,
    make_question,
    make_results,
)

pytestmark = pytest.mark.filterwarnings("error")
REAL = {"real": synthetic.predict_real_answers}


@pytest.fixture
def render_page(tmp_path):
    def render_page(results):
        scores = Scores(results)
        for table in (build_metrics_table, build_ablations_table, build_comparisons_table):
            table(scores)
        write_report(scores, tmp_path / "report.html")
        return (tmp_path / "report.html").read_text(encoding="utf-8")

    return render_page


def strip_tags(page):
    return unescape(re.sub(r"<[^>]*>", " ", page))


ONE_ANSWER = make_panel({"q": [0] * 40, "g": [0, 0, 1, 1] * 10}, 2, targets=("q",), groups=("g",))
EDGE_CASES = {
    "one wave": (generate_panel(40, 1, 1), "Are agents reduced to their group", "Transition"),
    "no profile": (
        replace(generate_panel(40, 2, 1), profile=(), groups=(), events=()),
        "The study has no profile, group or event variable",
        "Are agents reduced to their group",
    ),
    "no targets": (generate_panel(40, 2, 0), "nothing was scored", "Person AUC"),
    "one person": (generate_panel(1, 2, 1), "withholds every result", "Person AUC"),
    "four people": (generate_panel(4, 2, 1), "withholds every result", "Person AUC"),
    "five people": (generate_panel(5, 2, 1), "With only 5 people", "unchanged"),
    "no disagreement": (ONE_ANSWER, "The people never disagreed", "is best at"),
    "no weight": (replace(ONE_ANSWER, row_weight=np.zeros(40)), "withholds", "Person AUC"),
}


@pytest.mark.parametrize(("panel", "expected", "unexpected"), EDGE_CASES.values(), ids=EDGE_CASES)
def test_edge_case_renders_without_undefined_values(render_page, panel, expected, unexpected):
    page = render_page(make_results(panel, REAL | {"uniform": synthetic.predict_uniform}))
    text = strip_tags(page)
    assert expected in text and "Repeating the run" in text
    assert unexpected not in text
    assert not re.search(r"\b(nan|inf|None)\b", page)


def test_unbalanced_panel_is_reported(render_page):
    panel = generate_panel(60, 3, 1)
    is_present = (panel.row_respondent + 20 * panel.row_wave) % 60 < 40
    answers = {name: column[is_present] for name, column in panel.answers.items()}
    rows = {
        "row_respondent": panel.row_respondent[is_present],
        "row_wave": panel.row_wave[is_present],
    }
    panel = replace(panel, answers=answers, row_weight=np.arange(120.0) + 1, **rows)
    waves = [
        make_results(panel, REAL, panel.row_respondent[panel.row_wave == wave], [wave])
        for wave in range(3)
    ]
    run = replace(waves[0].methods["real"], answers=[w.methods["real"].answers[0] for w in waves])
    results = replace(waves[0], cells=[w.cells[0] for w in waves], methods={"real": run})
    assert "60 people answered 1 question in 3 waves" in render_page(results)
    assert Scores(results).methods["real"].estimate("transition_js", "greedy").value == 0


def test_page_and_tables_are_deterministic(render_page, full_scores):
    recomputed = Scores(full_scores.results)
    for table in (build_metrics_table, build_ablations_table, build_comparisons_table):
        assert table(recomputed).to_csv() == table(full_scores).to_csv()
    assert render_page(full_scores.results) == render_page(full_scores.results)


def test_awkward_labels_are_escaped(render_page, awkward_results):
    page = render_page(awkward_results)
    assert all(
        option.label in strip_tags(page) for option in awkward_results.cells[0].question.options
    )
    assert "<b>" not in page and "<|" not in page


def test_page_omits_ids_small_groups_and_directories(render_page):
    jobs, towns = [0, 1] * 14 + [2] * 2, [0] * 13 + [1] * 13 + [2] * 4
    panel = make_panel({"job": jobs, "town": towns}, targets=("job",), groups=("town",))
    panel.questions["job"] = replace(
        make_question("job", ["Cook", "Clerk", "Mayor"]), declared=False
    )
    panel.questions["town"] = make_question("town", ["Leeds", "York", "Hamlet"])
    study = Settings(
        data=DataSettings(
            files={"1": Path("/home/ada/wave 1.csv")}, codebook=Path("/home/ada/book.csv")
        ),
        model=ModelSettings(name="/home/ada/models/tiny.gguf"),
        source="/home/ada/study.toml",
    )
    page = render_page(make_results(panel, REAL, settings=study))
    assert all(expected in page for expected in ("Clerk", "York", "wave 1.csv", "tiny.gguf"))
    assert re.findall(r"person-\d|Mayor|Hamlet|\bada\b", page) == []
