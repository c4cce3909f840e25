"""`lifemem init`, on real downloads and on generated files of real surveys' shapes."""

import csv
import re

import numpy as np
import pandas as pd
import pyreadstat
from click.testing import CliRunner

from lifemem_local.cli.main import lifemem
from lifemem_local.config.settings import DataSettings
from lifemem_local.config.study_file import load_settings
from lifemem_local.pipeline.plan import draw_sample
from lifemem_local.survey.drafting.draft import draft_study, write_template
from lifemem_local.survey.panel.loading import read_panel
from tests.shared_data import shared
from tests.survey.studies import get_answers, get_error_message, get_events, get_options, write_file

RESPONDENT_COUNT = 120
SCALE = {1: "Very good", 2: "Good", 3: "Poor"}


def load_draft(draft, **overrides):
    """Return the settings and panel of a drafted study, and assert that `run` could sample it."""
    settings = load_settings(draft.study, overrides)
    panel = read_panel(settings)
    assert draw_sample(panel, settings).respondents
    return settings, panel


def draw_column(*codes, seed=0):
    return np.random.default_rng(seed).choice(codes, RESPONDENT_COUNT)


def test_nls_download_matches_its_codebook_frequencies(tmp_path):
    directory = shared("data/nlsy97-raw")
    draft = draft_study([directory], tmp_path)
    assert load_draft(draft)[1].profile == ("KEY_SEX", "KEY_BDATE_Y", "KEY_RACE_ETHNICITY")
    panel = load_draft(draft, **{"variables.exclude": []})[1]
    with draft.codebook.open(encoding="utf-8-sig") as file:
        locations = {
            pair[5:]: (row["variable"], pair[:4])
            for row in csv.DictReader(file)
            for pair in row["columns"].split("|")
        }
    items = re.split(r"^([A-Z]\d{5}\.\d\d) ", next(directory.glob("*.cdb")).read_text(), flags=re.M)
    assert len(locations) == len(items) // 2 - 1
    for reference, text in zip(items[3::2], items[4::2], strict=True):
        name, year = locations[reference.replace(".", "")]
        indices = panel.get_answers_by_wave(name)[:, panel.waves.index(year)]
        codes = np.array([int(o.code) for o in panel.questions[name].options])[
            indices[indices >= 0]
        ]
        counts = re.findall(r"^ +(\d+) {2,}(\d+)(?: TO (\d+))?", text.split("-------")[0], re.M)
        for count, low, high in counts:
            is_in_range = (codes >= int(low)) & (codes <= int(high or low))
            assert is_in_range.sum() == int(count), (reference, low)
            codes = codes[~is_in_range]
        assert len(codes) == (0 if counts else len(panel.respondent_ids))


