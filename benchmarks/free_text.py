"""`python -m benchmarks.free_text STUDY MODEL`: free-text replies beside the recorded answers.

STUDY is a study of the NLSY97 panel. Respondents take the questions in turn, and each reply is
printed with its source variable's newest answer, for a reader to compare.
"""

import argparse
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

from lifemem_local import Study
from lifemem_local.core.types import NO_ANSWER, Panel
from lifemem_local.storage.run_directory import lock_run_directory
from lifemem_local.storage.runs import load_run

# Model-written. None marks a topic that the panel does not cover.
SOURCE_BY_QUESTION = {
    "How is your health these days?": "general_health",
    "Do you enjoy your work?": "job_satisfaction",
    "Are you married?": "marital_status",
    "Which political party do you support?": None,
    "How far did you get in your education?": "highest_degree",
    "Do you smoke?": "smoked",
    "Do you go to church much?": "worship_attendance",
    "What kind of car do you drive?": None,
    "Which part of the country do you live in?": "region",
    "How do you feel about your weight?": "weight_self_image",
    "What is your religion?": "religion",
    "Do you have any pets?": None,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.free_text")
    parser.add_argument("study")
    parser.add_argument("model")
    parser.add_argument("--replies", type=int, default=60)
    parser.add_argument("--seed", type=int, default=42)
    parser.add_argument("--memories", action="store_true", help="print the events in each prompt")
    options = parser.parse_args()
    changes = {"model.name": options.model, "variables.targets": [], "design.seed": options.seed}
    with Study(options.study, changes=changes) as study, TemporaryDirectory() as run_directory:
        study.run(run_directory, methods="lifemem-no-adapter", respondents=options.replies)
        panel, sample = load_sample(run_directory)
        for respondent, (question, source) in zip(sample, cycle(SOURCE_BY_QUESTION.items())):
            answers = (
                panel.get_answers_by_wave(source)[panel.index_by_id[respondent]] if source else ()
            )
            labels = [panel.questions[source].options[a].label for a in answers if a != NO_ANSWER]
            reply = study.ask(respondent, question)
            print(
                f"{respondent}\t{question}\t{labels[-1] if labels else '-'}\t{reply.text}",
                flush=True,
            )
            for memory in reply.memories if options.memories else ():
                print(f"\t{memory.score:.2f} ({memory.wave}) {memory.statement}")


def load_sample(run_directory: str) -> tuple[Panel, tuple[str, ...]]:
    with lock_run_directory(Path(run_directory)) as store:
        run = load_run(store)
    return run.panel, run.sample.respondents or ()


if __name__ == "__main__":
    main()
