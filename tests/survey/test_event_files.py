"""Reading files of custom events."""

import pytest

from lifemem_local.survey.event_files import read_custom_events
from tests.survey.studies import get_error_message, write_file


def test_text_file_has_one_event_per_line(tmp_path):
    path = write_file(tmp_path / "n.txt", "\ufeff- You moved, twice.\r\n\r\n---\r\n You  wed. ")
    assert read_custom_events(path) == [("You moved, twice.", None), ("You wed.", None)]
    assert "has no events" in get_error_message(read_custom_events, write_file(path, "\n"))


def test_single_column_table_can_contain_commas(tmp_path):
    path = write_file(tmp_path / "n.csv", "Text\nYou moved, twice.\n")
    assert read_custom_events(path) == [("You moved, twice.", None)]


@pytest.mark.parametrize("last", ["Total,3", "2,TOTAL", "Text,Wave"])
def test_total_and_repeated_header_are_rejected(tmp_path, last):
    events = "text,wave\nYou moved.,1\nTotal strangers helped you.,2\n"
    assert "row 4" in get_error_message(
        read_custom_events, write_file(tmp_path / "n.csv", events + last)
    )
    assert read_custom_events(write_file(tmp_path / "n.csv", events))[1] == (
        "Total strangers helped you.",
        "2",
    )
