"""`lifemem-plus` for each person, against the paper's recipe on the same events and waves.

The product starts from an empty store, loads its models, trains and answers for everyone. The
others only train, on a few lessons that are scaled by tokens to a whole life. So each ratio is
a lower bound.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import training
from benchmarks.harness import Comparison, Side
from benchmarks.studies import load_study_settings, mask_scored_waves, open_empty_runtime
from lifemem_local.methods.plus.method import PLUS_METHOD


def list_comparisons(study: Path | None) -> list[Comparison]:
    peers = tuple(
        Side(
            f"{name}, training alone",
            partial(training.time_training, trainer, study, "person"),
            goal,
        )
        for name, trainer, goal in [
            ("transformers + PEFT", training.create_peft_trainer, 300),
            ("transformers + PEFT, tuned", training.tuned_peft, 300),
            ("lifemem", training.create_product_trainer, 100),
        ]
    )
    ours = Side("lifemem-plus, training and answering", partial(time_product, study))
    return [Comparison("Building an agent", "a person, over every wave", ours, peers)]


def time_product(study: Path | None, directory: Path, quick: bool) -> Iterator[float]:
    settings = load_study_settings(study, directory)
    waves = mask_scored_waves(settings)
    with open_empty_runtime(settings, directory) as runtime:
        runtime.server.ensure_base_file()  # A model is converted once, for every study.
        yield 0
        for masked_panel, questions in waves:
            PLUS_METHOD.fit(
                masked_panel, masked_panel.evaluated_indices, runtime
            ).predict_probabilities(masked_panel, masked_panel.evaluated_indices, questions)
        yield len(masked_panel.evaluated_indices)
