"""The bundled item model on the real default encoder."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from lifemem_local.config.settings import Settings
from lifemem_local.core.progress import Progress
from lifemem_local.core.scoring_rules import compute_person_auc
from lifemem_local.core.types import Option, Question
from lifemem_local.methods.plus.predictor import PlusPredictor
from lifemem_local.runtime import ModelRuntime
from lifemem_local.storage.database import Store
from tests.methods.panels import make_panel, mask_last_wave

pytestmark = pytest.mark.download
AGREEMENT = ("Strongly disagree", "Disagree", "Agree", "Strongly agree")
# Model-labelled wordings: (text, options, index of the trait that it measures, its sign).
VISIBLE = [
    ("POLITICAL PARTY AFFILIATION", ("STRONG DEMOCRAT", "INDEPENDENT", "STRONG REPUBLICAN"), 0, 1),
    ("THINK OF SELF AS LIBERAL OR CONSERVATIVE", ("LIBERAL", "MODERATE", "CONSERVATIVE"), 0, 1),
    ("The state should pay for everyone's medical care.", AGREEMENT, 0, -1),
    ("GENERAL HAPPINESS", ("VERY HAPPY", "PRETTY HAPPY", "NOT TOO HAPPY"), 1, -1),
    ("In the last week, how often were you sad?", ("Never", "Sometimes", "Often"), 1, -1),
    ("I am pleased with how my life has gone.", AGREEMENT, 1, 1),
    ("HOW OFTEN R ATTENDS RELIGIOUS SERVICES", ("NEVER", "MONTHLY", "EVERY WEEK"), 2, 1),
    ("My faith guides what I do.", AGREEMENT, 2, 1),
]
UNASKED = [
    ("Whom did you vote for?", ("The Democrat", "The Republican"), 0, 1),
    ("Should taxes on the wealthy go up?", ("Yes", "No"), 0, 1),
    ("I often feel miserable.", AGREEMENT, 1, -1),
    ("Do you look forward to each day?", ("No", "Yes"), 1, 1),
    ("Do you say grace before meals?", ("Always", "Sometimes", "Never"), 2, -1),
]


def test_unasked_questions_are_ranked_the_right_way_round(tmp_path):
    rng, tables, questions = np.random.default_rng(0), {}, {}
    traits = rng.normal(size=(3, 400, 1))
    for text, labels, trait, sign in VISIBLE + UNASKED:
        latent = sign * traits[trait] + rng.normal(scale=0.7, size=(400, 1))
        tables[text] = np.digitize(latent, np.linspace(-2, 2, len(labels) + 1)[1:-1])
        options = tuple(Option(label, label) for label in labels)
        questions[text] = Question(text, text, text, "ordinal", options)
    panel = replace(make_panel(tables, [text for text, *_ in UNASKED]), questions=questions)
    masked_panel = mask_last_wave(panel, "unasked", 400)
    with closing(Store(tmp_path / "study.db")) as store:
        predictor = PlusPredictor(masked_panel, ModelRuntime(store, Settings(), Progress()))
        predictions = predictor.predict_probabilities(
            masked_panel, np.arange(400), [questions[name] for name in panel.targets]
        )
    aucs = {
        name: compute_person_auc(prediction.probabilities, tables[name][:, 0])
        for name, prediction in zip(panel.targets, predictions, strict=True)
    }
    assert min(aucs.values()) > 0.7, aucs
