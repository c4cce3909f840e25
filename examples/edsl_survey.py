"""Runs an EDSL survey against `lifemem serve`, with remote inference off.

Run it in EDSL's own environment (Python 3.13 or older, `pip install "edsl[inference]"`):

    LIFEMEM_API_KEY=my-key lifemem serve results
    OPENAI_COMPATIBLE_API_KEY=my-key python examples/edsl_survey.py 13 17

The arguments are respondents' ids. Set LIFEMEM_URL if the server is not on its default port.
"""

import os
import sys

from edsl import (
    Model,
    ProbabilisticResponse,
    QuestionFreeText,
    QuestionLinearScale,
    QuestionMultipleChoice,
    QuestionYesNo,
    Survey,
)

base_url = os.environ.get("LIFEMEM_URL", "http://127.0.0.1:8400/v1")
survey = Survey(
    [
        QuestionYesNo(question_name="strike", question_text="Would you go on strike for more pay?"),
        QuestionMultipleChoice(
            question_name="trust",
            question_text="How much do you trust your employer?",
            question_options=["Not at all", "Somewhat", "A lot"],
            probabilistic_response=ProbabilisticResponse(resolution="mode"),
        ),
        QuestionLinearScale(
            question_name="satisfaction",
            question_text="How satisfied are you with your job?",
            question_options=[1, 2, 3, 4, 5],
            option_labels={1: "Very dissatisfied", 5: "Very satisfied"},
        ),
        QuestionFreeText(question_name="work", question_text="What kind of work do you do?"),
    ]
)
# Each respondent is a model. EDSL's own agents and traits play no part.
models = [Model(name, service_name="openai_compatible", base_url=base_url) for name in sys.argv[1:]]
results = survey.by(models).run(
    disable_remote_inference=True,  # Otherwise EDSL may send the job to its makers' servers.
    disable_remote_cache=True,
    cache=False,  # `lifemem forget` cannot erase EDSL's cache.
    stop_on_exception=True,
)
for row in results.select("model.model", "answer.*").to_dicts():
    print(row)
