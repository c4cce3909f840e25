"""The Python API: one class whose methods mirror the commands.

Imports are lazy, so that a command loads only the libraries that it uses.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import IO, Any, Self
lazy from html import escape

lazy import pandas as pd

from lifemem_local.config.study_file import load_settings, parse_settings, serialize_settings
from lifemem_local.core.codes import normalize_cell
from lifemem_local.core.errors import UserError, translate_storage_errors
from lifemem_local.core.progress import Progress
lazy from lifemem_local.agents.ask import Reply, ask_agent
lazy from lifemem_local.agents.custom import create_agent, train_agents, update_events
lazy from lifemem_local.agents.forget import forget_respondent
lazy from lifemem_local.agents.http_server import AgentServer
lazy from lifemem_local.agents.interview import Interview
lazy from lifemem_local.agents.poll import draw_pilot, poll_agents, select_audience
lazy from lifemem_local.agents.poll_result import Poll
lazy from lifemem_local.agents.poll_storage import load_poll
lazy from lifemem_local.agents.prune import list_unused_adapters, prune_adapters
lazy from lifemem_local.agents.questions import build_question
lazy from lifemem_local.agents.session import AgentSession, SessionCache
lazy from lifemem_local.agents.timeline import Timeline, build_timeline
lazy from lifemem_local.config.settings import DataSettings, ModelSettings, Settings
lazy from lifemem_local.core.files import write_atomically
lazy from lifemem_local.core.types import Panel
lazy from lifemem_local.diagnostics.doctor import run_diagnostics
lazy from lifemem_local.export.results import export_adapter, export_results
lazy from lifemem_local.masking import select_respondents
lazy from lifemem_local.methods.registry import list_hub_models
lazy from lifemem_local.models import transfer
lazy from lifemem_local.models.catalogue import CATALOGUE
lazy from lifemem_local.models.costs import (
    describe_recommendation,
    estimate_default_helper_bytes,
    estimate_memory_bytes,
    recommend_model,
)
lazy from lifemem_local.models.download import resolve_model
lazy from lifemem_local.pipeline.check import Check, check_study
lazy from lifemem_local.pipeline.outputs import (
    RunSummary,
    build_result_tables,
    rebuild_outputs,
    score_run,
)
lazy from lifemem_local.pipeline.plan import plan_study
lazy from lifemem_local.pipeline.reword import reword_study
lazy from lifemem_local.pipeline.run import run_study
lazy from lifemem_local.pipeline.sweep import sweep_settings
lazy from lifemem_local.storage.run_directory import lock_run_directory
lazy from lifemem_local.survey.csv_writer import write_csv
lazy from lifemem_local.survey.drafting.demo import write_demo
lazy from lifemem_local.survey.drafting.draft import Draft, draft_study, write_template
lazy from lifemem_local.survey.event_files import (
    build_events_frame,
    read_custom_events,
    write_events,
)
lazy from lifemem_local.survey.panel.loading import read_panel
lazy from lifemem_local.survey.poll_file import read_poll

type Id = str | int
type AnyPath = str | PathLike[str]

type Conditions = str | Iterable[str] | Mapping[str, object]


class Study:
    """A survey, its study design, and the agents built from them.

    Models stay loaded between calls until `close`. Every method raises `UserError` for invalid
    input and `RunError` for a failure of the machine, such as a full disk.

    Args:
        study: The path of a study file, or a dictionary with the same sections.
        data: A data frame to use in place of `data.files`.
        changes: Overrides by dotted key, such as `{"design.seed": 1}`.
        progress: Receives progress and notes. The default logs notes and draws no bars.
    """

    draft: Draft  # Set by `init`: the files that it wrote, and what it guessed.

    def __init__(
        self,
        study: AnyPath | Mapping[str, Any] | None,
        *,
        data: pd.DataFrame | None = None,
        changes: Mapping[str, object] = {},
        progress: Progress | None = None,
    ) -> None:
        self._source = study if study is None or isinstance(study, Mapping) else Path(study)
        self._data = data
        self._overrides = dict(changes)
        self._progress = progress or Progress()
        self._run_directory: Path | None = None
        self._sessions: SessionCache | None = None
        self._chat_sessions: SessionCache | None = None  # Shared by all interviews.
        self._servers = ExitStack()
        self._summary: RunSummary | None = None
        if study is not None:
            self.settings = self._load_settings({})

    @classmethod
    def open(cls, folder: AnyPath, *, progress: Progress | None = None) -> Self:
        """Open the run directory `folder`. For custom agents, it need not exist yet."""
        study = cls(None, progress=progress)
        study._run_directory = Path(folder).expanduser()
        return study

    @classmethod
    @translate_storage_errors()
    def init(
        cls,
        *files: AnyPath,
        out: AnyPath = ".",
        template: str | None = None,
        single_wave: bool = False,
        progress: Progress | None = None,
        **data_settings: Any,
    ) -> Self:
        """Draft a study file and a codebook, and return that study.

        Args:
            files: The survey's data files.
            out: The output directory.
            template: The name of a built-in study to write, in place of reading `files`.
            single_wave: Read the file as one wave, whatever its column names suggest.
            progress: As in `Study`.
            data_settings: Values not to guess: `id`, `wave`, `columns`, `encoding` and `decimal`.
        """
        if single_wave:
            if len(files) > 1 or data_settings.get("wave") or data_settings.get("columns"):
                raise UserError("--single-wave takes one file, and neither --wave nor --columns.")
            data_settings["columns"] = ""
        if template:
            draft = write_template(template, Path(out))
        else:
            draft = draft_study(list(map(Path, files)), Path(out), DataSettings(**data_settings))
        draft = _append_recommended_model(draft)
        study = cls(draft.study, progress=progress)
        study.draft = draft
        return study

    @classmethod
    @translate_storage_errors()
    def demo(cls, out: AnyPath = "lifemem-demo", *, progress: Progress | None = None) -> Self:
        """Write the demo's data and study file to the directory `out`, and run it there."""
        with lock_run_directory(Path(out), create=True):
            study = cls(write_demo(Path(out)), progress=progress)
        study.run(out)
        return study

    @cached_property
    @translate_storage_errors()
    def settings(self) -> Settings:
        """The study's settings, or those stored in the run directory after `open`."""
        return self._load_settings({})

    @property
    def folder(self) -> Path:
        """The run directory."""
        if self._run_directory is None:
            raise UserError('This study has no run directory. Call run("results") or Study.open().')
        return self._run_directory

    @property
    def outcome(self) -> RunSummary:
        """The metrics, summary and report path of this object's last `run` or `report`."""
        if self._summary is None:
            raise UserError("Nothing has been scored yet. Call run() or report() first.")
        return self._summary

    @property
    def wording_file(self) -> Path:
        """The default output path of `reword`."""
        directory = self._source.parent if isinstance(self._source, Path) else Path()
        return self.settings.data.wording or directory / "wording.csv"

    @property
    def model_names(self) -> list[str]:
        """The Hugging Face names of the models that this study uses."""
        return list_hub_models(self.settings)

    @translate_storage_errors()
    def check(self) -> Check:
        """Validate the data and estimate the cost of a run, without loading a model."""
        return check_study(self.settings, self._data)

    @translate_storage_errors()
    def events(self, *respondents: Id) -> pd.DataFrame:
        """Return the events of `respondents`, or else of everyone."""
        return build_events_frame(self._read_panel(respondents))

    @translate_storage_errors()
    def write_events(self, stream: IO[Any], *respondents: Id) -> None:
        """Write `events(*respondents)` to `stream` as CSV, without holding it in memory."""
        write_events(self._read_panel(respondents), stream)
        stream.flush()

    @translate_storage_errors()
    def reword(self, out: AnyPath | None = None) -> pd.DataFrame:
        """Add model-written statements to the CSV file `out` (default: `wording_file`)."""
        path = Path(out) if out else self.wording_file
        return reword_study(self.settings, self._data, path, self._progress)

    @translate_storage_errors()
    def run(
        self,
        out: AnyPath | None = None,
        *,
        methods: str | Sequence[str] | None = None,
        task: str | None = None,
        respondents: int | str | None = None,
        seed: int | None = None,
    ) -> pd.DataFrame:
        """Fit, predict, score and report, reusing cached work. Return the metrics.

        Args:
            out: The run directory. Defaults to `folder`.
            methods: Overrides `design.methods`.
            task: Overrides `design.task`.
            respondents: Overrides `design.respondents`: a sample size, or "all".
            seed: Overrides `design.seed`.
        """
        design = {"methods": methods, "task": task, "respondents": respondents, "seed": seed}
        overrides = {f"design.{key}": value for key, value in design.items() if value is not None}
        plan = plan_study(self._load_settings(overrides), self._data)
        self._close_sessions()
        if out is not None:
            self._run_directory = Path(out).expanduser()
        self._summary = None
        self._summary = run_study(plan, self.folder, self._progress)
        return self._summary.metrics

    @translate_storage_errors()
    def sweep(self, values: Mapping[str, Sequence[object]], out: AnyPath) -> pd.DataFrame:
        """Run the study once for each value, and return all the metrics.

        Args:
            values: The values of each dotted key, such as `{"memory.top_k": [1, 5]}`.
            out: The output directory.
        """
        return sweep_settings(self._load_settings, values, self._data, Path(out), self._progress)

    @translate_storage_errors()
    def report(self) -> Path:
        """Rewrite the tables and the report without loading a model. Return the report's path."""
        self._summary = rebuild_outputs(self.folder, self._progress)
        return self._summary.report

    @translate_storage_errors()
    def tables(self) -> dict[str, pd.DataFrame]:
        """Return the run's tables by name: answers, probabilities, metrics and optional others."""
        with self._acquire_session() as session:
            return build_result_tables(score_run(session.store, session.run))

    @translate_storage_errors()
    def ask(
        self,
        respondent: Id,
        question: str,
        options: Iterable[object] = (),
        *,
        ordered: bool = False,
        wave: Id | None = None,
        method: str | None = None,
        events: str | Iterable[str] = (),
    ) -> Reply:
        """Ask one agent a question.

        Args:
            respondent: A respondent's id, or a custom agent's name.
            question: The question's text.
            options: The answers to assign probabilities to. With none, the reply is free text.
            ordered: Whether `options` form an ordinal scale.
            wave: The wave to answer as of. Defaults to the last.
            method: A method of the run. Defaults to its best.
            events: Hypothetical events, which apply to this call only.
        """
        parsed_question = build_question(question, _to_strings(options), ordered)
        respondent_id, wave = normalize_cell(respondent), _normalize_wave(wave)
        with self._acquire_session() as session:
            return ask_agent(
                session, respondent_id, parsed_question, wave, method, _to_strings(events)
            )

    @translate_storage_errors()
    def show(
        self, respondent: Id, *, wave: Id | None = None, search: str | None = None
    ) -> Timeline:
        """Return the profile and the events that one agent knows.

        Args:
            respondent: As in `ask`.
            wave: The last wave to include. Defaults to the newest.
            search: A topic. The result's `matches` are the events that it retrieves.
        """
        with self._acquire_session() as session:
            respondent_id = normalize_cell(respondent)
            return build_timeline(session, respondent_id, _normalize_wave(wave), search)

    @translate_storage_errors()
    def chat(
        self,
        respondent: Id,
        *,
        wave: Id | None = None,
        method: str | None = None,
        events: str | Iterable[str] = (),
    ) -> Interview:
        """Start an interview, in which each reply sees the earlier turns.

        Args:
            respondent: As in `ask`.
            wave: As in `ask`.
            method: As in `ask`.
            events: Hypothetical events, which apply to this interview only.
        """
        if self._chat_sessions is None:
            self._chat_sessions = SessionCache(self.folder, self._progress, store_texts=False)
        respondent_id, wave = normalize_cell(respondent), _normalize_wave(wave)
        interview = Interview(self._chat_sessions, respondent_id, wave, method)
        for event in _to_strings(events):
            interview.add_event(event)
        return interview

    @translate_storage_errors()
    def serve(
        self,
        port: int = 8400,
        api_key: str | None = None,
        *,
        wave: Id | None = None,
        method: str | None = None,
    ) -> AgentServer:
        """Start an OpenAI-compatible server on loopback, in a background thread.

        The result has `url`, `api_key`, `wait()` and `close()`. Requires the extra `serve`.

        Args:
            port: The TCP port, or 0 for any free one.
            api_key: The key that clients must send. Defaults to a random one.
            wave: The wave of requests that name none. Defaults to the last.
            method: As in `ask`.
        """
        if not all(map(find_spec, ("pydantic", "starlette", "uvicorn"))):
            raise UserError("serve needs an extra. Run `pip install 'lifemem-local[serve]'`.")
        sessions = SessionCache(self.folder, self._progress, store_texts=False)
        server = AgentServer(sessions, port, api_key, _normalize_wave(wave), method, self._progress)
        return self._servers.enter_context(server)

    @translate_storage_errors()
    def poll(
        self,
        questions: AnyPath | pd.DataFrame,
        *,
        by: str | None = None,
        name: str | None = None,
        wave: Id | None = None,
        method: str | None = None,
        where: Conditions = (),
        events: str | Iterable[str] = (),
        pilot: AnyPath | pd.DataFrame | None = None,
    ) -> Poll:
        """Ask every agent a table of questions, and store the answers.

        Args:
            questions: A file or a data frame in codebook form.
            by: A variable to store with the answers. `Poll.shares` can group by any other too.
            name: The name to store the poll under. Defaults to the file's stem.
            wave: As in `ask`.
            method: As in `ask`.
            where: Whom to ask: "sex=1", a list of such conditions, or {"region": [1, 2]}.
            events: Events to suppose for everyone, for this poll only.
            pilot: Real answers from a random sample, in the form that `draw_pilot` returns.
        """
        if isinstance(questions, str | PathLike):
            name = name or Path(questions).stem
        with self._acquire_session() as session:
            entries = read_poll(_to_table(questions), session.runtime.settings.data.encoding)
            audience = select_audience(
                session, _normalize_wave(wave), method, _to_conditions(where), _to_strings(events)
            )
            answers = None if pilot is None else _to_table(pilot)
            return poll_agents(session, audience, entries, name or "poll", by, answers)

    @translate_storage_errors()
    def draw_pilot(
        self,
        questions: AnyPath | pd.DataFrame,
        size: int,
        *,
        out: AnyPath | None = None,
        wave: Id | None = None,
        method: str | None = None,
        where: Conditions = (),
    ) -> pd.DataFrame:
        """Draw respondents at random, and return a table with blank columns for their answers.

        Args:
            questions: As in `poll`.
            size: The number of respondents. A larger draw starts with the same ones.
            out: A CSV file to write the table to, which must not exist yet.
            wave: As in `poll`.
            method: As in `poll`.
            where: As in `poll`.
        """
        if out is not None and Path(out).exists(follow_symlinks=False):
            raise UserError(f"{out} already exists and may hold real answers. Use another name.")
        with self._acquire_session() as session:
            encoding = session.runtime.settings.data.encoding
            entries = read_poll(_to_table(questions), encoding)
            audience = select_audience(
                session, _normalize_wave(wave), method, _to_conditions(where)
            )
            table = draw_pilot(session, audience, entries, size)
        if out is not None:
            write_csv(table, Path(out), byte_order_mark=True, encoding=encoding)
        return table

    @translate_storage_errors()
    def stored_poll(self, name: str) -> Poll:
        """Load the poll that was stored as `name`."""
        with self._acquire_session() as session:
            return load_poll(session.store, name)

    @translate_storage_errors()
    def new(self, name: str, profile: str, *, model: str | None = None) -> None:
        """Create a custom agent.

        Args:
            name: The agent's id.
            profile: A description of the agent, in free text.
            model: The base model, if the run directory has no agent yet.
        """
        create_agent(self.folder, normalize_cell(name), profile, model)

    @translate_storage_errors()
    def remember(
        self,
        name: Id,
        events: str | Iterable[str] | PathLike[str] | pd.DataFrame,
        *,
        wave: Id | None = None,
        remove: bool = False,
    ) -> int:
        """Add free-text events to an agent's memory. Return the number added or removed.

        Args:
            name: A respondent's id, or a custom agent's name.
            events: One text, several, or a `Path` or data frame with the columns text and wave.
            wave: The wave of events that have none. Defaults to the agent's last.
            remove: Remove the events instead.
        """
        rows: Sequence[tuple[str, str | None]]
        with self._acquire_session(exclusive=remove) as session:
            if isinstance(events, PathLike) or hasattr(events, "columns"):
                source = Path(events) if isinstance(events, PathLike) else events
                rows = read_custom_events(source, session.runtime.settings.data.encoding)
            else:
                rows = [(text, None) for text in _to_strings(events)]
            rows = [(text, row_wave or _normalize_wave(wave)) for text, row_wave in rows]
            return update_events(session, normalize_cell(name), rows, remove)

    @translate_storage_errors()
    def train(self, *names: Id) -> list[str]:
        """Train the adapters of `names` on their remembered events, and return their ids.

        With no `names`, trains every agent that has remembered events.
        """
        with self._acquire_session() as session:
            return train_agents(session, list(map(normalize_cell, names)))

    @translate_storage_errors()
    def export(
        self,
        *formats: str,
        poll: str | None = None,
        respondent: Id | None = None,
        wave: Id | None = None,
        method: str | None = None,
    ) -> list[Path]:
        """Write tables, charts or an adapter to `export/`, and return the paths.

        Args:
            formats: csv, parquet, stata, spss, sqlite or charts; for an adapter, gguf, peft or mlx.
            poll: Export only the poll of this name.
            respondent: Export this respondent's adapter.
            wave: The adapter's wave. Defaults to the last.
            method: The adapter's method. Defaults to the run's best.
        """
        if not all(isinstance(name, str) for name in formats):
            raise UserError('Give formats one by one, as in export("csv", "stata").')
        is_adapter = respondent is not None and poll is None
        if not is_adapter and (respondent, wave, method) != (None, None, None):
            raise UserError(
                "--respondent, with --wave and --method, chooses an adapter. Give it without "
                "--poll, or leave all three out to export tables."
            )
        with self._acquire_session() as session:
            if not is_adapter:
                return export_results(session, formats, poll)
            wave = _normalize_wave(wave)
            return export_adapter(session, normalize_cell(respondent), formats, wave, method)

    @translate_storage_errors()
    def forget(self, respondent: Id) -> None:
        """Permanently erase `respondent`, and refit whatever was fitted to their data."""
        self._close_sessions()
        forget_respondent(self.folder, normalize_cell(respondent), self._progress)

    @translate_storage_errors()
    def prune(self, *, dry_run: bool = False) -> list[Path]:
        """Return the adapters that the last run does not use, and delete them unless `dry_run`."""
        with self._acquire_session() as session:
            return list_unused_adapters(session) if dry_run else prune_adapters(session)

    @staticmethod
    @translate_storage_errors()
    def doctor(
        folder: AnyPath | None = None, *, self_test: bool = False, progress: Progress | None = None
    ) -> pd.DataFrame:
        """Return a row for each check. A row with an empty `fix` passed.

        Args:
            folder: A run directory to check as well. Its settings replace the defaults.
            self_test: Also convert, train and serve the model, which may download it.
            progress: As in `Study`.
        """
        run_directory = None if folder is None else Path(folder)
        return pd.DataFrame(run_diagnostics(run_directory, self_test, progress))

    @staticmethod
    @translate_storage_errors()
    def models() -> pd.DataFrame:
        """Return the installed models."""
        columns = ["name", "kind", "size", "path"]
        return pd.DataFrame(transfer.list_installed_models(), columns=columns)

    @staticmethod
    def list_known_models() -> pd.DataFrame:
        """Return the language models known to work, and the bytes of memory that training needs."""
        helper_bytes = estimate_default_helper_bytes(Settings())
        rows = [
            (
                entry.name,
                estimate_memory_bytes(entry.parameters, ModelSettings(), True, helper_bytes),
            )
            for entry in CATALOGUE
        ]
        return pd.DataFrame(rows, columns=["name", "training_memory"])

    @staticmethod
    @translate_storage_errors()
    def download_models(*names: str, progress: Progress | None = None) -> dict[str, Path]:
        """Download `names`, or else the default models. Return their paths by name."""
        return {
            name: resolve_model(name, progress or Progress()).path
            for name in names or _list_default_models()
        }

    @staticmethod
    @translate_storage_errors()
    def remove_model(name: str, *, confirm: Callable[[Sequence[Path]], bool] | None = None) -> int:
        """Delete a downloaded model and its conversions. Return the number of bytes freed.

        Args:
            name: The model's name or path. Of a path, only the conversions are deleted.
            confirm: Called with the paths to delete. If it returns False, they are kept.
        """
        paths = transfer.list_removable_paths(name)
        return transfer.remove_model_paths(paths) if confirm is None or confirm(paths) else 0

    @staticmethod
    @translate_storage_errors()
    def pack_models(folder: AnyPath, *names: str, progress: Progress | None = None) -> list[str]:
        """Copy `names`, or else the default models, to the directory `folder`. Return the names."""
        selected_names = list(names) or _list_default_models()
        transfer.pack_models(selected_names, Path(folder), progress or Progress())
        return selected_names

    @staticmethod
    @translate_storage_errors()
    def unpack_models(folder: AnyPath, *, progress: Progress | None = None) -> list[str]:
        """Verify and install the models packed in the directory `folder`. Return their names."""
        return transfer.unpack_models(Path(folder), progress or Progress())

    @translate_storage_errors()
    def close(self) -> None:
        """Stop any servers, and release the models and the database until the next call."""
        self._close_sessions()
        self._servers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        paths = {"study": self._source, "folder": self._run_directory}
        fields = (f"{key}={str(path)!r}" for key, path in paths.items() if isinstance(path, Path))
        return f"Study({', '.join(fields)})"

    def _repr_html_(self) -> str:
        title = f"<p><code>{escape(repr(self))}</code></p>"
        return title + (self._summary._repr_html_() if self._summary else "")

    def _acquire_session(self, *, exclusive: bool = False) -> AbstractContextManager[AgentSession]:
        self._sessions = self._sessions or SessionCache(self.folder, self._progress)
        return self._sessions.acquire(exclusive=exclusive)

    def _close_sessions(self) -> None:
        for sessions in filter(None, (self._sessions, self._chat_sessions)):
            sessions.close()
        self._sessions = self._chat_sessions = None

    def _read_panel(self, respondents: Sequence[Id]) -> Panel:
        panel = read_panel(self.settings, self._data)
        return select_respondents(panel, map(normalize_cell, respondents)) if respondents else panel

    def _load_settings(self, overrides: Mapping[str, object]) -> Settings:
        overrides, source = self._overrides | dict(overrides), self._source
        if isinstance(source, Path):
            return load_settings(source, overrides)
        if source is None:
            with self._acquire_session() as session:
                source = serialize_settings(session.runtime.settings)
        return parse_settings(source, Path(), "the study", overrides)


