"""Helpers that write and read small studies."""

from pathlib import Path

import pytest

from lifemem_local.config.study_file import parse_settings
from lifemem_local.core.errors import UserError
from lifemem_local.survey.event_files import build_events_frame
from lifemem_local.survey.panel.loading import read_panel


def write_file(path, text, encoding="utf-8"):
    path.write_bytes(text.encode(encoding))
    return path


def make_settings(files, *, variables=None, design=None, **data):
    table = {"data": {"files": files, "id": "id", **data}}
    table |= {"variables": variables or {}, "design": design or {}}
    return parse_settings(table, Path(), "study.toml")


def read_test_panel(files, **overrides):
    return read_panel(make_settings(files, **overrides))


def get_events(panel):
    return [tuple(row) for row in build_events_frame(panel).to_numpy()]


def get_answers(panel, name):
    """Return the answer labels by (respondent id, wave)."""
    options = panel.questions[name].options
    rows = zip(panel.row_respondent, panel.row_wave, panel.answers[name], strict=True)
    return {
        (panel.respondent_ids[p], panel.waves[w]): options[index].label
        for p, w, index in rows
        if index >= 0
    }


def get_options(panel, name):
    return [(option.code, option.label) for option in panel.questions[name].options]


def get_error_message(function, *arguments, **overrides):
    with pytest.raises(UserError) as exception_info:
        function(*arguments, **overrides)
    return str(exception_info.value)