def test_roles_are_detected_and_design_variables_are_excluded(tmp_path):
    columns = {
        "pidp": ("Person identifier", np.arange(RESPONDENT_COUNT) + 9000),
        "hidp": ("Household identifier", np.arange(RESPONDENT_COUNT) // 2),
        "intnum": ("Interviewer number", draw_column(11, 12)),
        "indinus_xw": ("Cross-sectional weight", np.linspace(0.2, 3, RESPONDENT_COUNT)),
        "remark": ("Remark", [f"Some words of my own, {n}" for n in range(RESPONDENT_COUNT)]),
        "sex": ("Sex", draw_column(1, 2)),
        "health": ("General health", draw_column(1, 2, 3, -9)),
        "weight": ("Weight in pounds", draw_column(*range(100, 250), -9)),
        "partyid": ("Party id", draw_column(1, 2)),
        "visits": ("Number of visits", draw_column(0, 1, 2, 98)),
    }
    for wave in "ab":
        wave_columns = {
            name if name == "pidp" else f"{wave}_{name}": c for name, c in columns.items()
        }
        pyreadstat.write_dta(
            pd.DataFrame({name: cells for name, (_, cells) in wave_columns.items()}),
            str(tmp_path / f"{wave}_indresp.dta"),
            column_labels=[label for label, _ in wave_columns.values()],
            variable_value_labels={f"{wave}_health": SCALE | {-9: "missing"}},
        )
    settings, panel = load_draft(draft_study(sorted(tmp_path.glob("*.dta")), tmp_path))
    assert (settings.data.id, settings.data.missing, panel.waves) == ("pidp", ("-9",), ("a", "b"))
    assert (panel.profile, panel.targets) == (("sex",), ("health",))
    assert panel.events == ("partyid", "visits", "weight")
    assert [code for code, _ in get_options(panel, "visits")] == ["0", "1", "2"]


def test_wide_panel_with_tagged_missing_values(tmp_path):
    frame = pd.DataFrame({"id_1": np.arange(RESPONDENT_COUNT)})
    for wave in "123":
        frame[f"id_{wave}"] = np.arange(RESPONDENT_COUNT) + 1000 * int(wave)
        frame[f"sex_{wave}"] = draw_column(1, 2)
        frame[f"age_{wave}"] = draw_column(*range(18, 80))
        frame[f"happy_{wave}"] = pd.Series(draw_column(1, 2, 3, 0), dtype=object).replace(0, "i")
    happy = [name for name in frame if "happy" in name]
    pyreadstat.write_dta(
        frame,
        str(tmp_path / "panel.dta"),
        variable_value_labels=dict.fromkeys(happy, SCALE | {"i": "IAP"}),
        missing_user_values={name: ["i"] for name in happy},
    )
    _, panel = load_draft(draft_study([tmp_path / "panel.dta"], tmp_path))
    assert panel.waves == ("1", "2", "3")
    assert set(panel.questions) == {"sex", "age", "happy"}
    assert set(get_answers(panel, "happy").values()) == set(SCALE.values())


def test_r_csv_with_row_names_and_na(tmp_path):
    rows = (
        '"","id","year","age","job"\n"1",5,2001,30,"vet"\n"2",5,2002,31,NA\n"3",6,2001,NA,"vet"\n'
    )
    panel = load_draft(draft_study([write_file(tmp_path / "r.csv", rows)], tmp_path))[1]
    assert get_answers(panel, "job") == {("5", "2001"): "vet", ("6", "2001"): "vet"}


def test_rows_are_numbered_without_an_id_column(tmp_path):
    path = write_file(tmp_path / "a.csv", "sex,happy\nm,yes\nf,no\nm,no\n")
    panel = load_draft(draft_study([path], tmp_path))[1]
    assert get_answers(panel, "sex") == {("1", "1"): "m", ("2", "1"): "f", ("3", "1"): "m"}


def test_drafted_codebook_uses_the_data_encoding(tmp_path):
    path = write_file(tmp_path / "a.csv", "id;café\n1;thé\n2;eau\n", "windows-1252")
    panel = load_draft(draft_study([path], tmp_path, DataSettings(encoding="windows-1252")))[1]
    assert get_events(panel)[0][2:4] == ("café", "thé")


def test_init_prints_the_layout_and_never_overwrites(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_file(tmp_path / "a.csv", "pid,year,job\n1,2020,cook\n1,2021,vet\n")
    codebook_path = write_file(tmp_path / "codebook.csv", "mine")
    assert 'long, with the wave in "year"' in CliRunner().invoke(lifemem, "init a.csv").output
    study_path = write_file(tmp_path / "study.toml", "edited")
    result = CliRunner().invoke(lifemem, "init a.csv")
    assert (result.exit_code, codebook_path.read_text(), study_path.read_text()) == (
        2,
        "mine",
        "edited",
    )


def load_template(name, directory):
    draft = write_template(name, directory)
    header = draft.study.read_text().split("[data]")[0]
    assert header.startswith("# Check your data's terms")
    assert "list of items is unknown" in header
    return draft, pd.read_csv(draft.codebook, dtype=str).fillna("")


def test_understanding_society_template(tmp_path):
    draft, codebook = load_template("understanding-society", tmp_path)
    for seed, wave in enumerate("abc"):
        names = [f"{wave}_{name}" for name in [*codebook["variable"], "scghqa", "hidp"]]
        frame = pd.DataFrame(dict.fromkeys(names, np.roll(draw_column(1, 2, 3, -8), -seed)))
        pyreadstat.write_dta(
            frame.assign(pidp=np.arange(RESPONDENT_COUNT) + seed),
            str(tmp_path / f"{wave}_indresp.dta"),
            variable_value_labels=dict.fromkeys(names, SCALE | {-8: "proxy"}),
        )
    _, panel = load_draft(draft, **{"design.respondents": 10})
    assert panel.waves == ("a", "b", "c")
    assert "scghqa" in panel.events
    assert "hidp" not in panel.questions
    assert [label for _, label in get_options(panel, "finnow")] == list(SCALE.values())


def test_add_health_template(tmp_path):
    draft, codebook = load_template("add-health", tmp_path)
    waves = {wave: {"AID": [f"{n:08}" for n in range(RESPONDENT_COUNT)]} for wave in "1234"}
    for row in codebook.itertuples():
        for pair in row.columns.split("|"):
            waves[pair[0]][pair[2:]] = (
                draw_column(1, 6, 96) if "96" in row.missing else draw_column(1, 6)
            )
    for wave, columns in waves.items():
        pyreadstat.write_dta(pd.DataFrame(columns), str(tmp_path / f"wave{wave}.dta"))
    _, panel = load_draft(draft, **{"design.respondents": 10})
    assert "00000001" in panel.respondent_ids
    assert set(get_answers(panel, "general_health").values()) == {"Excellent"}
    assert set(get_answers(panel, "smoking_days").values()) == {"1", "6"}


def test_unknown_template_suggests_a_name(tmp_path):
    assert 'Did you mean "add-health"?' in get_error_message(write_template, "addhealth", tmp_path)
