"""What the readers of all annotation formats share: files, classes, the split and the summary."""

import json
import os
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

import workbench as wb
from workbench.recipes.data.files import visible_files
from workbench.recipes.data.summary import Summary, count_classes, counted, listed, require_training
from workbench.recipes.data.text import read_text
from workbench.recipes.mask_rcnn.data import layout
from workbench.recipes.mask_rcnn.data.annotations import Broken
from workbench.recipes.mask_rcnn.data.pictures import picture
from workbench.recipes.mask_rcnn.data.samples import Dataset, Sample

MAX_BYTES = 2 * 2**30  # COCO's own largest file holds 470 MB.
MAX_OBJECTS = 2_000  # In an image, where COCO has at most 93. Every batch is padded to the most.
UNNAMED = "object"  # The class, where a format names none.

_ANNOTATIONS = (".json", ".jsonl", ".xml", ".csv", ".txt")


class Reading:
    """One data set while it is read. It knows which files were used, and so can name the rest."""

    def __init__(self, path: Path):
        self.path = path
        self.root = path if path.is_dir() else path.parent
        self.summary = Summary(path)
        self.classes: list[str] = []
        self._used: set[Path] = set()
        self._images: Counter[Path] = Counter()
        self._names: dict[Path, PureWindowsPath] = {}
        self._moved: list[str] = []

    def document(self, file: Path, max_bytes: int = MAX_BYTES) -> Any:
        """The contents of a JSON file."""
        self.use(file)
        text = read_text(file, max_bytes, self.summary)
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise wb.DataError(f"{file} is not JSON ({error}). Export it again.") from error

    def use(self, file: Path) -> None:
        """Record that a file is accounted for."""
        self._used.add(file.resolve())

    def label(self, name: str) -> int:
        """A class's label, counted from 1."""
        if name not in self.classes:
            self.classes.append(name)
        return self.classes.index(name) + 1

    def sample(self, file: Path, stated: tuple[int, int] | None = None) -> Sample:
        """An image with no objects yet. `stated` is the height and width that were annotated."""
        self._images[file.resolve()] += 1
        return Sample(*picture(file, stated), [])

    def listed_sample(self, name: Any, folders: list[Path], height: Any, width: Any) -> Sample:
        """The same for an image as an annotation file lists it, perhaps without its size."""
        if not isinstance(name, str) or not name:
            raise Broken("has no file_name")
        try:
            file = layout.find_image(name, folders)
        except OSError:
            searched = ", ".join(str(folder) for folder in folders)
            raise Broken(f"is the file {name!r}, which is in none of {searched}") from None
        self._check_name(name, file)
        try:
            stated = (int(float(height)), int(float(width))) if height and width else None
        except (TypeError, ValueError, OverflowError):
            size = f"{[height, width]!r:.60}"
            raise Broken(f"has the height and width {size}, which must be numbers") from None
        return self.sample(file, stated)

    def _check_name(self, name: str, file: Path) -> None:
        """A path from another machine is found by its ending, which may be another picture's."""
        path = PureWindowsPath(unicodedata.normalize("NFC", name))
        other = self._names.setdefault(file.resolve(), path)
        if any(a != b for a, b in zip(path.parts[::-1], other.parts[::-1], strict=False)):
            raise Broken(
                f"is the file {name!r}, and only {file} is there for it and {other.as_posix()!r}"
            )
        if len(path.parts) > 1 and path.parent.name not in ("..", file.parent.name):
            self._moved.append(f"{name} as {os.path.relpath(file, self.root)}")

    def finish(
        self,
        form: str,
        train: list[Sample],
        held_out: list[Sample] | None,
        *,
        sort: bool = True,
        enough: int = 50,
    ) -> Dataset:
        """Check the whole and say what it holds. With no `held_out`, some are taken for it.

        `sort` puts the classes in the order of their names, for formats that give them no ids.
        A tenth of a small set gives a noisy score, so up to 30% is held out to have `enough`.
        """
        if not any(_labels(sample) for sample in train):
            problem = (
                f"The {len(train)} training images of {self.path} have no object to learn, only "
                "crowds or masks of no area if anything. Annotate some, with iscrowd 0."
            )
            raise wb.DataError(" ".join([problem, *self.summary.remarks()]))
        self.summary.note(f"The annotations are {form}.")
        if held_out is None:
            count = max(1, len(train) // 10, min(enough, 3 * len(train) // 10))
            train, held_out = self._hold_out(train, count)
        parts = {"train": train, "held out": held_out}
        if sort:
            self._sort_classes([*train, *held_out])
        labels = {part: [n - 1 for s in parts[part] for n in _labels(s)] for part in parts}
        counts = count_classes(self.classes, labels)
        # Tools list categories that nothing uses, such as a parent of the others.
        present = {name: row for name, row in counts.items() if any(row.values())}
        require_training(present, self.path, "Move images with such objects to the training part.")
        if crowds := sum(i.crowd for sample in train + held_out for i in sample.instances):
            self.summary.leave_out("as neither objects nor background", counted(crowds, "crowd"))
        if empty := sum(not sample.instances for sample in train + held_out):
            self.summary.note(
                f"Taken as all background, with no object: {counted(empty, 'image')}."
            )
        if twice := [file.name for file, count in self._images.items() if count > 1]:
            self.summary.note(f"Annotated more than once, and taken each time: {listed(twice)}.")
        if self._moved:
            self.summary.note(f"Found by name alone, in another folder: {listed(self._moved, 3)}.")
        self._name_unused()
        self.summary.show("image", {part: len(parts[part]) for part in parts}, counts)
        return Dataset(str(self.path), self.classes, train, held_out)

    def _hold_out(self, samples: list[Sample], count: int) -> tuple[list[Sample], list[Sample]]:
        """The same every time, passing over the last image of any class."""
        left = Counter(label for sample in samples for label in set(_labels(sample)))
        chosen: set[int] = set()
        for index in np.random.default_rng(0).permutation(len(samples)).argsort():
            labels = set(_labels(samples[index]))
            if len(chosen) < count and all(left[n] > 1 for n in labels):
                chosen.add(index)
                left.subtract(labels)
        if not chosen:
            rare = listed(repr(self.classes[n - 1]) for n, images in left.items() if images == 1)
            raise wb.DataError(
                f"{self.path} has one image of {rare}, which training needs. Add another, so that "
                "one is held out."
            )
        self.summary.note("No part is set aside for validation, so some images are held out.")
        train = [sample for index, sample in enumerate(samples) if index not in chosen]
        return train, [samples[index] for index in sorted(chosen)]

    def _sort_classes(self, samples: list[Sample]) -> None:
        names, self.classes = self.classes, sorted(self.classes)
        for sample in samples:
            sample.instances[:] = [
                replace(instance, label=self.label(names[instance.label - 1]))
                for instance in sample.instances
            ]

    def _name_unused(self) -> None:
        root, used = self.root.resolve(), self._used.union(self._images)
        if self.path.is_dir():
            files = set(visible_files(root, layout.DEPTH))
        else:  # The file's own folder may hold much else.
            folders = {root, *(image.parent for image in self._images)}
            files = {file for folder in folders for file in visible_files(folder, 1)}
        for file in sorted(files - used):
            if file.resolve() in used or (file.is_dir() and not self.path.is_dir()):
                continue
            name = file.relative_to(root) if file.is_relative_to(root) else file
            if file.is_dir():
                self.summary.leave_out("folders that are empty, closed or too deep", name)
            elif file.suffix.lower() in layout.PICTURES:
                self.summary.leave_out("pictures that no annotation in use refers to", name)
            elif file.suffix.lower() in _ANNOTATIONS:
                why = f"{file.suffix.lower()} files, whose annotations if any are not used"
                self.summary.leave_out(why, name)
            else:
                self.summary.leave_out("neither pictures nor annotations", name)


def _labels(sample: Sample) -> list[int]:
    return [instance.label for instance in sample.instances if not instance.crowd]


def check_objects(count: int, most: int = MAX_OBJECTS) -> None:
    """Refuse an image with too many objects."""
    if count > most:
        raise Broken(f"is past the limit of {most:,} objects in an image")


@contextmanager
def naming(file: Path, entry: str) -> Iterator[None]:
    """Turn `Broken` into an error that says where."""
    try:
        yield
    except Broken as problem:
        raise wb.DataError(f"In {file}, {entry} {problem}. Correct or remove it.") from None
