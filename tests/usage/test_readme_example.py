"""The README's hand-made agent, on the model that `lifemem new` recommends."""

import os
import re

import pytest

from lifemem_local import Study
from lifemem_local.methods.prompted.free_text import NO_RECORD_REPLY

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


@pytest.mark.download
@pytest.mark.skipif(not os.environ.get("LIFEMEM_LARGE_TESTS"), reason="needs LIFEMEM_LARGE_TESTS=1")
def test_the_nurse_answers_from_her_life(tmp_path):
    with Study.open(tmp_path / "agents") as study:
        study.new("nurse", "You are a nurse of 45 in a small town.", model=MODEL)
        study.remember("nurse", "You work night shifts and sleep badly.", wave="1")
        study.remember("nurse", "You were promoted to ward manager.", wave="2")

        def predict_yes(question):
            return study.ask("nurse", question, ["Yes", "No"]).probabilities["Yes"]

        assert predict_yes("Are you often tired?") > 0.6
        assert predict_yes("Are you an airline pilot?") < 0.3
        study.train()
        reply = study.ask("nurse", "How is work?", events=["You lost your job."]).text
        assert study.ask("nurse", "What is your favourite film?").text == NO_RECORD_REPLY
        assert re.search(r"\bI\b.*\b(lost|unemployed|no longer|out of work)\b", reply)
