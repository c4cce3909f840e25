"""Adds up the methods' estimates of time, memory and disk, without loading a model."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from lifemem_local.config.settings import Settings
from lifemem_local.core.formatting import format_bytes, format_duration
from lifemem_local.core.types import NO_ANSWER
from lifemem_local.methods.base import ENCODER, NLI_MODEL, RETRIEVER, Cost, Method, Workload
from lifemem_local.methods.registry import RECOMMENDED_METHOD
from lifemem_local.models.catalogue import get_parameter_count
from lifemem_local.models.costs import LIBRARY_BYTES, estimate_helper_bytes, estimate_memory_bytes
from lifemem_local.pipeline.plan import Plan

HOUR_SECONDS = 3600
OVERHEAD_SECONDS = 15  # Imports, scoring and the report.
BYTES_PER_ANSWER = 700  # In the store and the tables.
SUGGESTED_EVENTS_PER_WAVE = 10


def estimate_methods_helper_bytes(settings: Settings, methods: Sequence[Method]) -> float:
    """Estimate the memory of the encoders and the NLI model that `methods` load."""
    names = dict(item for method in methods for item in method.get_model_names(settings).items())
    encoders = [names[role] for role in (ENCODER, RETRIEVER) if role in names]
    return estimate_helper_bytes(encoders, names.get(NLI_MODEL, ""))


class CostEstimator:
    """Measures a plan's workload once, then prices it for any sample size and cap on events."""

    def __init__(self, plan: Plan) -> None:
        self._plan, panel, settings = plan, plan.panel, plan.settings
        parameter_count: float | None = 0.0
        if any(method.uses_language_model for method in plan.methods):
            parameter_count = get_parameter_count(settings.model.name)
        self._is_model_known = parameter_count is not None
        last_wave = plan.scored_waves[-1]
        evaluated = plan.sample.get_respondent_indices(panel, last_wave)
        row_event_counts = np.zeros(len(panel.row_respondent), dtype=np.int64)
        for name in panel.events:
            row_event_counts += panel.answers[name] != NO_ANSWER
        visible_wave_count = last_wave if settings.design.task == "forecast" else last_wave + 1
        rows = panel.row_indices[evaluated, :visible_wave_count]
        profile_columns = [panel.get_first_answers(name)[evaluated] for name in panel.profile]
        self.workload = Workload(
            settings=settings,
            panel=panel,
            questions_by_wave={wave: plan.get_questions(wave) for wave in plan.scored_waves},
            respondent_count=len(evaluated),
            distinct_profile_count=len(set(zip(*profile_columns, strict=True))) or 1,
            event_counts=np.where(rows >= 0, row_event_counts[rows], 0),
            total_event_count=int(row_event_counts.sum()),
            parameter_count=parameter_count or 0.0,
            mask_last_wave=cache(lambda: plan.mask_wave(last_wave)),
        )

    def estimate_costs(
        self, respondent_count: int | None = None, events_per_wave: int | None = None
    ) -> dict[Method, Cost]:
        """Return each method's total cost, or nothing if the model's size is unknown.

        Personal adapters are charged to the first method that uses them.
        """
        if not self._is_model_known:
            return {}
        workload, settings = self.workload, self._plan.settings
        if event_cap := events_per_wave or settings.design.events_per_wave:
            workload = replace(workload, event_counts=np.minimum(workload.event_counts, event_cap))
        workload = replace(workload, respondent_count=respondent_count or workload.respondent_count)
        answer_bytes = workload.respondent_count * workload.question_count * BYTES_PER_ANSWER
        costs = {}
        for method in self._plan.methods:
            cost = method.estimate_cost(workload)
            costs[method] = replace(cost, disk_bytes=cost.disk_bytes + answer_bytes)
            if method.uses_personal_adapters:
                workload = replace(workload, has_personal_adapters=True)
        return costs

    def estimate_step_seconds(self, steps: Sequence[Method]) -> list[float]:
        """Estimate each of `steps`: one wave of a method, or its trust checks, counted alike."""
        seconds = {
            method: cost.seconds / (len(self._plan.scored_waves) + method.uses_language_model)
            for method, cost in self.estimate_costs().items()
        }
        return [seconds.get(method, 0.0) for method in steps]

    def estimate_peak_memory(self, method: Method) -> float:
        settings, workload = self._plan.settings, self.workload
        panel_bytes = 4 * sum(column.nbytes for column in workload.panel.answers.values())
        if not method.uses_language_model:
            return LIBRARY_BYTES + panel_bytes
        helper_bytes = estimate_methods_helper_bytes(settings, [method])
        return panel_bytes + estimate_memory_bytes(
            workload.parameter_count, settings.model, method.requires_training, helper_bytes
        )

    def format_summary(self) -> list[str]:
        costs = self.estimate_costs().values()
        if not costs:
            return ["The model is not on this computer yet, so its time and disk are not known."]
        seconds, disk_bytes = self._estimate_seconds(), sum(cost.disk_bytes for cost in costs)
        total = f"expect about {format_duration(seconds)} and {format_bytes(disk_bytes)} of disk"
        if adapter_bytes := sum(cost.adapter_bytes for cost in costs):
            total += f", {format_bytes(adapter_bytes)} of it for people's own adapters"
        sentences = [f"From scratch, {total}."]
        if seconds > HOUR_SECONDS:
            suggestions = "; or ".join(self._suggest_settings())
            sentences.append(f"To finish within an hour, use {suggestions}.")
        return sentences

    def _estimate_seconds(
        self, respondent_count: int | None = None, events_per_wave: int | None = None
    ) -> float:
        costs = self.estimate_costs(respondent_count, events_per_wave)
        return OVERHEAD_SECONDS + sum(cost.seconds for cost in costs.values())

    def _find_max_respondents(self, events_per_wave: int | None = None) -> int:
        """Return the largest sample that finishes within an hour, or 0."""
        return bisect_left(
            range(1, self.workload.respondent_count + 1),
            True,
            key=lambda count: self._estimate_seconds(count, events_per_wave) > HOUR_SECONDS,
        )

    def _suggest_settings(self) -> list[str]:
        """Return alternative settings, each of which brings the run under an hour."""
        suggestions, event_cap = [], SUGGESTED_EVENTS_PER_WAVE
        if max_count := self._find_max_respondents():
            suggestions.append(f"design.respondents = {max_count}")
        capped_count = self._find_max_respondents(event_cap)
        if capped_count > max_count:
            suggestions.append(
                f"design.respondents = {capped_count} with design.events_per_wave = {event_cap}"
            )
        costs, names = self.estimate_costs(), []
        remaining_seconds = float(HOUR_SECONDS - OVERHEAD_SECONDS)
        for method in sorted(costs, key=lambda m: (m is not RECOMMENDED_METHOD, costs[m].seconds)):
            if method.uses_language_model and not method.is_ablation:
                remaining_seconds -= costs[method].seconds
                if remaining_seconds > 0:
                    names.append(method.name)
        if names:
            suggestions.append(f"--methods {','.join(names)}")
        return suggestions or ["a smaller model.name, or fewer waves in design.evaluate"]
