"""The adapter's term: a respondent's use of the ends of a rating scale, by their own LoRA.

A small language model rarely knows which way an unfamiliar scale runs, so only the symmetric part
of its answer is used. A basis is trained only if held-out questions leave that part to explain.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import softmax

from lifemem_local.core.scoring_rules import compute_log_loss
from lifemem_local.core.types import Floats, Question
from lifemem_local.inference.server import Prompt, Request
from lifemem_local.methods.plus.assessment import TERM_PENALTY, Calibration
from lifemem_local.methods.plus.basis_data import build_training_questions
from lifemem_local.methods.plus.basis_training import SharedBasisTrainer, tokenize_both_orders
from lifemem_local.methods.plus.factors import (
    STYLE_INDEX,
    FactorProjection,
    build_adapter_coefficients,
)
from lifemem_local.methods.plus.held_out import ValidationExample
from lifemem_local.methods.plus.predictors import compute_extremity, is_rating_scale
from lifemem_local.methods.plus.zero_shot import fit_offsets
from lifemem_local.methods.statistical.readout import fit_logit_weights
from lifemem_local.runtime import ModelRuntime
from lifemem_local.training.shared_basis import Basis

REFERENCE_SAMPLE_SIZE = 48  # The respondents by whom the term is centered.
MIN_VALIDATION_COUNT = 4
MIN_LOG_LOSS_GAIN = 0.005
MIN_PROBABILITY = 1e-24


def fit_adapter_term(
    runtime: ModelRuntime,
    projection: FactorProjection,
    calibration: Calibration,
    examples: Sequence[ValidationExample],
) -> tuple[Basis, float] | None:
    """Return a basis and its term's weight, or None if the term does not help on `examples`."""
    settings = runtime.settings.plus
    examples = [example for example in examples if is_rating_scale(example.held_out.question)]
    names = list(dict.fromkeys(example.held_out.question.name for example in examples))
    names = names[: min(settings.held_out, len(names) // 2)]  # The other half trains the basis.
    examples = [example for example in examples if example.held_out.question.name in names]
    if len(names) < MIN_VALIDATION_COUNT or not settings.steps:
        return None
    questions = [example.held_out.question for example in examples]
    factors = [
        projection.compute_sample_factors(e.held_out.hidden_names, e.held_out.wave, e.rows)
        for e in examples
    ]
    # The term is trained to follow the style factor, which can be tested without a model.
    styles = list(map(_build_style, questions, factors, strict=True))
    if not _fit_term_weight(examples, styles, calibration):
        return None

    trainer = SharedBasisTrainer(runtime, [*build_training_questions(projection, names)], questions)
    basis, terms = trainer.fit_basis(projection.compute_sample_factors()), []
    for question, example_factors in zip(questions, factors, strict=True):
        logits = trainer.predict_log_probabilities(basis, question, example_factors)
        reference = logits[:REFERENCE_SAMPLE_SIZE], example_factors[:REFERENCE_SAMPLE_SIZE]
        terms.append(compute_adapter_term(question, logits, *reference))
    weight = _fit_term_weight(examples, terms, calibration)
    return (basis, weight) if weight else None


def compute_adapter_term(
    question: Question, logits: Floats, reference_logits: Floats, reference_factors: Floats
) -> Floats:
    """Return the symmetric part of `logits`, scaled by its agreement with the style factor."""
    reference, style = _symmetrize(reference_logits), _build_style(question, reference_factors)
    mean = reference.mean(axis=0)
    reference, style = reference - mean, style - style.mean(axis=0)
    norms = np.linalg.norm(reference) * np.linalg.norm(style)
    agreement = (reference * style).sum() / (norms + 1e-9)
    return max(agreement, 0) * (_symmetrize(logits) - mean)


def predict_adapter_log_probabilities(
    runtime: ModelRuntime, basis: Basis, factors: Floats, questions: Sequence[Question]
) -> list[tuple[Floats, Floats]]:
    """Return llama.cpp's log-probabilities and option mass for each question and respondent.

    Both are means over the two orders of the options.
    """
    prompts = [
        Prompt(tokens, len(question.options))
        for question in questions
        for tokens in tokenize_both_orders(runtime.chat, question)
    ]
    logits = [np.zeros((len(factors), len(question.options))) for question in questions]
    option_mass = np.zeros((len(questions), len(factors)))
    coefficients = build_adapter_coefficients(factors, basis.rank)
    requests = (Request(prompts, basis.lora(row)) for row in coefficients)
    with runtime.progress.stage("Asking each respondent's adapter", len(factors)) as advance:
        for row, results in enumerate(runtime.server.predict_option_probabilities(requests)):
            pairs = zip(results[::2], results[1::2], strict=True)
            for index, (forward, backward) in enumerate(pairs):
                product = forward.probabilities * backward.probabilities[::-1]
                logits[index][row] = np.log(product + MIN_PROBABILITY) / 2
                option_mass[index, row] = (forward.option_mass + backward.option_mass) / 2
            advance(1)
    return list(zip(logits, option_mass, strict=True))


def _fit_term_weight(
    examples: Sequence[ValidationExample], terms: Sequence[Floats], calibration: Calibration
) -> float:
    """Return the weight of an additional term, or 0 if it gains less than `MIN_LOG_LOSS_GAIN`."""
    cases = []
    for example, term in zip(examples, terms, strict=True):
        logits = np.tensordot(calibration.term_weights, example.terms, 1)
        logits += fit_offsets(logits, example.real_shares)
        cases.append((term[None], logits, np.eye(term.shape[1])[example.answers], example.weight))
    [weight] = fit_logit_weights(cases, np.zeros(1), TERM_PENALTY / 10, [(0, None)])
    gains = [
        compute_log_loss(softmax(logits, axis=1), example.answers)
        - compute_log_loss(softmax(logits + weight * term[0], axis=1), example.answers)
        for example, (term, logits, _, _) in zip(examples, cases, strict=True)
    ]
    return float(weight) if np.mean(gains) >= MIN_LOG_LOSS_GAIN else 0.0


def _build_style(question: Question, factors: Floats) -> Floats:
    uniform = np.full(len(question.options), 1 / len(question.options))
    return np.outer(factors[:, STYLE_INDEX], compute_extremity(question, uniform))


def _symmetrize(logits: Floats) -> Floats:
    centered = logits - logits.mean(axis=1, keepdims=True)
    return (centered + centered[:, ::-1]) / 2
