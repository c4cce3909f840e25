"""Writing CSV files."""

import io

import pandas as pd
import pytest

from lifemem_local.survey.csv_writer import write_csv
from lifemem_local.survey.readers.small_tables import read_rows


def test_formulas_are_escaped_and_numbers_are_not(tmp_path):
    texts = ["=1+1", "@a", "-x", "-1", "+2.5", 'a "b"; c', "'=kept"]
    frame = pd.DataFrame({"text": texts, "n": -1.0})
    stream = io.StringIO()
    write_csv(frame, stream)
    assert stream.getvalue().splitlines()[1:] == [
        f"{cell},-1" for cell in ["'=1+1", "'@a", "'-x", "-1", "+2.5", '"a ""b""; c"', "''=kept"]
    ]
    write_csv(frame, tmp_path / "a.csv", byte_order_mark=True)
    assert [row["text"] for row in read_rows(tmp_path / "a.csv", ["text"])] == texts


@pytest.mark.parametrize(("encoding", "codec"), [(None, "utf-8-sig"), ("windows-1252", "cp1252")])
def test_byte_order_mark_is_written_only_in_utf8(tmp_path, encoding, codec):
    path = tmp_path / "a.csv"
    write_csv(pd.DataFrame({"job": ["café"]}), path, byte_order_mark=True, encoding=encoding)
    assert path.read_bytes() == "job\ncafé\n".encode(codec)
