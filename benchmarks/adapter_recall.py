"""`python -m benchmarks.adapter_recall STUDY QUESTIONS MODEL`: reworded recall by adapters alone.

QUESTIONS is a CSV file of yes/no questions, with the columns question, source, yes_codes and
no_codes. Two synthetic respondents take opposite answers to every source variable of STUDY. Each
gets an adapter trained on one wave, and is asked with no profile and no events in the prompt.
"""

import argparse
import json
import time
from dataclasses import replace

import numpy as np
import pandas as pd

from benchmarks.studies import open_empty_runtime
from lifemem_local import Study
from lifemem_local.config.settings import VariableSettings
from lifemem_local.core.types import Lora, Option, Question
from lifemem_local.inference.server import Prompt, Request
from lifemem_local.prompts import format_system_prompt, format_word_prompt
from lifemem_local.survey.panel.loading import read_panel
from lifemem_local.text.statements import build_event
from lifemem_local.training.examples import build_wave_training_set
from lifemem_local.training.personal_adapter import PersonalTrainer

YES_NO_OPTIONS = (Option("1", "Yes"), Option("0", "No"))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.adapter_recall")
    for name in ("study", "questions", "model"):
        parser.add_argument(name)
    parser.add_argument("adapters", nargs="+", metavar="JSON", help="changes to [adapter]")
    parser.add_argument("--sources", help="only these variables, separated by commas")
    options = parser.parse_args()
    settings = Study(options.study, changes={"model.name": options.model}).settings
    variables = read_panel(replace(settings, variables=VariableSettings())).questions
    table = pd.read_csv(options.questions, dtype=str).drop_duplicates("source")
    table = table[
        table["source"].isin(options.sources.split(",") if options.sources else variables)
    ]
    # Labels alternate within each respondent, so that always answering Yes scores 0.5.
    labels = (np.arange(2)[:, None] + np.arange(len(table))) % 2 == 0
    questions = [Question("", "", text, "nominal", YES_NO_OPTIONS) for text in table["question"]]
    with open_empty_runtime(settings) as runtime:
        tokenizer = runtime.chat

        def predict_log_odds(texts: list[str], lora: Lora) -> np.ndarray:
            replies = tokenizer.encode_options(questions[0])
            prompts = [
                Prompt(tokenizer.encode_prompt(format_system_prompt(), text), 2, replies)
                for text in texts
            ]
            [results] = runtime.server.predict_option_probabilities([Request(prompts, lora)])
            return np.log([result.probabilities[0] / result.probabilities[1] for result in results])

        print("| [adapter] | Correct | Pairs in the right order | CPU seconds |\n|---|---|---|---|")
        for changes in options.adapters:
            adapter = replace(settings.adapter, **json.loads(changes))
            trainer, rows = PersonalTrainer(runtime.backend, adapter, 0), []
            start_time = time.process_time()
            for own_labels in labels:
                events = []
                for row, is_yes in zip(table.itertuples(), own_labels, strict=True):
                    variable = variables[row.source]
                    code = (row.yes_codes if is_yes else row.no_codes).split("|")[0]
                    events.append(
                        build_event(variable, [o.code for o in variable.options].index(code), 0)
                    )
                training_set = build_wave_training_set(
                    tokenizer, events, 0, adapter, 0, "", scores_words=True
                )
                assert training_set
                lora = trainer.update(None, training_set)
                rows.append(predict_log_odds(list(map(format_word_prompt, questions)), lora))
            log_odds = np.array(rows)
            margins = (log_odds[0] - log_odds[1]) * np.where(labels[0], 1, -1)
            seconds = time.process_time() - start_time
            print(
                f"| `{changes}` | {((log_odds > 0) == labels).sum()} of {labels.size} | "
                f"{(margins > 0).sum()} of {len(margins)} | {seconds:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
