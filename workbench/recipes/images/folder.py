"""A folder of pictures, checked file by file and split into three parts."""

import hashlib
import warnings
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from PIL import Image
from tqdm import tqdm

import workbench as wb
from workbench.recipes.data.summary import Summary, count_classes, counted, require_training
from workbench.recipes.images.ahead import map_ahead
from workbench.recipes.images.decoding import MIN_SIDE, decode
from workbench.recipes.images.layout import EXPECTED, Entry, find_pictures

_PARTS = ("train", "validation", "test")
_HELD_OUT = 0.1  # Of each class, for each part that has no folder.
_MOST_FAULTS = 20


class Picture(NamedTuple):
    """A file, the position of its class, and the SHA-256 of its bytes."""

    path: Path
    label: int
    digest: str


@dataclass(frozen=True, repr=False)
class Pictures:
    """The files of each part. No pixels are kept."""

    folder: Path
    classes: list[str]
    train: list[Picture]
    validation: list[Picture]
    test: list[Picture]

    def checksum(self) -> str:
        """It changes with any picture, class or part, and not when the folder is moved."""
        parts = [[each[1:] for each in part] for part in (self.train, self.validation, self.test)]
        return hashlib.sha256(ascii([self.classes, parts]).encode()).hexdigest()[:16]


def read_pictures(folder: Path) -> Pictures:
    """Find, decode and split the pictures, and say what was taken and what was left out."""
    if not folder.is_dir():
        cause = "is a file (unpack an archive first)" if folder.exists() else "does not exist"
        raise wb.DataError(f"{folder} {cause}. {EXPECTED}")
    summary = Summary(folder)
    classes, entries = find_pictures(folder, summary)
    labels = {name: label for label, name in enumerate(classes)}
    parts: dict[str, list[Picture]] = {part: [] for part in _PARTS}
    for digest, entry in _without_copies(folder, entries, summary).items():
        parts[entry.part].append(Picture(entry.path, labels[entry.name], digest))
    _fill_missing_parts(parts, summary)

    counts = count_classes(classes, {p: [each.label for each in parts[p]] for p in parts})
    summary.show("picture", {part: len(parts[part]) for part in parts}, counts)
    require_training(counts, folder, "Add pictures to train on, or remove the class's folders.")
    if not parts["test"]:
        raise wb.DataError(
            f"{folder} has too few pictures to hold any out for testing. Give a class 3 or more."
        )
    return Pictures(folder, classes, **parts)


def _digests(entries: list[Entry]) -> list[str]:
    """Decode every file now, so that none ends a run, and name all the bad ones together."""
    results = map_ahead(_examine, (entry.path for entry in entries), 64)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # Our limit is lower.
        found = list(
            tqdm(results, "Checking pictures", len(entries), leave=False, delay=2, mininterval=0.5)
        )
    if faults := [str(each) for each in found if isinstance(each, wb.DataError)]:
        more = [f"and {len(faults) - _MOST_FAULTS:,} more"] * (len(faults) > _MOST_FAULTS)
        heading = f"{counted(len(faults), 'picture')} cannot be used. Replace or remove each:"
        raise wb.DataError("\n  ".join([heading, *faults[:_MOST_FAULTS], *more]))
    return [str(digest) for digest in found]


def _examine(path: Path) -> str | wb.DataError:
    try:
        decode(path, MIN_SIDE)
    except wb.DataError as fault:
        return wb.DataError(str(fault))  # A traceback would hold on to the pixels.
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _without_copies(folder: Path, entries: list[Entry], summary: Summary) -> dict[str, Entry]:
    """One file for each digest, in the digests' order, which no renaming changes."""
    groups = defaultdict(list)
    for digest, entry in zip(_digests(entries), entries, strict=True):
        groups[digest].append(entry)
    kept = {}
    for digest, group in sorted(groups.items()):
        # The test part stays as it was given, and training loses its copy.
        first, *copies = sorted(group, key=lambda entry: -_PARTS.index(entry.part))
        if any(copy.name != first.name for copy in copies):
            names = " = ".join(str(entry.path.relative_to(folder)) for entry in group)
            summary.leave_out("the same picture in different classes", names)
            continue
        kept[digest] = first
        for copy in copies:
            other = "another picture" if copy.part == first.part else f"a {first.part} picture"
            names = " = ".join(str(entry.path.relative_to(folder)) for entry in (copy, first))
            summary.leave_out(f"a copy of {other}", names)
    return kept


def _fill_missing_parts(parts: dict[str, list[Picture]], summary: Summary) -> None:
    if parts["validation"] and not parts["test"]:
        parts["test"], parts["validation"] = parts["validation"], []
        summary.note("There are no test classes, so the validation folder is the test part.")
    missing = [part for part in ("test", "validation") if not parts[part]]
    by_class = defaultdict(list)
    for picture in parts["train"]:
        by_class[picture.label].append(picture)
    parts["train"] = []
    for _, pictures in sorted(by_class.items()):
        share = max(1, round(_HELD_OUT * len(pictures)))
        for part in missing:
            if len(pictures) > 2:  # Training comes first.
                parts[part] += pictures[:share]
                pictures = pictures[share:]
        parts["train"] += pictures
    if drawn := [part for part in missing if parts[part]]:
        summary.note(f"A tenth of each class is held out for {' and for '.join(drawn)}.")
