"""`chat`: a conversation with one agent, and its transcript."""

from collections.abc import Callable, Iterable
from itertools import count
from os.path import lexists
from pathlib import Path
from typing import Self

from lifemem_local.agents.ask import Reply, ask_agent
from lifemem_local.agents.poll_storage import slugify
from lifemem_local.agents.questions import add_hypothetical_events, build_question, validate_text
from lifemem_local.agents.session import SessionCache
from lifemem_local.core.codes import normalize_cell
from lifemem_local.core.errors import UserError, translate_storage_errors
from lifemem_local.core.files import write_atomically
from lifemem_local.core.hashing import compute_cache_key
from lifemem_local.methods.base import TextRequest
from lifemem_local.storage.output_files import stage_output_files
from lifemem_local.storage.run_directory import lock_run_directory

TRANSCRIPT_DIRECTORY = "transcripts"


def get_transcript_directory(respondent: str) -> Path:
    """Return the path, relative to the run directory, of `respondent`'s transcripts."""
    name = slugify(respondent)
    if name != respondent:  # Distinct ids can have the same slug.
        name += f".{compute_cache_key(respondent)[:8]}"
    return Path(TRANSCRIPT_DIRECTORY, name)


class Interview:
    """A conversation in which each free-text reply sees the earlier turns. See `Study.chat`."""

    def __init__(
        self, sessions: SessionCache, respondent: str, wave: str | None, method: str | None
    ) -> None:
        self._sessions = sessions
        self.respondent = respondent
        self.events: list[str] = []  # Hypothetical events, which apply to every later question.
        self.replies: list[Reply] = []  # Of all waves, for the transcript.
        self._history: list[tuple[str, str]] = []
        with sessions.acquire() as session:
            self.wave = session.get_agent_panel(respondent, wave)[0].panel.waves[-1]
            self.method = session.select_method(method, respondent).name

    @translate_storage_errors()
    def ask(
        self,
        question: str,
        options: Iterable[object] = (),
        *,
        ordered: bool = False,
        on_text: Callable[[str], None] | None = None,
    ) -> Reply:
        """Ask the next question.

        Args:
            question: The question's text.
            options: As in `Study.ask`. Earlier turns do not change the probabilities, and the most
                probable option becomes this turn's reply.
            ordered: Whether `options` form an ordinal scale.
            on_text: Called with each further piece of a free-text reply, as it is generated.
        """
        labels = [options] if isinstance(options, str) else list(map(str, options))
        parsed = build_question(question, labels, ordered)
        request = TextRequest(tuple(self._history), on_text=on_text)
        with self._sessions.acquire() as session:
            reply = ask_agent(
                session, self.respondent, parsed, self.wave, self.method, self.events, request
            )
        self.replies.append(reply)
        self._history.append((reply.question, _get_answer(reply)))
        return reply

    @translate_storage_errors()
    def set_wave(self, wave: str | int) -> None:
        """Answer as of `wave` from now on. A change drops the earlier turns from the context."""
        with self._sessions.acquire() as session:
            masked_panel, _ = session.get_agent_panel(self.respondent, normalize_cell(wave))
        if masked_panel.panel.waves[-1] != self.wave:
            self.wave, self._history = masked_panel.panel.waves[-1], []

    @translate_storage_errors()
    def add_event(self, text: str) -> None:
        """Suppose the event `text` in every later question. It is not stored."""
        text = validate_text(text, "event")
        with self._sessions.acquire() as session:
            masked_panel, _ = session.get_agent_panel(self.respondent, self.wave)
            method = session.select_method(self.method, self.respondent)
            add_hypothetical_events(masked_panel, [self.respondent], [text], method)  # Validates.
        self.events.append(text)

    def reset(self) -> None:
        """Drop the earlier turns and the hypothetical events from the context."""
        self._history, self.events = [], []

    def format_transcript(self) -> str:
        lines = [
            f"SIMULATED interview with the agent of {self.respondent}, by {self.method}.",
            "A language model wrote these replies. They are not the words of a real person.",
        ]
        context = None
        for reply in self.replies:
            if context != (context := (reply.wave, reply.supposed_events)):
                lines += ["", f"[As of wave {reply.wave}]"]
                lines += [f"[Supposing: {event}]" for event in reply.supposed_events]
            lines += ["", f"Interviewer: {reply.question}"]
            lines.append(f"Simulated agent: {' '.join(_get_answer(reply).split())}")
            lines += [f"  {value:.3f}  {option}" for option, value in reply.probabilities.items()]
        return "\n".join(lines) + "\n"

    @translate_storage_errors()
    def save(self, name: str = "interview") -> Path:
        """Write the transcript to a new file in the run directory, and return its path.

        If `name` is taken, a number is appended. `forget` deletes the file.
        """
        if not self.replies:
            raise UserError("The transcript is empty. Ask a question before saving it.")
        with self._sessions.acquire() as session:
            session.require_agent(self.respondent)  # They may have been forgotten meanwhile.
            root, directory = session.run_directory, get_transcript_directory(self.respondent)
            with lock_run_directory(root) as store, stage_output_files(store) as staging_root:
                suffixes = (f"-{number}" if number > 1 else "" for number in count(1))
                candidates = (directory / f"{slugify(name)}{suffix}.txt" for suffix in suffixes)
                path = next(path for path in candidates if not lexists(root / path))
                with write_atomically(staging_root / path) as temporary_path:
                    temporary_path.write_text(self.format_transcript(), encoding="utf-8")
        return root / path

    def close(self) -> None:
        """Release the models. A later question loads them again."""
        self._sessions.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()


def _get_answer(reply: Reply) -> str:
    if reply.text is not None:
        return reply.text
    return max(reply.probabilities, key=reply.probabilities.__getitem__)
