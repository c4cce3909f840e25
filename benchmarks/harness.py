"""Runs the product and its peers in turn, each in a process of its own, and compares them."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

# Given a scratch folder and whether to keep it short: sets up, yields 0, does the timed work,
# then yields the number of units done.
Job = Callable[[Path, bool], Iterator[float]]
POLL_SECONDS = 0.25  # Looking at memory more often takes time from the job.


@dataclass(frozen=True)
class Side:
    name: str
    job: Job
    goal: float | None = None  # For a peer: its time over the product's.
    available: bool = True


@dataclass(frozen=True)
class Comparison:
    work: str
    unit: str
    product: Side
    peers: tuple[Side, ...]


@dataclass(frozen=True)
class Timing:
    seconds: float  # For one unit, by the clock.
    cpu_seconds: float
    peak_bytes: int


def measure_side(job: Job, directory: Path, quick: bool) -> Timing:
    """Memory is the most that the job's processes held together, set-up included."""
    peak = 0
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        running = pool.submit(_time_side, job, directory, quick)
        while wait([running], timeout=POLL_SECONDS).not_done:
            with suppress(psutil.Error):
                (worker,) = multiprocessing.active_children()
                peak = max(peak, sum(p.memory_info().rss for p in _list_process_tree(worker.pid)))
        return Timing(*running.result(), peak)


def compare_sides(comparison: Comparison, directory: Path, rounds: int, quick: bool) -> str:
    """A Markdown table of medians. Sides take turns, so a busy spell falls on all of them."""
    sides = [side for side in (comparison.product, *comparison.peers) if side.available]
    runs = [[measure_side(side.job, directory, quick) for side in sides] for _ in range(rounds)]
    lines = [
        f"| {comparison.work} | Seconds | CPU seconds | Peak MB | Ratio (range) | Goal |",
        "|---|---|---|---|---|---|",
    ]
    for index, side in enumerate(sides):
        ratios = [run[index].seconds / run[0].seconds for run in runs]
        ratio = statistics.median(ratios)
        cells = [
            side.name,
            f"{statistics.median(run[index].seconds for run in runs):.3g}",
            f"{statistics.median(run[index].cpu_seconds for run in runs):.3g}",
            f"{statistics.median(run[index].peak_bytes for run in runs) / 1e6:,.0f}",
            f"{ratio:.2f}× ({min(ratios):.2f} to {max(ratios):.2f})" if index else "",
            f"{side.goal:.3g}×, {'met' if ratio >= side.goal else 'missed'}" if side.goal else "",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join([*lines, "", f"Times are for one unit of work ({comparison.unit})."])


def _time_side(job: Job, directory: Path, quick: bool) -> tuple[float, float]:
    steps = job(directory, quick)
    next(steps)
    cpu, clock = _get_cpu_seconds(), time.perf_counter()
    units = next(steps)
    taken = (time.perf_counter() - clock) / units, (_get_cpu_seconds() - cpu) / units
    next(steps, None)  # Lets the job clean up.
    return taken


def _list_process_tree(pid: int | None = None) -> list[psutil.Process]:
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]


def _get_cpu_seconds() -> float:
    return sum(sum(process.cpu_times()[:4]) for process in _list_process_tree())
