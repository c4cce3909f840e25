"""`python -m benchmarks.survey_files FILE`: writes a made-up wave of a large household survey."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import pyreadstat

MISSING = {-9: "missing", -8: "inapplicable", -2: "refusal", -1: "don't know"}
_SCALE = {1: "Never", 2: "Rarely", 3: "Sometimes", 4: "Often", 5: "Always"}


def write_survey(path: Path, people: int, variables: int, exact: bool = True) -> None:
    """Nine variables in ten are labelled scales. The rest are counts and amounts of money.

    Amounts are `exact` to the penny, so that few are alike, or else in tens, as people report them.
    """
    rng = np.random.default_rng(0)
    columns = {"pidp": np.arange(people, dtype=np.int32) * 680 + 68_001_367}
    labels, values = {"pidp": "Cross-wave person identifier"}, {}
    for number in range(1, variables):
        name = f"item{number}"
        if number % 50 == 0:
            column = rng.lognormal(7, 1, people).round(2 if exact else -1)
            labels[name], values[name] = f"Monthly income from source {number}", MISSING
        elif number % 10 == 0:
            column = rng.integers(0, 300, people, dtype=np.int16)
            labels[name], values[name] = f"Number of visits to place {number}", MISSING
        else:
            column = rng.integers(1, 6, people, dtype=np.int8)
            labels[name] = f"How often do you take part in activity {number}?"
            values[name] = MISSING | _SCALE
        skipped = np.flatnonzero(rng.random(people) < 0.3)
        column[skipped] = rng.choice(list(MISSING), len(skipped))
        columns[name] = column
    frame = pd.DataFrame(columns)
    if path.suffix == ".dta":
        frame.to_stata(
            path, write_index=False, version=118, variable_labels=labels, value_labels=values
        )
    elif path.suffix == ".sav":
        pyreadstat.write_sav(
            frame, str(path), column_labels=labels, variable_value_labels=values, row_compress=True
        )
    else:
        frame.to_csv(path, index=False)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.survey_files", description=__doc__)
    parser.add_argument("file", type=Path, help="a .dta, .sav or .csv file")
    parser.add_argument("--people", type=int, default=55_000)
    parser.add_argument("--variables", type=int, default=3000)
    options = parser.parse_args()
    write_survey(options.file, options.people, options.variables)


if __name__ == "__main__":
    main()
