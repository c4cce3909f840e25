"""Opens text files, locates a table's header row, and converts read errors to `UserError`."""

import bz2
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import median_high
from typing import IO, Any, NamedTuple

from lifemem_local.core.codes import parse_number
from lifemem_local.core.errors import UserError

HEADER_SEARCH_ROWS = 50
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


class HeaderMatch(NamedTuple):
    expected_name_count: int
    width: int
    row: int


def find_header(rows: list[list[str]], expected_names: Collection[str]) -> HeaderMatch:
    """Return the row with the most `expected_names`, or else the first that resembles a header."""
    keys = {name.casefold() for name in expected_names}
    widths = [sum(map(bool, cells)) for cells in rows]
    match_counts = [len(keys.intersection(map(str.casefold, cells))) for cells in rows]
    if any(match_counts):
        row = match_counts.index(max(match_counts))
        return HeaderMatch(match_counts[row], widths[row], row)
    if not any(widths):
        return HeaderMatch(0, 0, 0)
    # A title is narrower than the table, and a header is not all numbers.
    median_width = median_high(filter(None, widths))
    for row, cells in enumerate(rows):
        width = widths[row] + (widths[row] > 1 and not cells[0])  # R's row names have no header.
        has_text = any(cell and parse_number(cell) is None for cell in cells)
        if width >= 0.8 * median_width and has_text:
            return HeaderMatch(0, min(width, median_width), row)
    return HeaderMatch(0, median_width, widths.index(median_width))


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[IO[str]]:
    """Yield `path` decompressed and decoded. Read errors in the block become `UserError`."""
    codec = "utf-8-sig" if is_utf8(encoding) else encoding
    try:
        with ExitStack() as stack:
            if path.suffix.lower() == ".zip":
                archive = stack.enter_context(zipfile.ZipFile(path))
                members = [name for name in archive.namelist() if not name.startswith("__MACOSX")]
                if len(members) != 1:
                    raise UserError(f"{path} contains {len(members)} files. Unzip it and name one.")
                stream = archive.open(members[0])
            else:
                stream = _OPENERS.get(path.suffix.lower(), open)(path, "rb")
            yield io.TextIOWrapper(stack.enter_context(stream), codec)
    except UnicodeError as error:
        raise _build_decoding_error(path, encoding) from error
    except LookupError as error:
        raise UserError(
            f'{path}: data.encoding is "{encoding}", which is not an encoding. Try "windows-1252".'
        ) from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise build_read_error(path, error) from error


def build_read_error(path: Path, error: Exception) -> UserError:
    if isinstance(error, OSError) and error.strerror:
        return UserError(f"{path}: {error.strerror}. Check the file's name and directory.")
    return UserError(
        f"{path} cannot be read as a {path.suffix} file ({error}). It may be corrupt, truncated"
        " or in another format: save or download it again."
    )


def _build_decoding_error(path: Path, encoding: str | None) -> UserError:
    return UserError(
        f"{path} is not {encoding or 'UTF-8'} text. Save it as UTF-8, or set data.encoding (for"
        ' init, --encoding) to its encoding, such as "windows-1252" or "utf-16".'
    )


def is_utf8(encoding: str | None) -> bool:
    return (encoding or "utf8").casefold().replace("-", "").replace("_", "") in ("utf8", "utf8sig")


def check_decoding(text: str, path: Path, encoding: str | None) -> None:
    """Reject `text` that a wrong `encoding` decoded without error, to "CafÃ©" or with NULs."""
    if "\0" in text:
        raise _build_decoding_error(path, encoding)
    if encoding and not is_utf8(encoding) and not text.isascii():
        with suppress(UnicodeError):
            text.encode(encoding).decode()
            raise UserError(
                f'{path} is UTF-8 text, but data.encoding is "{encoding}". Save all of the'
                " study's text files in one encoding, and name that."
            )
