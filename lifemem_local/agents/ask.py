"""`ask`: puts one question to one agent, and returns the answer with the events behind it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from html import escape
from typing import Any

import numpy as np
lazy import pandas as pd

from lifemem_local.agents.caveats import build_event_caveats, build_question_caveats
from lifemem_local.agents.questions import add_hypothetical_events, resolve_question, validate_text
from lifemem_local.agents.session import AgentSession
from lifemem_local.core.errors import UserError
from lifemem_local.core.types import Question
from lifemem_local.memory.record import DECISIVE_WEIGHT
from lifemem_local.methods.base import TextRequest
from lifemem_local.methods.prompted.adapters import PersonalAdapters
from lifemem_local.methods.registry import PERSONAL_ADAPTER_METHOD, get_method


@dataclass(frozen=True)
class Memory:
    wave: str
    statement: str
    score: float


@dataclass(frozen=True)
class Reply:
    """A simulated answer: probabilities by option, or `text` where there were no options."""

    respondent: str
    method: str
    wave: str
    question: str
    probabilities: dict[str, float]
    text: str | None
    memories: list[Memory]
    supposed_events: list[str]
    caveats: list[str]

    def as_dict(self) -> dict[str, Any]:
        return {"simulated": True} | asdict(self)

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.probabilities.items(), columns=["option", "probability"])

    def _repr_html_(self) -> str:
        title = f"Simulated answer of {self.respondent}, by {self.method}, as of wave {self.wave}"
        tables = [self.to_frame(), pd.DataFrame(map(asdict, self.memories))]
        quotation = f"<blockquote>{escape(self.text)}</blockquote>" if self.text else ""
        return "".join(
            [f"<p><b>{escape(self.question)}</b><br>{escape(title)}</p>", quotation]
            + [table.round(3).to_html(index=False) for table in tables if len(table)]
            + [f"<p>{escape(caveat)}</p>" for caveat in self.caveats]
        )


def ask_agent(
    session: AgentSession,
    respondent: str,
    question: Question,
    wave: str | None,
    method_name: str | None,
    events: Sequence[str],
    text_request: TextRequest | None = None,
    *,
    explain: bool = True,
) -> Reply:
    """Predict option probabilities or, if `question` has no options, generate a text reply.

    Without `explain`, the memories and caveats that need extra computation are omitted.
    """
    session.require_agent(respondent)
    method = session.select_method(method_name, respondent)
    if method.uses_language_model:
        session.runtime.server.start()  # The worker loads the model while the panel is prepared.
    elif not question.options:
        raise UserError(f"{method.name} has no language model to reply with. Give it --option.")
    masked_panel, index = session.get_agent_panel(respondent, wave)
    events = [validate_text(event, "event") for event in events]
    masked_panel = add_hypothetical_events(masked_panel, [respondent], events, method)
    resolved, indices = resolve_question(question, masked_panel), np.array([index])
    caveats = build_event_caveats(masked_panel, indices, method)
    answering_method = method
    if not question.options and method.text_method_name:
        answering_method, sources = get_method(method.text_method_name), "the profile"
        if (
            session.has_adapter(respondent)
            and PersonalAdapters(masked_panel, indices, session.runtime).is_trained
        ):
            answering_method, sources = PERSONAL_ADAPTER_METHOD, "their own adapter, the profile"
        caveats.append(
            f"{method.name} predicts only options. This reply is generated from {sources} and "
            "the memories shown."
        )
    predictor = session.get_predictor(answering_method, masked_panel, indices)
    probabilities, text, is_settled = {}, None, False
    if question.options:
        [prediction] = predictor.predict_probabilities(masked_panel, indices, [resolved])
        labels = [option.label for option in question.options]
        probabilities = dict(zip(labels, prediction.probabilities[0].tolist(), strict=True))
        weights = prediction.record_weights
        is_settled = weights is not None and bool(weights[0] >= DECISIVE_WEIGHT)
        used_events = (
            predictor.get_supporting_events(masked_panel, index, resolved) if explain else []
        )
    else:
        request = text_request or TextRequest()
        text, used_events = predictor.generate_text(masked_panel, index, resolved, request)
    waves = masked_panel.panel.waves
    is_event_used = any(item.event.question is None for item in used_events)
    if explain and events and question.options and method.uses_shared_basis and not is_event_used:
        caveats.append("No supposed event settles this question, so the answer is unchanged.")
    memories = [
        Memory(waves[retrieved.event.wave], retrieved.event.statement, retrieved.score)
        for retrieved in used_events
    ]
    # A follow-up takes its topic from the previous turn, so its own similarity would mislead.
    has_context = text is not None and used_events and text_request and text_request.history
    if is_settled:  # The self-assessment describes only questions that the record leaves open.
        caveats.append(
            "This answer is read from the person's record. Check that the first memory answers "
            "your question, and not only a similar one."
        )
    elif explain and not has_context:
        caveats += build_question_caveats(session, [(masked_panel, indices)], [resolved], method)[0]
    return Reply(
        respondent,
        method.name,
        waves[-1],
        question.text,
        probabilities,
        text,
        memories,
        events,
        caveats,
    )
