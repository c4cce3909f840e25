"""Writes men.dta, a labelled Stata file of the demo's real panel, to practise on."""

from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import pyreadstat

from lifemem_local.survey.drafting.demo import write_demo

with TemporaryDirectory() as scratch:
    directory = write_demo(Path(scratch)).parent
    men = pd.read_csv(directory / "wagepan.csv").query("year >= 1986")
    codebook = pd.read_csv(directory / "codebook.csv", index_col="variable")

value_labels = {
    name: {int(code): label for code, label in (item.split("=") for item in values.split("|"))}
    for name, values in codebook["values"].dropna().items()
}
pyreadstat.write_dta(
    men.astype(dict.fromkeys(value_labels, "int32")),
    "men.dta",
    column_labels=codebook["question"].to_dict(),
    variable_value_labels=value_labels,
)
print("Wrote men.dta")
