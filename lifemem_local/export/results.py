"""`export`: results, polls, charts and adapters in the formats of other programs."""

from collections.abc import Collection, Iterator, Sequence
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from lifemem_local.agents.poll_result import Poll
from lifemem_local.agents.poll_storage import load_poll, slugify
from lifemem_local.agents.session import AgentSession
from lifemem_local.core.errors import UserError, format_suggestion
from lifemem_local.core.hashing import compute_cache_key
from lifemem_local.core.types import Lora
from lifemem_local.evaluation.scores import Scores
from lifemem_local.export.adapters import ADAPTER_SUFFIXES, write_adapter_export
from lifemem_local.export.database import DATABASE_NAME, export_database
from lifemem_local.export.tables import TABLE_SUFFIXES, Table, write_table
from lifemem_local.methods.registry import RECOMMENDED_METHOD
from lifemem_local.pipeline.outputs import build_result_tables, score_run
from lifemem_local.storage.output_files import stage_output_files
from lifemem_local.storage.polls import list_poll_names
from lifemem_local.storage.run_directory import lock_run_directory
lazy from lifemem_local.report.page import write_charts

CHARTS, SQLITE = "charts", "sqlite"
ADAPTER_FORMATS = tuple(ADAPTER_SUFFIXES)
FORMATS = (*TABLE_SUFFIXES, SQLITE, CHARTS, *ADAPTER_FORMATS)
FORMAT_ALIASES = {"dta": "stata", "sav": "spss", "svg": CHARTS, "pdf": CHARTS, "mlx-lm": "mlx"}
COLUMN_DESCRIPTIONS = {
    "method": "How the agents were built",
    "respondent": "Respondent whose agent answered",
    "human": "The real person's answer",
    "greedy": "Simulated: the agent's most likely answer",
    "sampled": "Simulated: an answer drawn from the agent's probabilities",
    "probability": "Simulated: the agent's probability of this option",
    "simulated": "1: this row describes agents, not people",
    "low": "Lower end of the 95% interval",
    "high": "Upper end of the 95% interval",
}


def _parse_formats(names: Sequence[str], allowed: Collection[str]) -> list[str]:
    """Resolve aliases in `names`, drop duplicates, and reject formats not in `allowed`."""
    names = [FORMAT_ALIASES.get(name, name) for name in map(str.lower, names)]
    for name in names:
        if name not in FORMATS:
            raise UserError(
                f'There is no format "{name}".{format_suggestion(name, FORMATS)} '
                f"Choose from {', '.join(FORMATS)}."
            )
        if name not in allowed:
            raise UserError(
                f"{name} holds one respondent's adapter. Add --respondent."
                if name in ADAPTER_FORMATS
                else f"{name} does not go with --respondent or --poll here. "
                f"Choose from {', '.join(allowed)}."
            )
    return list(dict.fromkeys(names))


def export_results(session: AgentSession, formats: Sequence[str], poll: str | None) -> list[Path]:
    """Export the run and its polls, or only `poll`. The default formats are CSV and charts."""
    includes_run = poll is None and (session.has_survey or not list_poll_names(session.store))
    run_formats = [CHARTS] if includes_run else []
    allowed_formats = [*TABLE_SUFFIXES, *([SQLITE] if poll is None else []), *run_formats]
    formats = _parse_formats(formats, allowed_formats) or ["csv", *run_formats]
    table_formats = [name for name in formats if name in TABLE_SUFFIXES]
    paths: list[Path] = []
    with (
        lock_run_directory(session.run_directory) as store,
        stage_output_files(store) as staging_root,
    ):
        directory = staging_root / "export"
        polls = list(_select_polls(session, poll))
        tables = {f"poll-{item.name}": Table(*item.build_labelled_table()) for item in polls}
        tables |= {
            f"{kind}-{item.name}": Table(frame.assign(simulated=1), COLUMN_DESCRIPTIONS)
            for item in polls
            for kind, frame in item.build_estimate_tables().items()
        }
        # Custom agents alone have no run, but can fill a database.
        is_scored = includes_run and (session.has_survey or SQLITE not in formats)
        scores = score_run(store, session.run) if is_scored else None
        if scores and table_formats:
            tables |= dict(_build_labelled_tables(scores))
        if scores and CHARTS in formats:
            paths += write_charts(scores, directory / CHARTS)
        if SQLITE in formats:
            paths.append(export_database(session, scores, polls, directory / DATABASE_NAME))
        for table_format, (name, table) in product(table_formats, tables.items()):
            paths.append(write_table(table, table_format, directory / name))
    if not paths:
        raise UserError(
            f"{session.run_directory} has nothing to export in that format. Charts need targets "
            "and at least five evaluated people."
        )
    return [session.run_directory / path.relative_to(staging_root) for path in paths]


