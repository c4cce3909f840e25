"""`sweep`: runs a study for several values of a setting, sharing work through one store."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import pandas as pd

from lifemem_local.config.settings import Settings
from lifemem_local.core.errors import UserError
from lifemem_local.core.progress import Progress
from lifemem_local.evaluation.comparisons import build_metrics_table
from lifemem_local.methods.registry import select_methods
from lifemem_local.pipeline.check import check_methods_fit_memory
from lifemem_local.pipeline.outputs import score_run
from lifemem_local.pipeline.plan import plan_study
from lifemem_local.pipeline.run import predict_all_waves
from lifemem_local.report.score_charts import write_sweep_chart
from lifemem_local.storage.output_files import SWEEP_FILES, check_output_paths, stage_output_files
from lifemem_local.storage.run_directory import lock_run_directory
from lifemem_local.survey.csv_writer import write_csv


def sweep_settings(
    load_settings: Callable[[Mapping[str, object]], Settings],
    values: Mapping[str, Sequence[object]],
    frame: pd.DataFrame | None,
    output_directory: Path,
    progress: Progress,
) -> pd.DataFrame:
    """Vary each dotted key of `values` separately. `load_settings` applies one override."""
    if not values or not all(isinstance(v, list | tuple | range) and v for v in values.values()):
        raise UserError("Give a setting and its values, such as --set memory.top_k=1,5,10.")
    variants = {
        key: {str(value): load_settings({key: value}) for value in values[key]} for key in values
    }
    # Validate every variant before the first one runs, which can take hours.
    for key, settings_by_value in variants.items():
        _check_setting_is_used(key, list(settings_by_value.values()))
        for settings in settings_by_value.values():
            plan = plan_study(settings, frame)
            check_methods_fit_memory(settings, plan.methods)
            if not plan.panel.targets:
                raise UserError(f"{settings.source}: a sweep needs variables.targets to score.")
    tables = []
    with lock_run_directory(output_directory, create=True) as store:
        check_output_paths(store, SWEEP_FILES)
        for key, settings_by_value in variants.items():
            for value, settings in settings_by_value.items():
                with progress.working_on(f"{key} = {value}"):
                    run = predict_all_waves(plan_study(settings, frame), store, progress)
                table = build_metrics_table(score_run(store, run))
                table.insert(0, "setting", key)
                table.insert(1, "value_of_setting", value)
                tables.append(table)
        metrics = pd.concat(tables, ignore_index=True)
        with stage_output_files(store) as staging_directory:
            write_csv(metrics, staging_directory / "sweep.csv")
            write_sweep_chart(metrics, staging_directory / "sweep.svg")
    return metrics


def _check_setting_is_used(key: str, variants: list[Settings]) -> None:
    """Raise if no method reads `key`, as identical rows would suggest that it has no effect."""
    if key.partition(".")[0] not in ("memory", "adapter", "plus") or len(variants) < 2:
        return
    methods = select_methods(variants[0].design)
    # Model names stand in for their hashes, so that no model has to be installed.
    cache_keys = {
        method.compute_cache_key(settings, method.get_model_names(settings), ())
        for method in methods
        for settings in variants
    }
    if len(cache_keys) == len(methods):
        raise UserError(
            f"{key} changes nothing for {', '.join(method.name for method in methods)}. "
            "The paper's settings need --methods lifemem, and [plus] needs lifemem-plus."
        )