def _normalize_wave(wave: Id | None) -> str | None:
    return None if wave is None else normalize_cell(wave)


def _to_table(table: AnyPath | pd.DataFrame) -> Path | pd.DataFrame:
    return Path(table) if isinstance(table, str | PathLike) else table


def _to_conditions(where: Conditions) -> list[str]:
    if not isinstance(where, Mapping):
        return _to_strings(where)
    return [
        f"{name}={','.join(_to_strings(values if isinstance(values, Iterable) else [values]))}"
        for name, values in where.items()
    ]


def _to_strings(values: str | Iterable[object]) -> list[str]:
    return [values] if isinstance(values, str) else list(map(str, values))


def _append_recommended_model(draft: Draft) -> Draft:
    """Add a [model] section for this computer to the drafted study file."""
    model = recommend_model()
    sentences = describe_recommendation(model)
    lines = ["", "[model]", *(f"# {text}" for text in sentences), f'name = "{model.name}"', ""]
    with write_atomically(draft.study, 0o666) as temporary_path:
        temporary_path.write_bytes(draft.study.read_bytes() + "\n".join(lines).encode())
    return draft._replace(guesses=(*draft.guesses, f"Model: {model.name}. {' '.join(sentences)}"))


def _list_default_models() -> list[str]:
    """List the models of the demo, and those that `init` and `new` choose on this computer."""
    recommended = (recommend_model(trains).name for trains in (True, False))
    return list(dict.fromkeys([*list_hub_models(Settings()), *recommended]))
