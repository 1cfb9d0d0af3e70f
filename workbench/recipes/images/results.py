"""How a model did on held-out pictures: its confusion matrix and its worst mistakes."""

import csv
import io
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from scipy.special import softmax

import workbench as wb
from workbench.recipes.images.batches import Batches
from workbench.recipes.images.config import Config
from workbench.recipes.images.decoding import centre
from workbench.recipes.images.folder import Picture, Pictures

_MOST_CLASSES = 30  # In a drawn matrix.
_COLUMNS = 6


@dataclass(frozen=True, repr=False)
class Results:
    """`probabilities` has a row for each of the test `pictures`, and a column for each class."""

    classes: Sequence[str]
    pictures: Sequence[Picture]
    probabilities: np.ndarray

    @property
    def truth(self) -> np.ndarray:
        return np.array([picture.label for picture in self.pictures])

    @property
    def guesses(self) -> np.ndarray:
        return self.probabilities.argmax(axis=1)

    def figures(self) -> dict[str, float]:
        """The balanced accuracy is a mean over the classes, so a large one cannot hide the rest."""
        counts = self.confusion()
        right, sizes = counts.diagonal(), counts.sum(axis=1)
        return {
            "test_accuracy": float(right.sum() / sizes.sum()),
            "test_balanced": float(np.mean(right[sizes > 0] / sizes[sizes > 0])),
        }

    def confusion(self) -> np.ndarray:
        """Counts, with a row for each true class and a column for each predicted one."""
        counts = np.zeros((len(self.classes),) * 2, int)
        np.add.at(counts, (self.truth, self.guesses), 1)
        return counts

    def mistakes(self) -> np.ndarray:
        """The positions of the wrong pictures, from the one whose true class got the least."""
        wrong = np.flatnonzero(self.truth != self.guesses)
        return wrong[np.argsort(self.probabilities[wrong, self.truth[wrong]], kind="stable")]

    def draw_confusion(self) -> Image.Image:
        """The matrix, with the mistakes coloured. Of many classes, the most confused are drawn."""
        counts = self.confusion()
        wrong = counts - np.diag(counts.diagonal())
        shown = np.sort(np.argsort(-wrong.sum(0) - wrong.sum(1), kind="stable")[:_MOST_CLASSES])
        counts, wrong = counts[np.ix_(shown, shown)], wrong[np.ix_(shown, shown)]

        figure = Figure((1.5 + 0.45 * len(shown),) * 2)
        axis = figure.subplots()
        axis.imshow(wrong, cmap="Oranges", vmin=0, vmax=1.6 * max(wrong.max(), 1))
        for row, column in np.argwhere(counts):
            axis.text(column, row, counts[row, column], ha="center", va="center", fontsize=9)
        names = [_short(self.classes[label]) for label in shown]
        axis.set_xticks(range(len(shown)), names, rotation=90, parse_math=False)
        axis.set_yticks(range(len(shown)), names, parse_math=False)
        axis.set(xlabel="predicted", ylabel="true")
        if len(shown) < len(self.classes):
            axis.set_title(f"The {len(shown)} most confused of {len(self.classes):,} classes")
        return _rendered(figure)

    def draw_mistakes(self, most: int = 12) -> Image.Image:
        """The worst mistakes as the model saw them, with both classes and the file's name."""
        wrong = self.mistakes()
        worst, guesses = wrong[:most], self.guesses
        rows = math.ceil(len(worst) / _COLUMNS)
        figure = Figure((1.7 * _COLUMNS, 0.4 + 2.3 * rows), layout="constrained")
        title = f"{len(wrong):,} of {len(self.pictures):,} test pictures are wrong"
        figure.suptitle(title + (f". The worst {most}:" if len(wrong) > most else ""))
        for place, index in enumerate(worst, 1):
            (path, label, _), guess = self.pictures[index], guesses[index]
            caption = (
                f"true: {_short(self.classes[label])}\n"
                f"{self.probabilities[index, guess]:.0%}: {_short(self.classes[guess])}"
            )
            axis = figure.add_subplot(rows, _COLUMNS, place, xticks=[], yticks=[])
            axis.imshow(centre(path, 160))
            axis.set_title(caption, fontsize=9, parse_math=False)
            axis.set_xlabel(_short(path.name), fontsize=7, parse_math=False)
        return _rendered(figure)

    def write_table(self, path: Path) -> None:
        """A CSV file with a row for each test picture."""
        with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
            table = csv.writer(file)
            table.writerow(["file", "true", "predicted", "probability"])
            for picture, row in zip(self.pictures, self.probabilities, strict=True):
                names = self.classes[picture.label], self.classes[row.argmax()]
                table.writerow([picture.path, *names, f"{row.max():.4f}"])


def score(trainer: wb.Trainer, pictures: Pictures, config: Config) -> Results:
    """Predict the test pictures."""
    logits = trainer.predict(Batches(pictures.test, config))
    return Results(pictures.classes, pictures.test, softmax(logits, axis=1))


def _short(text: str, most: int = 22) -> str:
    """Both ends are kept, since names often differ only in their last letters."""
    text = "".join(letter if letter.isprintable() else "?" for letter in text)
    return text if len(text) <= most else f"{text[: most // 2 - 1]}…{text[-most // 2 :]}"


def _rendered(figure: Figure) -> Image.Image:
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # There is one for every letter.
        figure.savefig(file, format="png", dpi=100, bbox_inches="tight", facecolor="white")
    return Image.open(file).convert("RGB")
