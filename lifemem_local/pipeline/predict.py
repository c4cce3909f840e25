"""Fits one method at one scored wave, and returns its predictions as arrays for the store."""

from collections.abc import Sequence
from dataclasses import astuple, replace

import numpy as np

from lifemem_local.core.hashing import Purpose, hash_texts, hash_to_uniform
from lifemem_local.core.types import Floats, Ints, Question
from lifemem_local.masking import MaskedPanel
from lifemem_local.methods.base import Method, Predictor
from lifemem_local.runtime import ModelRuntime
from lifemem_local.storage.codec import encode_json

MAX_CHARTED_RESPONDENTS = 40  # In the report's chart of adapter states.


def predict_wave(
    method: Method, masked_panel: MaskedPanel, questions: Sequence[Question], runtime: ModelRuntime
) -> tuple[Predictor, dict[str, np.ndarray]]:
    """Fit `method`, and predict `questions` for the evaluated respondents."""
    panel, indices = masked_panel.panel, masked_panel.evaluated_indices
    ids, seed = [panel.respondent_ids[index] for index in indices], runtime.settings.design.seed
    predictor = method.fit(masked_panel, indices, runtime)
    predictions = predictor.predict_probabilities(masked_panel, indices, questions)
    arrays: dict[str, np.ndarray] = {}
    for index, prediction in enumerate(predictions):
        draw = ids, seed, method.name, panel.waves[-1], questions[index].name
        arrays[f"probabilities/{index}"] = prediction.probabilities
        arrays[f"sampled/{index}"] = sample_answers(prediction.probabilities, *draw)
        if prediction.option_mass is not None:
            arrays[f"in_options/{index}"] = prediction.option_mass
        for ablation, probabilities in prediction.ablations.items():
            arrays[f"ablation/{index}/{ablation}"] = probabilities
            arrays[f"ablation sampled/{index}/{ablation}"] = sample_answers(probabilities, *draw)
    return predictor, arrays


def sample_answers(
    probabilities: Floats,
    respondent_ids: Sequence[str],
    seed: int,
    method_name: str,
    wave: str,
    question_name: str,
) -> Ints:
    """Draw an option for each row. A draw does not depend on the other `respondent_ids`."""
    hashes = hash_texts(respondent_ids)
    draws = hash_to_uniform(hashes, Purpose.ANSWER_SAMPLING, seed, method_name, wave, question_name)
    return (probabilities.cumsum(axis=1)[:, :-1] <= draws[:, None]).sum(axis=1)


def run_trust_checks(
    method: Method,
    predictor: Predictor,
    masked_panel: MaskedPanel,
    questions: Sequence[Question],
    seed: int,
) -> dict[str, np.ndarray]:
    """Predict a subsample with reversed options and with swapped events, then self-assess."""
    evaluated = masked_panel.evaluated_indices
    random_keys = hash_to_uniform(
        masked_panel.panel.respondent_hashes[evaluated], Purpose.PROBE_SAMPLE, seed
    )
    rows = np.argsort(random_keys)[: method.get_probe_count(len(evaluated))]
    probed = evaluated[rows]
    arrays: dict[str, np.ndarray] = {"probed": rows}
    reversed_questions = [
        replace(question, options=question.options[::-1]) for question in questions
    ]
    predictions = predictor.predict_probabilities(masked_panel, probed, reversed_questions)
    for index, prediction in enumerate(predictions):
        arrays[f"reordered/{index}"] = prediction.probabilities[:, ::-1]
    if method.uses_personal_data and len(probed) > 1:
        # Each donor keeps their events and adapter, and takes a probed respondent's profile.
        donors = np.roll(probed, 1)
        profiles = {name: answers.copy() for name, answers in masked_panel.profiles.items()}
        for answers in profiles.values():
            answers[donors] = answers[probed]
        swapped_panel = replace(masked_panel, profiles=profiles)
        predictions = predictor.predict_probabilities(swapped_panel, donors, questions)
        for index, prediction in enumerate(predictions):
            arrays[f"swapped/{index}"] = prediction.probabilities
    if states := predictor.compute_adapter_states(masked_panel, probed[:MAX_CHARTED_RESPONDENTS]):
        arrays["states/rows"] = np.searchsorted(evaluated, states.respondent_indices)
        arrays["states/waves"] = states.waves
        arrays["states/vectors"] = states.vectors
    arrays["assessment"] = encode_json([astuple(score) for score in predictor.get_assessment()])
    return arrays
