"""An open run directory: its survey respondents and custom agents, ready to be questioned."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from lifemem_local.core.codes import get_comparison_key
from lifemem_local.core.errors import UserError, format_suggestion
from lifemem_local.core.hashing import compute_cache_key
from lifemem_local.core.progress import Progress
from lifemem_local.core.types import CustomEvent, Ints, Panel
from lifemem_local.masking import MaskedPanel, mask_panel
from lifemem_local.methods.base import Method, Predictor
from lifemem_local.methods.registry import (
    PERSONAL_ADAPTER_METHOD,
    RECOMMENDED_METHOD,
    choose_default_method,
    get_method,
)
from lifemem_local.results import HeldOutScore
from lifemem_local.runtime import ModelRuntime
from lifemem_local.storage.database import Store
from lifemem_local.storage.erasure import ERASURE_COUNT
from lifemem_local.storage.panels import load_custom_events, load_custom_profiles
from lifemem_local.storage.run_directory import lock_respondent_data, open_store
from lifemem_local.storage.runs import (
    Run,
    decode_assessment,
    has_run,
    load_run,
    load_stored_settings,
)
from lifemem_local.storage.vectors import use_temporary_vectors
lazy from lifemem_local.methods.record import add_record_reader

NEXT_WAVE = "next"  # In a forecast, the wave after the data.
FIRST_CUSTOM_WAVE = "1"


class AgentSession:
    """Caches masked panels, fitted methods and models. Obtain one from `SessionCache`."""

    def __init__(self, store: Store, progress: Progress) -> None:
        self.store = store
        self.run_directory = store.path.parent
        self._revision = self._read_revision()
        self.has_survey = has_run(store)
        self.runtime = ModelRuntime(store, load_stored_settings(store), progress)
        self._masked_panels: dict[str, MaskedPanel] = {}
        self._predictors: dict[tuple[str, str], Predictor] = {}

    def close(self) -> None:
        self.runtime.close()
        self.store.close()

    def is_current(self) -> bool:
        """Return False once a run or an erasure, in any process, has made the caches stale."""
        return self._revision == self._read_revision()

    def _read_revision(self) -> object:
        metadata = [self.store.get_metadata(name) for name in ("run", "settings", ERASURE_COUNT)]
        return self.store.path.stat().st_ino, metadata

    @cached_property
    def run(self) -> Run:
        return load_run(self.store)

    @cached_property
    def assessment(self) -> tuple[HeldOutScore, ...]:
        """The held-out scores of the run's first method that assesses itself."""
        for name, keys in self.run.keys.items() if self.has_survey else ():
            if get_method(name).has_self_assessment:
                return decode_assessment(self.store.load(keys[-1]) or {})
        return ()

    @property
    def custom_profiles(self) -> dict[str, str]:
        return load_custom_profiles(self.store)

    def list_agents(self) -> list[str]:
        survey_ids = self.run.panel.respondent_ids if self.has_survey else ()
        return [*self.custom_profiles, *survey_ids]

    def list_custom_events(self, respondent: str) -> list[CustomEvent]:
        return [
            event for event in load_custom_events(self.store) if event.respondent_id == respondent
        ]

    def require_agent(self, respondent: str) -> None:
        if respondent not in (agents := self.list_agents()):
            raise UserError(
                f'{self.run_directory} has no agent "{respondent}".'
                f"{format_suggestion(respondent, self.custom_profiles)} "
                + (f"Its agents include {', '.join(agents[:5])}. " if agents else "")
                + "`lifemem new` creates a custom agent."
            )

    def compute_run_hash(self, method_name: str) -> str:
        """Hash the data, settings and models behind the method's answers in the stored run."""
        return compute_cache_key(self.run.keys.get(method_name) if self.has_survey else None)

    def has_adapter(self, respondent: str) -> bool:
        """Whether `run` or `train` has written a personal adapter, under any settings."""
        return respondent in self.store.list_sources("adapter")

    def select_method(self, name: str | None, respondent: str | None = None) -> Method:
        """Return the method `name`, or the default, if it can answer for `respondent`."""
        if respondent in self.custom_profiles or not self.has_survey:
            method = get_method(name) if name else PERSONAL_ADAPTER_METHOD
            if not method.supports_custom_agents:
                raise UserError(
                    f"{method.name} uses a survey's other respondents, and a custom agent has "
                    f"none. Use --method {PERSONAL_ADAPTER_METHOD.name}."
                )
            return method
        method = get_method(name) if name else choose_default_method(self.run.keys)
        has_trained_adapter = method is PERSONAL_ADAPTER_METHOD and (
            self.has_adapter(respondent or "")
            or any(event.trained for event in self.list_custom_events(respondent or ""))
        )
        command = f"lifemem run STUDY --out {self.run_directory} --methods"
        if method.name not in self.run.keys and not has_trained_adapter:
            raise UserError(
                f"The run in {self.run_directory} has no {method.name}. Choose from "
                f"{', '.join(self.run.keys)}, or add it with `{command} {method.name}`."
            )
        if name is None and not method.uses_language_model:
            raise UserError(
                f"The run in {self.run_directory} has only baselines, which cannot answer a new "
                f"question. Add a method with `{command} {RECOMMENDED_METHOD.name}`."
            )
        return method

    def get_predictor(
        self, method: Method, masked_panel: MaskedPanel, respondent_indices: Ints
    ) -> Predictor:
        """Fit `method`. A fit that is shared by all respondents is kept for the session."""
        if method.supports_custom_agents:
            predictor = method.fit(masked_panel, respondent_indices, self.runtime)
            is_custom_agent = not masked_panel.panel.questions
            if is_custom_agent and method is PERSONAL_ADAPTER_METHOD:
                return add_record_reader(predictor, masked_panel, self.runtime)
            return predictor
        key = method.name, masked_panel.panel.waves[-1]
        if key not in self._predictors:
            survey_only = masked_panel.with_custom_events(())
            self._predictors[key] = method.fit(survey_only, respondent_indices, self.runtime)
        return self._predictors[key]

    def get_agent_panel(self, respondent: str, wave: str | None) -> tuple[MaskedPanel, int]:
        """Return the panel that `respondent` answers from at `wave`, and their index in it."""
        self.require_agent(respondent)
        if respondent in self.custom_profiles:
            return self._build_custom_panel(respondent, wave), 0
        masked_panel = self.get_survey_panel(wave)
        if respondent not in masked_panel.panel.index_by_id:
            raise UserError(
                f"Nothing is known of {respondent} as of wave {masked_panel.panel.waves[-1]}. "
                "Choose a later --wave."
            )
        return masked_panel, masked_panel.panel.index_by_id[respondent]

    def get_survey_panel(self, wave: str | None) -> MaskedPanel:
        """Return the survey as masked for `wave` (default: the newest), with custom events."""
        panel, design = self.run.panel, self.run.settings.design
        is_forecast = design.task == "forecast"
        if is_forecast:
            panel = replace(panel, waves=(*panel.waves, NEXT_WAVE))
        wave = self._match_wave(panel.waves[1:] if is_forecast else panel.waves, wave)
        if wave not in self._masked_panels:
            wave_index = panel.waves.index(wave)
            evaluated_indices = self.run.sample.get_respondent_indices(panel, wave_index)
            self._masked_panels[wave] = mask_panel(panel, design, evaluated_indices, wave_index)
        visible = self._masked_panels[wave].panel
        return self._masked_panels[wave].with_custom_events(
            event
            for event in load_custom_events(self.store)
            if event.wave in visible.waves and event.respondent_id in visible.index_by_id
        )

    def resolve_event_wave(self, respondent: str, wave: str | None) -> str:
        """Return the wave of a custom event: `wave` as stored, or the respondent's newest."""
        self.require_agent(respondent)
        if respondent in self.custom_profiles:
            return self._build_custom_panel(respondent, wave).panel.waves[-1]
        return self._match_wave(self.run.panel.waves, wave)

    def _match_wave(self, valid_waves: Sequence[str], wave: str | None) -> str:
        if wave is None:
            return valid_waves[-1]
        for candidate in valid_waves:
            if get_comparison_key(candidate).casefold() == get_comparison_key(wave).casefold():
                return candidate
        raise UserError(
            f'The wave "{wave}" is not valid for this command in {self.run_directory}. '
            f"Choose from {', '.join(valid_waves)}."
        )

    def _build_custom_panel(self, name: str, wave: str | None) -> MaskedPanel:
        """Return a panel that holds one custom agent and no survey rows."""
        events = self.list_custom_events(name)
        if wave is None:
            wave = max((event.wave for event in events), key=int, default=FIRST_CUSTOM_WAVE)
        elif not (wave.isascii() and wave.isdigit() and len(wave) < 10):
            raise UserError(
                f'A custom agent\'s waves are whole numbers, and "{wave}" is not one. '
                "Use 1, 2, 3 or years."
            )
        events = [event for event in events if int(event.wave) <= int(wave)]
        waves = tuple(sorted({str(int(wave)), *(event.wave for event in events)}, key=int))
        no_rows, profiles = np.zeros(0, dtype=np.int64), {name: self.custom_profiles[name]}
        panel = Panel((name,), waves, no_rows, no_rows, {}, {}, custom_profiles=profiles)
        return MaskedPanel(panel, "unasked", np.array([0]), {}).with_custom_events(events)


class SessionCache:
    """Keeps one `AgentSession` open between operations, and locks its data during each."""

    def __init__(
        self, run_directory: Path, progress: Progress, *, store_texts: bool = True
    ) -> None:
        """Without `store_texts`, new texts such as questions are embedded in memory only."""
        self._store_texts = store_texts
        self._run_directory = run_directory
        self._progress = progress
        self._session: AgentSession | None = None

    @contextmanager
    def acquire(self, *, exclusive: bool = False) -> Iterator[AgentSession]:
        """Yield a current session for one operation. No erasure runs until the block ends.

        Do not nest calls or use the session after the block: a server acquires it per request.
        """
        with lock_respondent_data(self._run_directory, self._progress, exclusive=exclusive):
            if self._session is None or not self._session.is_current():
                self.close()
                self._session = AgentSession(open_store(self._run_directory), self._progress)
            if not self._store_texts:
                use_temporary_vectors(self._session.store)
            yield self._session

    def close(self) -> None:
        if self._session is not None:
            self._session.close()
            self._session = None
