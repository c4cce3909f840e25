"""Scores a stored run, and writes its tables and report. No model is loaded."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
lazy import pandas as pd

from lifemem_local.core.progress import Progress
from lifemem_local.results import Cell, Results, StoredPrediction
from lifemem_local.storage.database import Store
from lifemem_local.storage.output_files import RESULT_FILES, delete_output_files, stage_output_files
from lifemem_local.storage.run_directory import lock_run_directory
from lifemem_local.storage.runs import Run, load_results, load_run
lazy from lifemem_local.evaluation.comparisons import (
    build_ablations_table,
    build_comparisons_table,
    build_metrics_table,
)
lazy from lifemem_local.evaluation.scores import Scores
lazy from lifemem_local.report.page import write_report
lazy from lifemem_local.survey.csv_writer import write_csv

KEY_COLUMNS = ["method", "respondent", "wave", "question"]


@dataclass(frozen=True, eq=False)
class RunSummary:
    metrics: pd.DataFrame
    summary: list[str]  # The report's first sentences.
    report: Path

    def _repr_html_(self) -> str:
        main_metrics = self.metrics[self.metrics["metric"].isin(["person_auc", "log_loss"])]
        table = main_metrics.drop(columns="decoding").round(3).to_html(index=False)
        return "".join(f"<p>{escape(sentence)}</p>" for sentence in self.summary) + table


def score_run(store: Store, run: Run) -> Scores:
    return Scores(load_results(store, run))


def write_outputs(store: Store, run: Run, progress: Progress) -> RunSummary:
    report_path = store.path.with_name("report.html")
    with progress.stage("Scoring and reporting", 2) as advance:
        scores = score_run(store, run)
        tables = build_result_tables(scores)
        advance(1)
        with stage_output_files(store) as staging_directory:
            for name, table in tables.items():
                write_csv(table, staging_directory / f"{name}.csv")
            summary = write_report(scores, staging_directory / "report.html")
        advance(1)
    return RunSummary(tables["metrics"], summary, report_path)


def write_answers(store: Store, results: Results) -> None:
    """Replace a run's result files with only the tables of answers and probabilities."""
    delete_output_files(store, *RESULT_FILES)
    with stage_output_files(store) as staging_directory:
        write_csv(_build_answers_table(results), staging_directory / "answers.csv")
        write_csv(_build_probabilities_table(results), staging_directory / "probabilities.csv")


def rebuild_outputs(run_directory: Path, progress: Progress) -> RunSummary:
    with lock_run_directory(run_directory) as store:
        return write_outputs(store, load_run(store), progress)


def remove_exported_results(store: Store) -> None:
    """Delete the exported tables and charts, which a new run makes stale."""
    patterns = [f"export/{Path(name).stem}.*" for name in RESULT_FILES]
    delete_output_files(store, *patterns, "export/charts/*", "export/*.sqlite")


def build_result_tables(scores: Scores) -> dict[str, pd.DataFrame]:
    """Return the tables by file stem. An optional table is omitted if it has no rows."""
    results = scores.results
    assessment = [
        asdict(score) for method in results.methods.values() for score in method.assessment
    ]
    optional_tables = {
        "comparisons": build_comparisons_table(scores),
        "ablations": build_ablations_table(scores),
        "self_assessment": pd.DataFrame(assessment),
    }
    return {
        "answers": _build_answers_table(results),
        "probabilities": _build_probabilities_table(results),
        "metrics": build_metrics_table(scores),
    } | {name: table for name, table in optional_tables.items() if len(table)}


def _build_answers_table(results: Results) -> pd.DataFrame:
    frames = []
    for keys, cell, prediction in _iterate_predictions(results):
        # NO_ANSWER (-1) indexes the final None.
        codes = np.array([*(option.code for option in cell.question.options), None], dtype=object)
        answers = {"human": cell.human, "greedy": prediction.greedy, "sampled": prediction.sampled}
        frames.append(pd.DataFrame(keys | {name: codes[answers[name]] for name in answers}))
    return _concatenate_frames(frames, [*KEY_COLUMNS, "human", "greedy", "sampled"])


def _build_probabilities_table(results: Results) -> pd.DataFrame:
    frames = []
    for keys, cell, prediction in _iterate_predictions(results):
        codes = np.array([option.code for option in cell.question.options], dtype=object)
        columns = {
            "respondent": np.repeat(keys["respondent"], len(codes)),
            "option": np.tile(codes, len(cell.respondent_indices)),
            "probability": prediction.probabilities.ravel().astype(np.float64),
        }
        frames.append(pd.DataFrame(keys | columns))
    return _concatenate_frames(frames, [*KEY_COLUMNS, "option", "probability"])


def _iterate_predictions(
    results: Results,
) -> Iterator[tuple[dict[str, Any], Cell, StoredPrediction]]:
    """Yield the values of `KEY_COLUMNS`, the cell and the prediction of each method and cell."""
    ids = np.array(results.panel.respondent_ids, dtype=object)
    for name, method_results in results.methods.items():
        for cell, prediction in zip(results.cells, method_results.answers, strict=True):
            keys = (
                name,
                ids[cell.respondent_indices],
                results.panel.waves[cell.wave],
                cell.question.name,
            )
            yield dict(zip(KEY_COLUMNS, keys, strict=True)), cell, prediction


def _concatenate_frames(frames: list[pd.DataFrame], columns: list[str]) -> pd.DataFrame:
    return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(columns=columns)
