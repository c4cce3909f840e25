"""The interface through which long-running jobs report progress."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager


class Progress:
    """Logs messages and shows no progress bars. The command line subclasses it."""

    @contextmanager
    def stage(self, title: str, total: int) -> Iterator[Callable[[int], None]]:
        """Yield a callback that takes the number of steps just completed, out of `total`."""
        yield lambda steps: None

    @contextmanager
    def track_run(self, step_seconds: Sequence[float]) -> Iterator[Callable[[], None]]:
        """Yield a callback for the end of each step of a run, given their expected durations."""
        yield lambda: None

    @contextmanager
    def working_on(self, subject: str) -> Iterator[None]:
        """Prefix the titles of nested stages with `subject`."""
        yield

    def note(self, message: str) -> None:
        """Show `message` to the user. It must not contain survey data."""
        logging.getLogger("lifemem_local").warning(message)
