"""The JSON Lines files of steps and epochs. A line holds a stretch of rows, column by column."""

import codecs
import json
import os
import warnings
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from workbench.records.record import RunRecord
from workbench.records.store.files import replace_file

_ROWS_PER_LINE = 10_000
_MOST_MISSING_ROWS = 10_000_000
_NON_FINITE = {"nan": '"NaN"', "inf": '"Infinity"', "-inf": '"-Infinity"'}
BAD_LINE = (msgspec.DecodeError, ValueError, LookupError, TypeError, AttributeError, OverflowError)

Columns = dict[str, Any]


class Steps:
    """The steps of a record, as a table of two groups of columns."""

    file = "steps.jsonl"
    groups = ("values", "clock")

    def __init__(self, record: RunRecord) -> None:
        self._record = record

    def __len__(self) -> int:
        return self._record.step

    def columns(self, start: int) -> list[Columns]:
        return [self._record.values.columns(start), self._record.clock.columns(start)]

    def extend(self, groups: list[Columns], count: int) -> None:
        values, clock = groups
        if not clock.keys() >= {"seconds", "samples"}:
            raise ValueError("the clock is incomplete")
        self._record.clock.extend(clock, count)
        self._record.values.extend(values, count)

    def pad(self, count: int) -> None:
        """Add rows of NaN in place of lost ones, so that later steps keep their numbers."""
        clock = {"seconds": [self._record.seconds] * count, "samples": [0.0] * count}
        self.extend([{}, clock], count)

    def truncate(self, length: int) -> None:
        self._record.values.truncate(length)
        self._record.clock.truncate(length)


class Epochs:
    """The epochs of a record, with the step at which each ended."""

    file = "epochs.jsonl"
    groups = ("values", "end")

    def __init__(self, record: RunRecord) -> None:
        self._record = record

    def __len__(self) -> int:
        return self._record.closed_epochs

    def columns(self, start: int) -> list[Columns]:
        ends = np.array(self._record.epoch_ends[start:], np.float64)
        return [self._record.epochs.columns(start), {"step": ends}]

    def extend(self, groups: list[Columns], count: int) -> None:
        values, end = groups
        self._record.epoch_ends += [int(step) for step in end["step"]]
        self._record.epochs.extend(values, count)

    def pad(self, count: int) -> None:
        self.extend([{}, {"step": (self._record.epoch_ends[-1:] or [0]) * count}], count)

    def truncate(self, length: int) -> None:
        self._record.epochs.truncate(length)
        del self._record.epoch_ends[length:]


Table = Steps | Epochs


class CurveWriter:
    """Appends a table's new rows. The first write replaces whatever the file held."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.appends = 0
        self._rows = 0
        self._bytes: int | None = None

    def write(self, folder: Path) -> None:
        if self._bytes is None:
            self.rewrite(folder)
        elif self._rows < len(self.table):
            text = "".join(_lines(self.table, self._rows)).encode()
            with (folder / self.table.file).open("r+b") as file:
                file.seek(self._bytes)  # Over any half line that a full disk left.
                file.write(text)
                file.truncate()
            self._bytes, self._rows = self._bytes + len(text), len(self.table)
            self.appends += 1

    def rewrite(self, folder: Path) -> None:
        path = folder / self.table.file
        self._bytes = None
        replace_file(path, _lines(self.table, 0), durable=len(self.table) > 0)
        self._bytes, self._rows, self.appends = path.stat().st_size, len(self.table), 0


def _lines(table: Table, start: int) -> Iterator[str]:
    groups, total = table.columns(start), len(table) - start
    for at in range(0, total, _ROWS_PER_LINE):
        count = min(_ROWS_PER_LINE, total - at)
        fields = [f'"first":{start + at + 1}', f'"count":{count}']
        for group, columns in zip(table.groups, groups, strict=True):
            cells = (
                f"{json.dumps(name)}:{column_text(values[at : at + count])}"
                for name, values in columns.items()
            )
            fields.append(f'"{group}":{{{",".join(cells)}}}')
        yield f"{{{','.join(fields)}}}\n"


def column_text(values: np.ndarray) -> str:
    """A column as JSON. Float32 values take nine digits, which restore them exactly."""
    with np.errstate(over="ignore"):
        single = np.array_equal(values.astype(np.float32), values, equal_nan=True)
    texts = map("%.9g".__mod__ if single else repr, values.tolist())
    numbers = ",".join([_NON_FINITE.get(text, text) for text in texts])
    return f'{{"{"float32" if single else "float64"}":[{numbers}]}}'


class CurveReader:
    """Reads into a table the whole lines that it has not seen yet."""

    def __init__(self, table: Table, folder: Path) -> None:
        self.table = table
        self._path = folder / table.file
        self._offset = 0
        self._identity: object = None

    def read(self, edition: object) -> None:
        """Read the new lines, or all of them if `edition` shows that a resume rewrote the file."""
        damaged = 0
        with self._path.open("rb") as file:
            identity = (os.fstat(file.fileno()).st_ino, edition)
            if identity != self._identity:
                self._identity, self._offset = identity, 0
                self.table.truncate(0)
            file.seek(self._offset)
            for line in file:
                # A last line with no newline is still being written, or was cut off by a crash.
                whole = not line.strip(codecs.BOM_UTF8 + b" \r\n") or self._take(line)
                if whole or line.endswith(b"\n"):
                    self._offset += len(line)
                    damaged += not whole
        if damaged:
            warnings.warn(
                f"{self._path} has {damaged} damaged lines. Their values are missing from the "
                "curves; restore the file from a copy to get them back.",
                RuntimeWarning,
                stacklevel=2,
            )

    def _take(self, line: bytes) -> bool:
        """Add a line's rows to the table. Returns false if the line is damaged."""
        try:
            # The standard library takes five times as long over numbers.
            content = msgspec.json.decode(line.removeprefix(codecs.BOM_UTF8))
            count, missing = content["count"], content["first"] - 1 - len(self.table)
            groups = [
                {name: column_from(stored, count) for name, stored in content[group].items()}
                for group in self.table.groups
            ]
            if not 0 <= missing <= _MOST_MISSING_ROWS:
                return False
            if missing:
                self.table.pad(missing)
            self.table.extend(groups, count)
        except BAD_LINE:
            return False
        return True


def column_from(stored: dict[str, list[Any]], count: int) -> "array[float]":
    ((kind, numbers),) = stored.items()
    if type(count) is not int or len(numbers) != count:
        raise ValueError("a column has the wrong length")
    code = {"float32": "f", "float64": "d"}[kind]
    try:
        values = array(code, numbers)
    except TypeError:  # NaN and the infinities are strings.
        values = array(code, map(float, numbers))
    return values if code == "d" else array("d", np.array(values, np.float64).tobytes())
