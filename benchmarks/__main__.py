"""`python -m benchmarks [NAME ...]`: prints a table for each comparison."""

import argparse
import platform
from importlib import import_module
from inspect import signature
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.harness import compare_sides
from lifemem_local.core.errors import UserError
from lifemem_local.models.hardware import get_thread_count

# Each is a module with `list_comparisons()`, imported only if chosen, since each has its own peers.
NAMES = "training", "answering", "retrieval", "reading", "plus"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}")
    parser.add_argument("--study", type=Path, help="a study file to use in place of the demo's")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="less work in each round")
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"no benchmark is called {', '.join(unknown)}; choose from {', '.join(NAMES)}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    print(f"{platform.platform()}, {get_thread_count()} threads, median of {options.rounds} rounds")
    with TemporaryDirectory() as directory:
        for name in options.names or NAMES:
            listed = import_module(f"benchmarks.{name}").list_comparisons
            for comparison in listed(options.study) if signature(listed).parameters else listed():
                try:
                    table = compare_sides(
                        comparison, Path(directory), options.rounds, options.quick
                    )
                except UserError as error:
                    parser.error(str(error))
                print(f"\n{table}", flush=True)


if __name__ == "__main__":
    main()
