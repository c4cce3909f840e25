"""Estimates the time that `lifemem-plus` needs for one scored wave, without loading a model."""

from collections.abc import Sequence

from lifemem_local.config.settings import Settings
from lifemem_local.core.types import Question
from lifemem_local.masking import MaskedPanel
from lifemem_local.methods.plus.adapter import MIN_VALIDATION_COUNT, REFERENCE_SAMPLE_SIZE
from lifemem_local.methods.plus.basis_training import (
    PROMPTS_PER_STEP,
    RESPONDENTS_PER_PROMPT,
    count_steps,
)
from lifemem_local.methods.plus.factors import MAX_FACTOR_VARIABLES
from lifemem_local.methods.plus.predictors import is_rating_scale
from lifemem_local.models.costs import estimate_inference_seconds, estimate_pass_seconds

TOKENS_PER_QUESTION = 30
ENCODER_PARAMETER_COUNT = 11e6  # Without its embedding table.
EMBEDDINGS_PER_VARIABLE = 3
SECONDS_PER_HELD_OUT_QUESTION = 0.02
LAYER_PROPORTION = 0.027  # Of a language model's parameters, in each layer.
WORDINGS_PER_VARIABLE = 2
SECONDS_PER_ADAPTER = 0.003  # To transfer one respondent's adapter to llama.cpp.


def estimate_wave_seconds(
    masked_panel: MaskedPanel,
    questions: Sequence[Question],
    settings: Settings,
    parameter_count: float,
) -> float:
    """Includes the adapter's term wherever the survey has enough rating scales to test it."""
    plus, panel = settings.plus, masked_panel.panel
    visible = [panel.questions[name] for name in (*panel.profile, *masked_panel.visible_variables)]
    token_count = EMBEDDINGS_PER_VARIABLE * len(visible) * TOKENS_PER_QUESTION
    seconds = estimate_pass_seconds(token_count, ENCODER_PARAMETER_COUNT) / 2
    if not plus.held_out:
        return seconds
    seconds += 2 * len(visible) * SECONDS_PER_HELD_OUT_QUESTION

    rated = [q for q in questions if is_rating_scale(q) and q not in visible]
    if not rated or not plus.steps or sum(map(is_rating_scale, visible)) < 2 * MIN_VALIDATION_COUNT:
        return seconds
    wording_count = WORDINGS_PER_VARIABLE * min(len(visible), MAX_FACTOR_VARIABLES)
    adapted_count = parameter_count * min(1, LAYER_PROPORTION * plus.layers)
    step_tokens = PROMPTS_PER_STEP * RESPONDENTS_PER_PROMPT
    respondent_count = len(masked_panel.evaluated_indices) + REFERENCE_SAMPLE_SIZE
    answer_count = 2 * respondent_count * len(rated)
    return (
        seconds
        + estimate_pass_seconds(wording_count * TOKENS_PER_QUESTION, parameter_count)
        + estimate_pass_seconds(count_steps(wording_count, plus.steps) * step_tokens, adapted_count)
        + estimate_inference_seconds(adapted_count, answer_count, settings.model.quantization)
        + respondent_count * SECONDS_PER_ADAPTER
    )
