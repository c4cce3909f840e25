"""The default models on real people, end to end. The first run downloads them."""

import numpy as np
import pandas as pd
import pytest

from lifemem_local import Study
from lifemem_local.survey.drafting.demo import write_demo


@pytest.mark.download
def test_adapters_learn_their_own_persons_answers(tmp_path):
    changes = {"design.waves": [1987], "design.respondents": 3, "design.task": "unasked"}
    changes["variables.events"] = ["occupation", "industry", "region"]
    with Study(write_demo(tmp_path), changes=changes) as study:
        metrics = study.run(tmp_path / "run", methods="profile,lifemem,lifemem-no-retrieval")
        assert metrics.query("metric == 'log_loss'")["value"].between(0.1, 5).all()

        codebook = pd.read_csv(tmp_path / "codebook.csv", index_col="variable")
        events = study.events()
        people = study.tables()["answers"]["respondent"].unique()

        def chance_of_truth(event, agent, method):
            question, values = codebook.loc[event.variable, ["question", "values"]]
            labels = dict(item.split("=") for item in values.split("|"))
            reply = study.ask(agent, question, labels.values(), method=method)
            return reply.probabilities[labels[event.code]]

        own, base, others = np.mean(
            [
                [
                    chance_of_truth(event, person, "lifemem-no-retrieval"),
                    chance_of_truth(event, person, "profile"),
                    chance_of_truth(event, other, "lifemem-no-retrieval"),
                ]
                for person, other in zip(people, np.roll(people, 1), strict=True)
                for event in events[events["respondent"] == person].itertuples()
            ],
            axis=0,
        )
    assert own > max(base, others)
