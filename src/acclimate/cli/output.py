"""Write rows as they come, and refuse outputs that would destroy something."""

import csv
import hashlib
import io
import json
import os
import re
import sys
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, Literal

from acclimate.api.rows import EXTRA_FIELDS, FIELDS, Row
from acclimate.errors import AcclimateError
from acclimate.images.inputs import is_input
from acclimate.report import is_report
from acclimate.store.atomic import cannot_write

Format = Literal["csv", "jsonl", "json"]

_FORMULA = re.compile(r"[\t\r\n]|\s*[=+@-]")
_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?")


def check_outputs(out: Path | None, report: Path | None, inputs: Sequence[str], *, force: bool) -> None:
    """Refuse now what would fail, or do harm, at the end of a long run."""
    for option, path, suffixes in (
        ("--out", out, (".csv", ".jsonl")),
        ("--report", report, (".html", ".htm")),
    ):
        if path is None:
            continue
        if is_input(path, inputs):
            raise AcclimateError(f"{option} '{path}' is one of the inputs. Name another file.")
        if path.suffix.lower() not in suffixes or path.is_dir():
            raise AcclimateError(f"{option} '{path}' must name a {' or '.join(suffixes)} file.")
        nearest = next(each for each in (path, *path.absolute().parents) if each.exists())
        if not os.access(nearest, os.W_OK) or not (nearest == path or nearest.is_dir()):
            raise AcclimateError(f"{option} '{path}' can't be written. Name a place that you can write to.")
        if path.is_file() and path.stat().st_size and not force and not (path == report and is_report(path)):
            raise AcclimateError(f"{option} '{path}' exists. Name another file, or replace it with --force.")


class RowWriter:
    """Writes UTF-8 rows to `path`, or to standard output. Nothing is touched before the first row.

    The format "json" is one object: the rows under "rows", then the fields that `finish` is given. `extra`
    names those of `EXTRA_FIELDS` that some row will fill, since a CSV header can't wait to see. `file`
    is `path`, opened by the caller.
    """

    def __init__(
        self, path: Path | None, form: Format, extra: Collection[str] = (), file: IO[bytes] | None = None
    ) -> None:
        self.digest = hashlib.sha256()  # of what has been written
        self._columns = (*FIELDS, *(name for name in EXTRA_FIELDS if name in extra))
        self._path = path
        self._form = form
        self._file = file
        self._begun = False
        self._opened = ExitStack()

    def __enter__(self) -> "RowWriter":
        return self

    def __exit__(self, *_: object) -> None:
        self._opened.close()

    def write(self, rows: Sequence[Row]) -> None:
        """Write whole rows, and flush them."""
        first, self._begun = not self._begun, True
        if self._form == "csv":
            text = io.StringIO()
            cells = [_cells(row, self._columns) for row in rows]
            csv.writer(text, lineterminator="\n").writerows([self._columns] * first + cells)
            self._put(text.getvalue())
            return
        lines = [json.dumps(row.to_dict(), ensure_ascii=False) for row in rows]
        if self._form == "jsonl":
            self._put("\n".join(lines) + "\n")
        else:
            self._put(('{"rows": [\n' if first else ",\n") + ",\n".join(lines))

    def finish(self, summary: dict[str, Any]) -> None:
        """End the "json" format's object with the summary's fields."""
        self._put("\n], " + json.dumps(summary).removeprefix("{") + "\n")

    def _put(self, text: str) -> None:
        data = text.encode("utf-8", "backslashreplace")
        self.digest.update(data)
        try:
            if self._file is None:
                self._file = self._open()
            self._file.write(data)
            self._file.flush()
        except BrokenPipeError:
            raise
        except OSError as error:
            raise cannot_write(self._path or Path("standard output"), error) from error

    def _open(self) -> IO[bytes]:
        if self._path is None:
            return sys.stdout.buffer
        self._path.parent.mkdir(parents=True, exist_ok=True)
        return self._opened.enter_context(self._path.open("wb"))


def _cells(row: Row, columns: Sequence[str]) -> list[object]:
    cells = row.to_dict()
    for name in ("path", "mask"):
        if _FORMULA.match(cells.get(name, "")):
            cells[name] = f"./{cells[name]}"  # Still the same file.
    cells = {name: _inert(value) for name, value in cells.items()}
    if row.box is not None:
        # Brackets keep a negative corner from looking like a formula.
        cells["box"] = f"[{row.box}]" if row.box.left < 0 else str(row.box)
    return [cells.get(name) for name in columns]


def _inert(value: object) -> object:
    """A cell that no spreadsheet takes for a formula."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value):
        return f"'{value}"
    return value
