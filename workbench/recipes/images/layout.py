"""Which class and which part each file of a folder belongs to, going by the folders' names."""

import os
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

import workbench as wb
from workbench.recipes.data.files import PART_ENDINGS, PICTURE_SUFFIXES, spaced, visible_files
from workbench.recipes.data.summary import Summary, listed

EXPECTED = "Give a folder with one folder of pictures for each class, such as cat/ and dog/."

_DEPTH = 8
_PARTS = {"train": "train(ing)?", "validation": "val(id|idation)?|dev|eval", "test": "test(ing)?"}

Route = tuple[str, ...]  # A path within the folder, name by name.


class Entry(NamedTuple):
    """A picture file, with the name of its class and the part that its folder gives it."""

    path: Path
    name: str
    part: str


def find_pictures(folder: Path, summary: Summary) -> tuple[list[str], list[Entry]]:
    """The classes in order, and their files. With no folders for parts, all are in "train"."""
    # A command that was run inside the folder has left drawings there, which are no class.
    runs = {path.parents[1] for path in folder.glob("*/*/run.json")}
    summary.leave_out("a folder of stored runs", *sorted(path.name for path in runs))
    pictures = _picture_routes(folder, runs, summary)
    if not pictures:
        raise _refusal(f"{folder} has no pictures. {EXPECTED}", summary)
    parts = _part_folders(folder, pictures)
    # Unpacking train.zip often gives train/train/cat.
    doubled = {top for top in parts if [*visible_files(folder / top, 1)] == [folder / top / top]}

    entries, nested = [], set()
    for route in pictures:
        level = bool(parts) + (route[0] in doubled)  # Where a class's name stands in it.
        if len(route) < level + 2:
            summary.leave_out("in no class's folder", Path(*route))
        elif parts and route[0] not in parts:
            summary.leave_out("outside the folders for training and testing", Path(*route))
        else:
            name, part = _class_name(route[level]), parts.get(route[0], "train")
            entries.append(Entry(folder.joinpath(*route), name, part))
            if len(route) > level + 2:
                nested.add(Path(*route[: level + 2]))

    # A class's folder with no picture in it is a class too, and is refused later by its name.
    homes = [folder / name for name, part in parts.items() if part == "train"] or [folder]
    homes = [home / home.name if home.name in doubled else home for home in homes]
    folders = {path for home in homes for path in visible_files(home, 1) if path.is_dir()} - runs
    classes = sorted({entry.name for entry in entries} | {_class_name(f.name) for f in folders})
    _require_classes(folder, entries, sorted(nested), summary)
    if nested:
        summary.note(
            f"These folders count for the class that holds them: {listed(sorted(nested))}."
        )
    return classes, entries


def _picture_routes(folder: Path, skipped: set[Path], summary: Summary) -> list[Route]:
    pictures = []
    for path in visible_files(folder, _DEPTH):
        relative = path.relative_to(folder)
        if folder / relative.parts[0] in skipped:
            continue
        if os.path.isdir(path):
            summary.leave_out(f"a folder that is empty, closed or {_DEPTH} deep", relative)
        elif path.suffix.lower() in PICTURE_SUFFIXES:
            pictures.append(relative.parts)
        else:
            summary.leave_out("not named as a picture of a format that is read", relative)
    return pictures


def _class_name(folder_name: str) -> str:
    """macOS may store an accent apart from its letter. Undecodable bytes become escapes."""
    return unicodedata.normalize("NFC", os.fsencode(folder_name).decode(errors="backslashreplace"))


def _part_of(name: str, *, loosely: bool = False) -> str | None:
    """The part that a folder's name stands for. Loosely, `seg_train` and `test1` count too."""
    for part, words in _PARTS.items():
        pattern = rf"({words})[\W_]?({PART_ENDINGS})?"
        if re.fullmatch(
            rf"(.*[\W_])?{pattern}([\W\d_].*)?" if loosely else pattern, spaced(name), re.I
        ):
            return part
    return None


def _part_folders(folder: Path, pictures: list[Route]) -> dict[str, str]:
    """The part of each top folder that is one. There are none where the top folders are classes."""
    tops = sorted({route[0] for route in pictures if len(route) > 1})
    deep = {route[0] for route in pictures if len(route) > 2}
    parts = {top: part for top in tops if (part := _part_of(top, loosely=top in deep))}
    held_out = [top for top, part in parts.items() if part != "train"]
    if any(parts.get(top) == "train" for top in deep):
        if not held_out and (beside := [top for top in tops if top not in parts]):
            raise wb.DataError(
                f"{folder} has {listed(parts)} beside {listed(beside)}, so it may be a class or "
                "the training part. If it is a class, move its pictures up out of their folders. "
                "Otherwise give that folder alone, or name the other one test."
            )
        if len(set(parts.values())) < len(parts):
            raise wb.DataError(
                f"{folder} has {listed(parts)}, which is more than one folder for a part. Join "
                "those, or move the extra one away."
            )
        return parts
    is_valid_a_class = [top.lower() for top in parts] == ["valid"] and not deep & parts.keys()
    if held_out and not is_valid_a_class:
        raise wb.DataError(
            f"{folder} has {listed(parts)}, but no train folder with a folder for each class. "
            "Arrange the pictures as train/cat/1.jpg and test/cat/2.jpg, or just as cat/1.jpg. "
            f"If {held_out[0]!r} is a class, give it another name."
        )
    inner = {route[:2] for route in pictures if len(route) > 2}
    inside = sorted(Path(*pair) for pair in inner if _part_of(pair[1]) in ("validation", "test"))
    if inside and len(tops) > 1:
        raise wb.DataError(
            f"{folder} has {listed(inside)}, which would be trained on. The part comes first and "
            "then the class, as in test/cat/2.jpg. Move the folders, or give one further in."
        )
    return {}  # Among cars and boats, "train" is a class. So is "valid" beside "invalid".


def _require_classes(
    folder: Path, entries: list[Entry], nested: list[Path], summary: Summary
) -> None:
    names = {entry.name for entry in entries}
    if not names:
        raise _refusal(f"The pictures in {folder} are in no class's folder. {EXPECTED}", summary)
    if len(names) == 1:
        hint = f"If the classes are in {folder / nested[0].parent}, give that." if nested else ""
        raise _refusal(
            f"{folder} has pictures of one class, {names.pop()!r}, and a classifier needs two or "
            f"more. {hint or EXPECTED}",
            summary,
        )


def _refusal(message: str, summary: Summary) -> wb.DataError:
    """What was left out is often the cause, as with a class of RAW files."""
    return wb.DataError("\n  ".join([message, *summary.remarks()]))
