"""The caveats that `ask` and `poll` print with their answers."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from lifemem_local.agents.session import AgentSession
from lifemem_local.core.types import NO_ANSWER, CustomEvent, Floats, Ints, Panel, Question
from lifemem_local.masking import MaskedPanel
from lifemem_local.methods.base import Method
from lifemem_local.methods.registry import METHODS
from lifemem_local.results import HeldOutScore
from lifemem_local.runtime import ModelRuntime
from lifemem_local.text.statements import format_question

# Below this, encoders such as MiniLM match little more than the form of a question.
MIN_COSINE_SIMILARITY = 0.35
COMPARABLE_QUESTION_COUNT = 10


def build_question_caveats(
    session: AgentSession,
    populations: Sequence[tuple[MaskedPanel, Ints]],
    questions: Sequence[Question],
    method: Method,
) -> list[list[str]]:
    """Return each question's caveats. A population is a panel and the indices that were asked."""
    if not method.uses_personal_data:
        return [[f"{method.name} has no self-assessment for new questions."] for _ in questions]
    similarities = [
        _compute_max_similarities(masked_panel, indices, questions, session.runtime)
        for masked_panel, indices in populations
    ]
    assessment = () if populations[0][0].panel.custom_profiles else session.assessment
    return [
        _describe_expected_quality(assessment if question.options else (), method, similarity)
        for question, similarity in zip(questions, np.max(similarities, axis=0), strict=True)
    ]


def build_event_caveats(masked_panel: MaskedPanel, indices: Ints, method: Method) -> list[str]:
    """Describe hypothetical events, and remembered events that `method` does not fully use."""
    events = _select_custom_events(masked_panel.panel, indices)
    stored = [event for event in events if not event.is_hypothetical]
    untrained_count = sum(not event.trained for event in stored)
    caveats = []
    if len(stored) < len(events):
        caveats.append(
            "With a supposed event this is a simulation, not a causal estimate of its effect."
        )
    if stored and not method.uses_personal_data:
        caveats.append(f"{method.name} does not use the {len(stored)} events from `remember`.")
    elif method.uses_shared_basis and untrained_count < len(stored):
        caveats.append("The adapter from `lifemem train` answers only with --method lifemem.")
    elif method.uses_personal_adapters and untrained_count:
        caveats.append(
            f"Remembered events not yet in an adapter: {untrained_count}. "
            "`lifemem train` adds them."
        )
    return caveats


def _select_custom_events(panel: Panel, indices: Ints) -> list[CustomEvent]:
    ids = {panel.respondent_ids[index] for index in indices}
    return [event for event in panel.custom_events if event.respondent_id in ids]


def _compute_max_similarities(
    masked_panel: MaskedPanel, indices: Ints, questions: Sequence[Question], runtime: ModelRuntime
) -> Floats:
    """Return each question's highest cosine similarity to an event of any of `indices`."""
    panel, variables = masked_panel.panel, masked_panel.visible_variables
    rows = np.isin(panel.row_respondent, indices)
    event_texts = [event.text for event in _select_custom_events(panel, indices)]
    is_candidate = [bool((panel.answers[name][rows] != NO_ANSWER).any()) for name in variables]
    is_candidate += [True] * len(event_texts)
    if not any(is_candidate):
        return np.zeros(len(questions))
    # Unanswered variables are embedded too, so that the next respondent needs no encoder.
    texts = [format_question(panel.questions[name]) for name in variables] + event_texts
    queries = [format_question(question) for question in questions]
    return runtime.get_embeddings().compute_similarities(queries, texts)[:, is_candidate].max(1)


def _describe_expected_quality(
    assessment: Sequence[HeldOutScore], method: Method, similarity: float
) -> list[str]:
    """Quote the scores of held-out questions that had a similar distance to the visible ones."""
    caveats = []
    if similarity < MIN_COSINE_SIMILARITY:
        caveats.append(
            "No remembered event is close to this question (the nearest has a cosine of "
            f"{similarity:.2f}), so the answer says little about the person."
        )
    scores = [score for score in assessment if score.part in METHODS and score.person_auc >= 0]
    if not scores:
        return [*caveats, "Nothing here has measured how well these agents answer new questions."]
    scores.sort(key=lambda score: abs(score.closeness - similarity))
    scores = scores[:COMPARABLE_QUESTION_COUNT]
    caveats.append(
        f"Self-assessment: in the {len(scores)} held-out tests most like this one in closeness to "
        f"known questions, {scores[0].part} had a person_auc of "
        f"{fmean(score.person_auc for score in scores):.2f} (0.5 is chance), and its shares were "
        f"off by {fmean(score.share_error for score in scores):.0f} points "
        f"(equal chances: {fmean(score.uniform_share_error for score in scores):.0f})."
    )
    if not method.has_self_assessment:
        caveats.append(f"That is not a score of {method.name}, which has no self-assessment.")
    return caveats
