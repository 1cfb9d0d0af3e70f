"""What a reader took, and what it left out and why."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

import workbench as wb

MOST_NAMES = 5
MOST_CLASSES = 100

Counts = dict[str, dict[str, int]]  # By class, and then by part.


class Summary:
    """Collects remarks while a data set is read, and prints them at the end.

    Example:
        >>> summary = Summary("pets")
        >>> summary.leave_out("not a picture", "cat/notes.txt")
        >>> counts = count_classes(["cat", "dog"], {"train": [0, 1, 1], "test": [0, 1]})
        >>> require_training(counts, "pets", "Add pictures.")
        >>> summary.show("picture", {"train": 3, "test": 2}, counts)
        Read 5 pictures from pets: 3 train, 2 test.
          class  train  test
          cat        1     1
          dog        2     1
          Left out, not a picture: cat/notes.txt
    """

    def __init__(self, source: object):
        self.source = str(source)
        self._notes: list[str] = []
        self._left_out: dict[str, list[str]] = defaultdict(list)

    def note(self, sentence: str) -> None:
        """Record a choice that the reader made, or a doubt."""
        if sentence not in self._notes:
            self._notes.append(sentence)

    def leave_out(self, why: str, *names: object) -> None:
        """Record files, lines or objects that are not used. Those with one reason share a line."""
        for name in names:
            self._left_out[why].append(str(name))

    def remarks(self) -> list[str]:
        """The notes, and a line for each reason to leave something out."""
        left_out = [f"Left out, {why}: {listed(names)}" for why, names in self._left_out.items()]
        return self._notes + left_out

    def show(self, unit: str, sizes: int | Mapping[str, int], counts: Counts | None = None) -> None:
        """Print how many of `unit` were read, in all or by part, the classes and the remarks."""
        total, parts = sizes, ""
        if not isinstance(total, int):
            parts = ": " + ", ".join(f"{size:,} {part}" for part, size in total.items())
            total = sum(total.values())
        lines = [f"Read {counted(total, unit)} from {self.source}{parts}."]
        lines += _class_table(counts) if counts else []
        lines += self.remarks() + ([] if self._left_out else [f"No {unit} was left out."])
        # A file's name may hold what the terminal cannot print.
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        print("\n  ".join(lines).encode(encoding, "backslashreplace").decode(encoding))


def count_classes(classes: Sequence[str], labels: Mapping[str, ArrayLike]) -> Counts:
    """Count each part's labels, which are positions in `classes`."""
    tallies = {
        part: np.bincount(np.asarray(values, int), minlength=len(classes))
        for part, values in labels.items()
    }
    return {
        name: {part: int(tally[label]) for part, tally in tallies.items()}
        for label, name in enumerate(classes)
    }


def require_training(counts: Counts, source: object, remedy: str) -> None:
    """Refuse a data set in which a class has nothing in the part called "train"."""
    if missing := [repr(name) for name, parts in counts.items() if not parts["train"]]:
        raise wb.DataError(
            f"{source} has no training sample of {listed(missing, 20)}, and every class needs "
            f"one. {remedy}"
        )


def counted(number: int, unit: str) -> str:
    """Such as "1 row" or "4,898 rows"."""
    return f"{number:,} {unit}{'s' * (number != 1)}"


def listed(names: Iterable[object], most: int = MOST_NAMES) -> str:
    """The first few names, and how many more there are."""
    texts = [str(name) for name in names]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most:,} more" * (len(texts) > most))


def _class_table(counts: Counts) -> list[str]:
    parts = list(next(iter(counts.values())))
    rows = [["class", *parts]]
    rows += [[name, *(f"{row[part]:,}" for part in parts)] for name, row in counts.items()]
    rows = rows[: MOST_CLASSES + 1]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    ]
    if len(counts) > MOST_CLASSES:
        lines.append(f"and {len(counts) - MOST_CLASSES:,} more")
    for part in parts:
        lacking = [repr(name) for name, row in counts.items() if not row[part]]
        if 0 < len(lacking) < len(counts):
            lines.append(f"The {part} part has no sample of {listed(lacking)}.")
    return lines
