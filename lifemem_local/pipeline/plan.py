"""Plans a run without loading a model: its methods, respondents and scored waves."""

from dataclasses import dataclass

import numpy as np
lazy import pandas as pd

from lifemem_local.config.settings import DesignSettings, Settings
from lifemem_local.core.errors import UserError
from lifemem_local.core.hashing import Purpose, hash_to_uniform
from lifemem_local.core.types import Panel, Question
from lifemem_local.masking import MaskedPanel, mask_panel
from lifemem_local.methods.base import Method
from lifemem_local.methods.registry import select_methods
from lifemem_local.results import Sample, get_answered_waves
lazy from lifemem_local.survey.panel.loading import read_panel

DEFAULT_RESPONDENT_COUNT = 100


@dataclass(frozen=True, eq=False)
class Plan:
    settings: Settings
    panel: Panel
    sample: Sample
    methods: tuple[Method, ...]

    @property
    def scored_waves(self) -> list[int]:
        return [self.panel.waves.index(wave) for wave in self.sample.waves]

    def get_questions(self, wave: int) -> list[Question]:
        return [cell.question for cell in self.sample.build_cells(self.panel, wave)]

    def mask_wave(self, wave: int) -> MaskedPanel:
        respondent_indices = self.sample.get_respondent_indices(self.panel, wave)
        return mask_panel(self.panel, self.settings.design, respondent_indices, wave)


def plan_study(settings: Settings, frame: pd.DataFrame | None = None) -> Plan:
    methods = select_methods(settings.design)
    panel = read_panel(settings, frame)
    return Plan(settings, panel, draw_sample(panel, settings), methods)


def draw_sample(panel: Panel, settings: Settings) -> Sample:
    errors: list[str] = []
    waves = _select_scored_waves(panel, settings.design, errors)
    respondent_ids = _draw_respondents(panel, settings.design, errors)
    if errors:
        raise UserError(*(f"{settings.source}: {error}" for error in errors))
    return Sample(tuple(panel.waves[wave] for wave in waves), respondent_ids)


def _select_scored_waves(panel: Panel, design: DesignSettings, errors: list[str]) -> list[int]:
    """Return the evaluated waves that asked a target, or the last wave if there is no target."""
    first_wave = 1 if design.task == "forecast" else 0
    allowed_names = panel.waves[first_wave:]
    if not allowed_names:
        errors.append('design.task "forecast" needs two waves. Add one, or use "unasked".')
        return []
    evaluated_names = allowed_names if design.evaluate is None else design.evaluate
    if invalid_names := [name for name in evaluated_names if name not in allowed_names]:
        errors.append(
            f"design.evaluate lists {', '.join(invalid_names)}, which the task {design.task} "
            f"cannot score in this study. Choose from {', '.join(allowed_names)}."
        )
        return []
    evaluated_waves, scored_waves = set(map(panel.waves.index, evaluated_names)), set()
    for target in panel.targets:
        answered_waves = get_answered_waves(panel, target)
        scored_waves |= answered_waves & evaluated_waves
        if answered_waves.isdisjoint(evaluated_waves):
            remedy = "Add a wave that asked it to design.waves"
            if answered_waves:
                names = ", ".join(panel.waves[wave] for wave in sorted(answered_waves))
                remedy = f"It has answers in {names}: change design.evaluate"
            errors.append(
                f'nobody answered the target "{target}" in the evaluated waves. '
                f"{remedy}, or take it out of variables.targets."
            )
    return sorted(scored_waves) or [len(panel.waves) - 1]


def _draw_respondents(
    panel: Panel, design: DesignSettings, errors: list[str]
) -> tuple[str, ...] | None:
    """Draw from the respondents present in every wave. None stands for everyone at each wave."""
    no_reference_error = (
        'design.task "impute" learns from the people who are not evaluated, and this study '
        "leaves none. Set design.respondents to a smaller number."
    )
    if design.respondents == "all":
        if design.task == "impute":
            errors.append(no_reference_error)
        return None
    eligible = np.flatnonzero((panel.row_indices >= 0).all(axis=1))
    count = design.respondents or min(DEFAULT_RESPONDENT_COUNT, len(eligible))
    if not len(eligible):
        errors.append(
            "nobody took part in every wave. List fewer in design.waves, or set "
            'design.respondents = "all" for everyone present at each wave.'
        )
    elif count > len(eligible):
        errors.append(
            f"design.respondents is {count}, but only {len(eligible)} people took part in every "
            f'wave. Set it to at most {len(eligible)}, or to "all".'
        )
    elif design.task == "impute" and count == len(panel.respondent_ids):
        errors.append(no_reference_error)
    # Each key depends only on the respondent's id, so a larger sample contains a smaller one.
    random_keys = hash_to_uniform(
        panel.respondent_hashes[eligible], Purpose.RESPONDENT_SAMPLE, design.seed
    )
    selected = np.sort(eligible[np.argsort(random_keys)[:count]])
    return tuple(panel.respondent_ids[index] for index in selected)
