"""Small counts and directories are suppressed in charts and settings."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from lifemem_local.evaluation.scores import Scores
from lifemem_local.report.answer_charts import draw_shares_chart, draw_transitions_chart
from lifemem_local.report.disclosure import format_without_directories, suppress_rare_shares
from tests.evaluation import synthetic
from tests.evaluation.synthetic import (
    generate_panel,
    make_panel,
    make_results,
)

pytestmark = pytest.mark.filterwarnings("error")
REAL = {"real": synthetic.predict_real_answers}


def get_chart_texts(chart):
    return [text.get_text() for text in chart.figure.texts]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/Users/Ada Byron/models/tiny/", "tiny"),
        (r"C:\Users\ada\tiny.gguf", "tiny.gguf"),
        (r"\\server\ada\tiny.gguf", "tiny.gguf"),
        ("~/ada/tiny", "tiny"),
        ("../ada/tiny", "tiny"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    ],
)
def test_path_is_reduced_to_its_last_component(path, expected):
    assert format_without_directories(path) == expected


def compute_human_shares(counts, weights):
    is_real = np.repeat(np.eye(len(counts)), counts, axis=0)
    return suppress_rare_shares(is_real, weights, is_real)


def test_shares_do_not_disclose_a_rare_count():
    for rare_count in range(5):
        shares, understated = compute_human_shares([30 - rare_count, 10, rare_count], np.ones(40))
        assert (shares, understated) == (approx([26 / 40, 10 / 40, 0, 4 / 40]), 0)


def test_rare_option_is_suppressed_only_for_accurate_agents():
    def draw_chart(rare_count):
        panel = make_panel(
            {"q": np.repeat([0, 1, 2], [rare_count, 30 - rare_count, 10])}, targets=("q",)
        )
        scores = Scores(make_results(panel, REAL | {"first": synthetic.predict_first_option}))
        return draw_shares_chart(scores, "q", [0])

    assert (
        draw_chart(1).render_inline_svg()
        == draw_chart(4).render_inline_svg()
        != draw_chart(5).render_inline_svg()
    )
    assert "100%" in get_chart_texts(draw_chart(1))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.integers(0, 12), min_size=2, max_size=5), st.integers(0, 99))
def test_share_is_exact_or_marked_as_a_lower_bound(counts, seed):
    answers = np.repeat(np.arange(len(counts)), counts)
    weights = np.random.default_rng(seed).lognormal(size=len(answers))
    shares, understated = compute_human_shares(counts, weights)
    assert shares.sum() == approx(1) and shares.min() > -1e-9
    for option, count in enumerate(counts):
        true_share = weights[answers == option].sum() / weights.sum() if count >= 5 else 0
        assert shares[option] <= true_share + 1e-9
        assert option == understated or shares[option] == approx(true_share)


def test_uninformative_agents_are_not_suppressed():
    scores = Scores(make_results(generate_panel(6, 1, 1), {"uniform": synthetic.predict_uniform}))
    assert [
        text for text in get_chart_texts(draw_shares_chart(scores, "q", [0])) if "%" in text
    ] == ["25%"] * 4


def test_shares_and_transitions_are_weighted():
    # Ten people of weight 3 keep answer 0, and ten of weight 1 go from 1 to 0 or stay at 1.
    answers = [0, 0] * 10 + [1, 0] * 5 + [1, 1] * 5
    panel = make_panel({"q": answers}, 2, weights=[3] * 20 + [1] * 20, targets=("q",))
    scores = Scores(make_results(panel, REAL))
    percentages = [
        text for text in get_chart_texts(draw_shares_chart(scores, "q", [0])) if "%" in text
    ]
    assert percentages == ["75%", "25%"] * 2
    assert get_chart_texts(draw_transitions_chart(scores, "q", [0, 1])).count("88% unchanged") == 2


def test_rare_transition_is_suppressed():
    def draw_chart(rare_count):
        answers = [0, 0] * 10 + [1, 1] * 10 + [0, 1] * rare_count
        scores = Scores(make_results(make_panel({"q": answers}, 2, targets=("q",)), REAL))
        return draw_transitions_chart(scores, "q", [0, 1]).render_inline_svg()

    assert draw_chart(0) == draw_chart(1) == draw_chart(4) != draw_chart(5)


def test_rare_transition_cannot_be_recovered_by_subtraction():
    def draw_chart(rare_count):
        answers = [0, 0] * (14 - rare_count) + [0, 1] * rare_count + [1, 1] * 10 + [1, 0] * 10
        scores = Scores(make_results(make_panel({"q": answers}, 2, targets=("q",)), REAL))
        return draw_transitions_chart(scores, "q", [0, 1]).render_inline_svg()

    assert draw_chart(0) == draw_chart(1) == draw_chart(2) == draw_chart(4) != draw_chart(5)
