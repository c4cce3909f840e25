"""`python -m benchmarks.recall PATH`: do adapters hold their own person's answers?

Each adapter is asked the event questions through llama.cpp, with no profile and no retrieval, and
is scored on each person's latest answers. Adapters that do not exist yet are trained.
"""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from benchmarks.studies import mask_scored_waves, open_empty_runtime
from lifemem_local.config.study_file import load_settings
from lifemem_local.core.errors import UserError
from lifemem_local.core.progress import Progress
from lifemem_local.core.types import NO_ANSWER, Floats, Ints
from lifemem_local.inference.server import Prompt, Request
from lifemem_local.masking import MaskedPanel, mask_panel
from lifemem_local.methods.prompted.adapters import PersonalAdapters
from lifemem_local.prompts import format_choice_prompt, format_system_prompt, format_word_prompt
from lifemem_local.runtime import ModelRuntime
from lifemem_local.storage.run_directory import lock_run_directory
from lifemem_local.storage.runs import load_run
from lifemem_local.training.examples import is_lettered

OWN = "Their own adapter"


def measure_recall(
    masked_panel: MaskedPanel, people: Ints, runtime: ModelRuntime
) -> dict[str, Floats]:
    """For each person, the mean probability that is given to their true answers."""
    panel = masked_panel.panel
    questions = list(
        filter(is_lettered, map(panel.questions.__getitem__, masked_panel.visible_variables))
    )
    truth = np.array(
        [
            _get_latest_answers(panel.get_answers_by_wave(question.name)[people])
            for question in questions
        ]
    )
    answered = truth != NO_ANSWER
    if not questions or (asked := answered.any(axis=0)).sum() < 2:
        raise UserError("This needs two people with events that are choices among options.")
    prompts, scores_words = [], runtime.settings.model.scores_words
    for question in questions:
        replies = runtime.chat.encode_options(question) if scores_words else ()
        text = format_word_prompt(question) if replies else format_choice_prompt(question)
        tokens = runtime.chat.encode_prompt(format_system_prompt(), text)
        prompts.append(Prompt(tokens, len(question.options), replies))
    truth, answered = truth[:, asked], answered[:, asked]
    personal_adapters = PersonalAdapters(masked_panel, people[asked], runtime)
    personal_adapters.train()
    adapters = [None, *map(personal_adapters.get_latest_path, people[asked])]
    scores = []
    for readings in runtime.server.predict_option_probabilities(
        Request(prompts, a) for a in adapters
    ):
        given = [reading.probabilities[row] for reading, row in zip(readings, truth, strict=True)]
        scores.append((answered * given).sum(axis=0) / answered.sum(axis=0))
    base, crossed = scores[0], np.array(scores[1:])  # [whose adapter, whose answers]
    own = crossed.diagonal()
    others = (crossed.sum(axis=0) - own) / (len(own) - 1)
    return {OWN: own, "The base model": base, "Someone else's adapter": others}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recall", description=__doc__)
    parser.add_argument("path", type=Path, help="a finished run's folder, or a study file")
    parser.add_argument("--people", type=int, default=20, help="at most so many (default: 20)")
    options = parser.parse_args()
    try:
        with _open_study(options.path) as (masked_panel, runtime):
            scores = measure_recall(
                masked_panel, masked_panel.evaluated_indices[: options.people], runtime
            )
    except UserError as error:
        parser.error(str(error))
    print("| Asked of | Probability of the true answer | Own adapter's lead (standard error) |")
    print("|---|---|---|")
    for name, values in scores.items():
        lead = scores[OWN] - values
        gap = f"{lead.mean():.3f} ({lead.std(ddof=1) / np.sqrt(len(lead)):.3f})"
        print(f"| {name} | {values.mean():.3f} | {'' if name == OWN else gap} |")
    print(f"\nMeans over {len(scores[OWN])} people.")


@contextmanager
def _open_study(path: Path) -> Iterator[tuple[MaskedPanel, ModelRuntime]]:
    if path.is_dir():
        with lock_run_directory(path) as store:
            run = load_run(store)
            wave = run.panel.waves.index(run.sample.waves[-1])
            people = run.sample.get_respondent_indices(run.panel, wave)
            with ModelRuntime(store, run.settings, Progress()) as runtime:
                yield mask_panel(run.panel, run.settings.design, people, wave), runtime
    else:
        settings = load_settings(path)
        with open_empty_runtime(settings) as runtime:
            yield mask_scored_waves(settings)[-1][0], runtime


def _get_latest_answers(answers: Ints) -> Ints:
    """Of [person, wave]."""
    newest_first = answers[:, ::-1]
    return newest_first[np.arange(len(answers)), (newest_first != NO_ANSWER).argmax(axis=1)]


if __name__ == "__main__":
    main()
