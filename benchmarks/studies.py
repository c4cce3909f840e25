"""The study that a benchmark works on: the user's, or the whole of the demo's survey."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from lifemem_local.config.settings import DesignSettings, Settings
from lifemem_local.config.study_file import load_settings
from lifemem_local.core.progress import Progress
from lifemem_local.core.types import Question
from lifemem_local.masking import MaskedPanel, mask_panel
from lifemem_local.pipeline.plan import plan_study
from lifemem_local.runtime import ModelRuntime
from lifemem_local.storage.run_directory import lock_run_directory
from lifemem_local.survey.drafting.demo import write_demo


def load_study_settings(study: Path | None, directory: Path) -> Settings:
    if study:
        return load_settings(study)
    (directory / "wagepan").mkdir(exist_ok=True)
    demo = load_settings(write_demo(directory / "wagepan"))
    design = DesignSettings(evaluate=("1987",), respondents="all")
    return replace(demo, design=design, variables=replace(demo.variables, events=None))


def mask_scored_waves(settings: Settings) -> list[tuple[MaskedPanel, list[Question]]]:
    """What is visible at each scored wave, and what is asked then."""
    plan = plan_study(settings)
    panel, sample = plan.panel, plan.sample
    return [
        (
            mask_panel(panel, settings.design, sample.get_respondent_indices(panel, wave), wave),
            [cell.question for cell in sample.build_cells(panel, wave)],
        )
        for wave in map(panel.waves.index, sample.waves)
    ]


@contextmanager
def open_runtime(directory: Path, settings: Settings) -> Iterator[ModelRuntime]:
    with (
        lock_run_directory(directory, create=True) as store,
        ModelRuntime(store, settings, Progress()) as runtime,
    ):
        yield runtime


@contextmanager
def open_empty_runtime(settings: Settings, directory: Path | None = None) -> Iterator[ModelRuntime]:
    """With a new store, so that no round finds an earlier one's work."""
    with (
        TemporaryDirectory(dir=directory) as scratch,
        open_runtime(Path(scratch), settings) as runtime,
    ):
        yield runtime
