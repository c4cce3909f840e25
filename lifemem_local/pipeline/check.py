"""`check`: validates a study and estimates its cost, without loading a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape

lazy import pandas as pd

from lifemem_local.config.settings import Settings
from lifemem_local.core.errors import UserError
from lifemem_local.core.hashing import Purpose, create_rng
from lifemem_local.core.types import NO_ANSWER, Panel
from lifemem_local.evaluation.near_copies import find_near_copies
from lifemem_local.methods.base import Method
from lifemem_local.methods.registry import select_methods
from lifemem_local.models.costs import check_memory_requirements
from lifemem_local.pipeline.estimates import CostEstimator, estimate_methods_helper_bytes
from lifemem_local.pipeline.plan import Plan, draw_sample
from lifemem_local.text.statements import format_statement
lazy from lifemem_local.survey.panel.inspection import inspect_survey

SAMPLE_STATEMENT_COUNT = 10
MAX_NEAR_COPY_MESSAGES = 3


@dataclass(frozen=True, eq=False)
class Check:
    overview: str
    waves: pd.DataFrame
    coverage: pd.DataFrame
    statements: list[str]
    costs: pd.DataFrame  # method, seconds, and memory and disk in bytes.
    expectation: list[str]  # The total cost, as sentences.
    findings: list[str]  # Warnings, none of which stops a run.

    def _repr_html_(self) -> str:
        tables = self.waves, self.coverage.round(2), self.costs.round()
        sentences = self.overview, *self.findings, *self.expectation
        return "".join(
            [f"<p>{escape(sentence)}</p>" for sentence in sentences]
            + [table.to_html(index=False, max_rows=40) for table in tables]
            + [f"<blockquote>{escape(text)}</blockquote>" for text in self.statements]
        )


def check_study(settings: Settings, frame: pd.DataFrame | None) -> Check:
    """Describe the study, or raise one `UserError` with every problem that would stop a run."""
    errors: list[str] = []

    def collect_errors[Result](step: Callable[[], Result]) -> Result | None:
        try:
            return step()
        except UserError as error:
            errors.extend(error.problems)
            return None

    methods = collect_errors(lambda: select_methods(settings.design))
    collect_errors(lambda: check_methods_fit_memory(settings, methods or ()))
    inspection = collect_errors(lambda: inspect_survey(settings, frame))
    sample = collect_errors(lambda: draw_sample(inspection.panel, settings)) if inspection else None
    if errors or not (methods and inspection and sample):
        raise UserError(*errors)
    plan = Plan(settings, inspection.panel, sample, methods)
    estimator = CostEstimator(plan)
    cost_rows = [
        (method.name, cost.seconds, estimator.estimate_peak_memory(method), cost.disk_bytes)
        for method, cost in estimator.estimate_costs().items()
    ]
    return Check(
        overview=_format_overview(plan, estimator.workload.respondent_count),
        waves=inspection.waves,
        coverage=inspection.coverage,
        statements=_sample_statements(plan.panel),
        costs=pd.DataFrame(cost_rows, columns=["method", "seconds", "memory", "disk"]),
        expectation=estimator.format_summary(),
        findings=[*format_near_copy_warnings(plan), *inspection.findings],
    )


def check_methods_fit_memory(settings: Settings, methods: Sequence[Method]) -> None:
    if any(method.uses_language_model for method in methods):
        requires_training = any(method.requires_training for method in methods)
        helper_bytes = estimate_methods_helper_bytes(settings, methods)
        check_memory_requirements(settings.model, requires_training, helper_bytes)


def format_near_copy_warnings(plan: Plan) -> list[str]:
    if plan.settings.design.task == "forecast":  # A forecast is meant to use earlier answers.
        return []
    result = find_near_copies(plan.panel, plan.settings.variables.exclude)
    if not result.near_copies:
        return []
    messages = [near_copy.message for near_copy in result.near_copies[:MAX_NEAR_COPY_MESSAGES]]
    if omitted_count := len(result.near_copies) - len(messages):
        messages.append(f"The report lists {omitted_count:,} more.")
    remedy = f"To leave them out, put this under [variables]: {result.exclude_line}"
    return [" ".join(messages), remedy]


def _format_overview(plan: Plan, agent_count: int) -> str:
    panel = plan.panel
    usage = f"scored at {', '.join(plan.sample.waves)}" if panel.targets else "for `ask` and `poll`"
    return (
        f"People: {len(panel.respondent_ids):,}. Waves: {len(panel.waves):,}. "
        f"Profile variables: {len(panel.profile):,}. Event variables: {len(panel.events):,}. "
        f"Targets: {len(panel.targets):,}.\n"
        f"Task: {plan.settings.design.task}. Agents: {agent_count:,}, {usage}."
    )


def _sample_statements(panel: Panel) -> list[str]:
    rng, variables = create_rng(Purpose.STATEMENT_SAMPLE), panel.profile[:3] + panel.events
    statements = []
    for index in sorted(rng.permutation(len(variables))[:SAMPLE_STATEMENT_COUNT]):
        question, column = panel.questions[variables[index]], panel.answers[variables[index]]
        if len(answers := column[column != NO_ANSWER]):
            statements.append(format_statement(question, question.options[rng.choice(answers)]))
    return statements
