"""Charts as files: SVG and PDF, in which the survey's text stays text."""

from xml.etree import ElementTree

import pandas as pd
import pytest
from pypdf import PdfReader

from lifemem_local.evaluation.comparisons import (
    build_metrics_table,
)
from lifemem_local.evaluation.scores import Scores
from lifemem_local.report.answer_charts import draw_shares_chart
from lifemem_local.report.canvas import truncate_text, use_chart_style
from lifemem_local.report.page import write_charts
from lifemem_local.report.score_charts import write_sweep_chart
from tests.report.conftest import MARKUP_LABELS

pytestmark = pytest.mark.filterwarnings("error")


def read_svg_texts(path):
    return [text.text for text in ElementTree.parse(path).findall(".//{*}text")]


@pytest.fixture(scope="module")
def charts(full_scores, tmp_path_factory):
    return {path.name: path for path in write_charts(full_scores, tmp_path_factory.mktemp("c"))}


def test_every_chart_is_written_as_svg_and_pdf(charts):
    stems = (
        "methods-personal methods-crowds methods-groups calibration parts-lifemem-plus "
        "self-assessment-lifemem-plus adapters-lifemem-plus shares-1-target_0 "
        "transitions-1-target_0 diagnostic-1"
    )
    assert set(charts) == {
        f"{stem}.{suffix}" for stem in stems.split() for suffix in ("svg", "pdf")
    }


def test_chart_files_contain_their_titles(charts):
    assert f"Groups by {MARKUP_LABELS[2]}" in read_svg_texts(charts["diagnostic-1.svg"])
    assert (
        "Moves between" in PdfReader(charts["transitions-1-target_0.pdf"]).pages[0].extract_text()
    )


def test_markup_and_tex_are_not_interpreted(charts):
    assert set(MARKUP_LABELS) <= set(read_svg_texts(charts["shares-1-target_0.svg"]))
    assert set(MARKUP_LABELS[:3]) <= set(read_svg_texts(charts["diagnostic-1.svg"]))
    pdf_text = PdfReader(charts["shares-1-target_0.pdf"]).pages[0].extract_text()
    assert [answer for answer in MARKUP_LABELS if answer not in pdf_text] == []


def test_awkward_labels_are_not_interpreted(awkward_results, tmp_path):
    labels = [option.label for option in awkward_results.cells[0].question.options]
    with use_chart_style():
        chart = draw_shares_chart((Scores(awkward_results)), "job", [0])
        chart.save(tmp_path / "job.svg")
        chart.save(tmp_path / "job.pdf")
    pdf_text = PdfReader(tmp_path / "job.pdf").pages[0].extract_text()
    assert all(
        label in read_svg_texts(tmp_path / "job.svg") and label in pdf_text for label in labels
    )


def test_truncate_text_returns_one_printable_line():
    assert truncate_text("a\x00b\n c", 100) == "a b c"
    assert truncate_text("word " * 100, 100).endswith("…")


def test_sweep_chart_has_each_setting_and_no_directory(full_scores, tmp_path):
    steps = [("memory.top_k", 10), ("memory.top_k", 5), ("memory.encoder", "/home/ada/$mini$")]
    table = build_metrics_table(full_scores)
    frame = pd.concat(table.assign(setting=key, value_of_setting=value) for key, value in steps)
    write_sweep_chart(frame, tmp_path / "sweep.svg")
    texts = read_svg_texts(tmp_path / "sweep.svg")
    assert {"memory.top_k", "memory.encoder", "$mini$", "lifemem-plus", "uniform"} <= set(texts)
    assert texts.count("Person AUC") == 2
    assert texts[texts.index("10") + 1] == "5"
    assert "/ada" not in (tmp_path / "sweep.svg").read_text(encoding="utf-8")


def test_sweep_chart_accepts_undefined_metrics(full_scores, tmp_path):
    frame = build_metrics_table(full_scores).assign(
        setting="a", value_of_setting=1, value=float("nan")
    )
    write_sweep_chart(frame, tmp_path / "sweep.svg")
    assert "a" in read_svg_texts(tmp_path / "sweep.svg")