def _select_polls(session: AgentSession, selected_name: str | None) -> Iterator[Poll]:
    """Yield the poll `selected_name`, or else every poll that the current agents answered."""
    for name in list_poll_names(session.store) if selected_name is None else [selected_name]:
        poll = load_poll(session.store, name)
        if poll.source_run_hash != session.compute_run_hash(poll.method):
            message = f'The poll "{poll.name}" was answered by the agents of an earlier run.'
            if selected_name is None:
                session.runtime.progress.note(f"{message} It is left out unless --poll names it.")
                continue
            session.runtime.progress.note(message)
        yield poll


def _build_labelled_tables(scores: Scores) -> Iterator[tuple[str, Table]]:
    panel = scores.results.panel
    labels = pd.Series(
        {
            (name, option.code): option.label
            for name in panel.targets
            for option in panel.questions[name].options
        },
        dtype=object,
    )
    question_texts = {name: panel.questions[name].text for name in panel.targets}
    for name, frame in build_result_tables(scores).items():
        if frame.empty:
            continue
        descriptions = dict(COLUMN_DESCRIPTIONS)
        # One column holds the codes of many questions, so their labels need a column too.
        for column in frame.columns.intersection(["human", "greedy", "sampled", "option"]):
            codes = pd.MultiIndex.from_frame(frame[["question", column]])
            frame[f"{column}_label"] = labels.reindex(codes).to_numpy()
            descriptions[f"{column}_label"] = f"{descriptions.get(column, column)}, in words"
        if "respondent" in frame:
            frame["question_text"] = frame["question"].map(question_texts)
        yield name, Table(frame.assign(simulated=1), descriptions)


def export_adapter(
    session: AgentSession,
    respondent: str,
    formats: Sequence[str],
    wave: str | None,
    method: str | None,
) -> list[Path]:
    """Export one respondent's adapter. The default format is GGUF."""
    formats = _parse_formats(formats, ADAPTER_FORMATS) or ["gguf"]
    with (
        lock_run_directory(session.run_directory) as store,
        stage_output_files(store) as staging_root,
    ):
        lora, method, wave = _load_adapter(session, respondent, wave, method)
        name = f"adapter-{method}-{wave}-{respondent}"
        if slugify(name) != name:  # Distinct ids can have the same slug.
            name = f"{slugify(name)}-{compute_cache_key(name)[:8]}"
        stem, runtime = staging_root / "export" / name, session.runtime
        paths = [
            write_adapter_export(lora, runtime.model, adapter_format, stem, runtime.progress)
            for adapter_format in formats
        ]
    return [session.run_directory / path.relative_to(staging_root) for path in paths]


def _load_adapter(
    session: AgentSession, respondent: str, wave: str | None, method: str | None
) -> tuple[Lora, str, str]:
    """Return the adapter, and `method` and `wave` with their defaults resolved."""
    masked_panel, respondent_index = session.get_agent_panel(respondent, wave)
    selected = session.select_method(method, respondent)
    if not selected.requires_training:
        raise UserError(
            f"{selected.name} has no adapters. Use --method lifemem or {RECOMMENDED_METHOD.name}."
        )
    predictor = session.get_predictor(selected, masked_panel, np.array([respondent_index]))
    lora = predictor.get_adapter(masked_panel, respondent_index)
    if lora is None:
        raise UserError(
            f"{respondent} has no adapter as of wave {masked_panel.panel.waves[-1]}. "
            "Choose a later --wave, or run `lifemem train`."
        )
    return lora, selected.name, masked_panel.panel.waves[-1]
