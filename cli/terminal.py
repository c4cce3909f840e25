"""Terminal output: progress on stderr, text and tables on stdout."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import click
lazy from rich import progress
lazy from rich.cells import cell_len
lazy from rich.console import Console

from lifemem_local.core.formatting import format_duration
from lifemem_local.core.progress import Progress

LOG_INTERVAL_SECONDS = 15
PRIOR_SECONDS = 30  # The weight of the cost model, against the observed speed.
OVERRUN_FACTOR = 1.25  # An unfinished step is assumed to take at least this times its time so far.


class RunTimer:
    """Estimates a run's remaining time, rescaling `step_seconds` by the speed observed so far."""

    def __init__(self, step_seconds: Sequence[float]) -> None:
        self._pending_seconds = list(step_seconds)
        self._expected_so_far = 0.0
        self._start_time = self._step_start_time = time.monotonic()

    def __str__(self) -> str:
        """Evaluated whenever the bar is drawn, so it stays current between a stage's steps."""
        return f"about {format_duration(self.estimate_progress()[1])} remaining"

    def finish_step(self) -> None:
        self._expected_so_far += self._pending_seconds.pop(0)
        self._step_start_time = time.monotonic()

    def estimate_progress(self) -> tuple[float, float]:
        """Return the fraction of the run that is complete, and the remaining seconds."""
        now, (current, *later) = time.monotonic(), self._pending_seconds or [0]
        expected = self._expected_so_far + PRIOR_SECONDS
        actual = self._step_start_time - self._start_time + PRIOR_SECONDS
        step_elapsed = now - self._step_start_time
        step_total = max(current * actual / expected, OVERRUN_FACTOR * step_elapsed)
        slowdown = (actual + step_total) / (expected + current)
        remaining = step_total - step_elapsed + slowdown * sum(later)
        elapsed = now - self._start_time
        return elapsed / (elapsed + remaining or 1), remaining


class TerminalProgress(Progress):
    """Draws progress bars if stderr is a terminal, and otherwise logs a line periodically."""

    def __init__(self) -> None:
        self._subjects: list[str] = []
        self._run: tuple[progress.TaskID, RunTimer] | None = None
        self._bars = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.fields[remaining]}"),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )

    @contextmanager
    def working_on(self, subject: str) -> Iterator[None]:
        self._subjects.append(subject)
        try:
            yield
        finally:
            self._subjects.pop()

    @contextmanager
    def track_run(self, step_seconds: Sequence[float]) -> Iterator[Callable[[], None]]:
        timer = RunTimer(step_seconds)
        with self._show_bar("Whole run", 100) as task:
            self._run = task, timer
            self._update_run_bar()
            try:
                yield timer.finish_step
            finally:
                self._run = None

    @contextmanager
    def stage(self, title: str, total: int) -> Iterator[Callable[[int], None]]:
        title = sanitize_text(": ".join([*self._subjects, title]))
        start_time = log_time = time.monotonic()
        completed = 0

        def advance(step_count: int) -> None:
            nonlocal completed, log_time
            completed += step_count
            now = time.monotonic()
            seconds = (now - start_time) / (completed or 1) * (total - completed)
            remaining = f"{format_duration(seconds)} remaining"
            self._bars.update(task, completed=completed, remaining=remaining)
            run_status = self._update_run_bar()
            is_due = 0 < completed < total and now - log_time > LOG_INTERVAL_SECONDS
            if is_due and not self._bars.console.is_terminal:
                log_time = now
                self.note(f"{title}: {completed:,}/{total:,}, {remaining}{run_status}")

        with self._show_bar(title, total) as task:
            yield advance
        if (seconds := time.monotonic() - start_time) > 1:
            self.note(f"{title}: done in {format_duration(seconds)}{self._update_run_bar()}")

    def note(self, message: str) -> None:
        text = sanitize_text(message)
        self._bars.console.print(text, markup=False, highlight=False, soft_wrap=True)

    @contextmanager
    def _show_bar(self, title: str, total: int) -> Iterator[progress.TaskID]:
        bars, is_terminal = self._bars, self._bars.console.is_terminal
        task = bars.add_task(title, total=total, remaining="")
        if is_terminal:
            bars.start()
        try:
            yield task
        finally:
            bars.remove_task(task)
            if is_terminal and not bars.tasks:
                bars.stop()

    def _update_run_bar(self) -> str:
        """Update the overall bar, if there is one, and return its status for a log line."""
        if self._run is None:
            return ""
        task, timer = self._run
        self._bars.update(task, completed=100 * timer.estimate_progress()[0], remaining=timer)
        return f" (whole run: {timer})"


def sanitize_text(value: object) -> str:
    """Replace control characters with spaces, so that survey text cannot send escape sequences."""
    return "".join(char if char.isprintable() or char == "\n" else " " for char in str(value))


def print_lines(*lines: str) -> None:
    for line in lines:
        click.echo(sanitize_text(line))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns. No cell is truncated, whatever the terminal's width."""
    lines = [[sanitize_text(cell).replace("\n", " ") for cell in row] for row in [header, *rows]]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for index, line in enumerate(lines):
        cells = zip(line, widths, strict=True)
        padded_cells = (cell + " " * (width - cell_len(cell)) for cell, width in cells)
        click.secho("  ".join(padded_cells).rstrip(), bold=index == 0)
    click.echo()
