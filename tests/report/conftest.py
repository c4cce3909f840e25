import csv
from dataclasses import replace

import numpy as np
import pytest

from lifemem_local.core.types import Question
from lifemem_local.evaluation.scores import Scores
from lifemem_local.results import AdapterStates, HeldOutScore
from tests.evaluation import synthetic
from tests.shared_data import AWKWARD_DIRECTORY

MARKUP_LABELS = ("$5 to $10", r"$\frac$ {{ 7*7 }}", "</svg><script>alert(1)</script>", '--> "&amp;')


@pytest.fixture(scope="session")
def full_scores():
    """Scores that produce every chart, with HTML, TeX and template syntax in the labels."""
    panel = synthetic.generate_panel(80, targets=1, groups=("region",))
    options = synthetic.make_question("", MARKUP_LABELS).options
    for name in ("target_0", "region"):
        panel.questions[name] = Question(
            name, MARKUP_LABELS[2], MARKUP_LABELS[3], "ordinal", options
        )
    agents = {"lifemem-plus": synthetic.predict_from_events, "uniform": synthetic.predict_uniform}
    results, rng = synthetic.make_results(panel, agents), np.random.default_rng(0)
    results.methods["lifemem-plus"] = replace(
        results.methods["lifemem-plus"],
        ablations={"no vote": results.methods["uniform"].answers},
        states=AdapterStates(panel.row_respondent, panel.row_wave, rng.normal(size=(160, 6))),
        assessment=tuple(
            HeldOutScore("event_0", held_out, "lifemem-plus", 0.6, 0.7, 1.1, 1.4, 5, 9)
            for held_out in ("question", "battery")
        ),
    )
    return Scores(results)


@pytest.fixture(scope="session")
def awkward_results():
    """Six respondents give each answer, so that no label is suppressed."""
    with (AWKWARD_DIRECTORY / "text_stays_text.csv").open(encoding="utf-8") as file:
        question = synthetic.make_question(
            "job", [row["job"] for row in csv.DictReader(file)], "nominal"
        )
    panel = synthetic.make_panel({"job": [0, 1, 2] * 6}, targets=("job",), groups=("job",))
    panel.questions["job"] = replace(question, declared=False)
    return synthetic.make_results(panel, {"real": synthetic.predict_real_answers})
