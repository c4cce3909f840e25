"""A small generated panel, and studies of it that run on tiny random models."""

import json
from contextlib import contextmanager

import numpy as np
import pandas as pd
from click.testing import CliRunner

from lifemem_local.cli.main import lifemem
from lifemem_local.core.progress import Progress

WAVES = (2001, 2002, 2003)
TABLES = ("answers.csv", "probabilities.csv", "metrics.csv")
CODEBOOK = """variable,label,question,type,values
sex,Sex,What is your sex?,nominal,1=Male|2=Female
sleep,Sleep,Do you sleep well?,nominal,1=Yes|0=No
walks,Walks,How often do you walk?,ordinal,1=Never|2=Weekly|3=Daily
tired,Tired,Are you often tired?,nominal,1=Yes|0=No
income,Income,What is your income?,numeric,
health,Health,How is your health?,ordinal,1=Poor|2=Fair|3=Good
happy,Happy,Are you happy?,nominal,1=Yes|0=No
"""


def generate_panel_frame(people=30):
    """One hidden trait drives every answer. Ids are long and incomes unique, to search for."""
    random = np.random.default_rng(0)
    trait = np.repeat(random.normal(size=people), len(WAVES))

    def answers(*cuts):
        return np.digitize(trait + 0.6 * random.normal(size=len(trait)), cuts)

    return pd.DataFrame(
        {
            "id": np.repeat([f"respondent-{n:02}-{7919 * n:09}" for n in range(people)], 3),
            "year": np.tile(WAVES, people),
            "sex": np.repeat(random.integers(1, 3, people), len(WAVES)),
            "sleep": answers(0),
            "walks": answers(-0.5, 0.5) + 1,
            "tired": 1 - answers(0),
            "income": 700_001 + 37 * random.permutation(len(trait)),
            "health": answers(-0.5, 0.5) + 1,
            "happy": answers(0),
        }
    )


def write_study(directory, models, frame=None, **sections):
    """`sections` add to the study or replace its keys, as in design={"seed": 1}."""
    directory.mkdir(exist_ok=True)
    (generate_panel_frame() if frame is None else frame).to_csv(
        directory / "panel.csv", index=False
    )
    (directory / "codebook.csv").write_text(CODEBOOK)
    study = {
        "data": {"files": ["panel.csv"], "codebook": "codebook.csv", "id": "id", "wave": "year"},
        "variables": {"profile": ["sex"], "targets": ["health", "happy"]},
        "design": {"respondents": 4, "methods": ["profile", "lifemem"]},
        "model": {"name": str(models / "chat"), "quantization": "F32", "backend": "torch"},
        "memory": {"encoder": str(models / "encoder"), "top_k": 2},
        "adapter": {"learning_rate": 0.01, "epochs": 1, "replay": 1},
        "plus": {"steps": 3, "rank": 8, "layers": 1, "entailment": ""},
    }
    lines = []
    for name, keys in study.items():
        settings = keys | sections.get(name, {})
        lines += [f"[{name}]", *(f"{key} = {json.dumps(value)}" for key, value in settings.items())]
    (directory / "study.toml").write_text("\n".join(lines))
    return directory / "study.toml"


def run_cli(*arguments, code=0, **options):
    """Runs `lifemem` in this process."""
    result = CliRunner().invoke(
        lifemem, list(map(str, arguments)), catch_exceptions=False, **options
    )
    assert result.exit_code == code, result.output
    return result


def read_output_tables(directory):
    return {name: (directory / name).read_text() for name in TABLES}


def list_adapter_files(directory):
    return {file.name: file.stat().st_mtime_ns for file in directory.glob("adapters/*")}


class RecordingProgress(Progress):
    def __init__(self):
        self.stages, self.notes = [], []

    @contextmanager
    def stage(self, title, total):
        self.stages.append((title, total))
        yield lambda steps: None

    def note(self, message):
        self.notes.append(message)

    def total(self, title):
        return sum(total for name, total in self.stages if name == title)
