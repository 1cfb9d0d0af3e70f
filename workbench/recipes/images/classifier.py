"""A trained network with its classes, as a folder from which another process can predict."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import mlx.core as mx
import msgspec
import numpy as np

import workbench as wb
from workbench.recipes.images.batches import Batches
from workbench.recipes.images.config import Config
from workbench.recipes.images.folder import Picture
from workbench.recipes.images.model import PictureNet

FOLDER = "classifier"  # Within a run's folder.

_FORMAT, _VERSION = "mlx-workbench-classifier", 1
_MANIFEST, _WEIGHTS = "classifier.json", "weights.safetensors"

_Size = Annotated[int, msgspec.Meta(ge=1, le=4096)]


class _Manifest(msgspec.Struct):
    format: str
    version: int
    classes: Annotated[list[str], msgspec.Meta(min_length=2)]
    size: _Size
    widths: Annotated[tuple[_Size, ...], msgspec.Meta(min_length=1, max_length=8)]
    blocks: Annotated[int, msgspec.Meta(ge=1, le=64)]


class Prediction(NamedTuple):
    """The likeliest class of a picture, and the probability that the model gives it."""

    name: str
    probability: float


@dataclass(frozen=True, repr=False)
class Classifier:
    """Names the class of picture files.

    Example:
        >>> Classifier.load("runs/images-20260301-101500").predict("new.heic")
        Prediction(name='daisy', probability=0.98)
    """

    model: PictureNet
    classes: list[str]
    config: Config

    def predict(self, file: str | Path) -> Prediction:
        """The likeliest class of one file."""
        row = self.probabilities([file])[0]
        return Prediction(self.classes[row.argmax()], float(row.max()))

    def probabilities(self, files: Iterable[str | Path]) -> np.ndarray:
        """A row for each file, with a column for each of `classes`."""
        if isinstance(files, str | Path):
            files = [files]
        pictures = [Picture(Path(file).expanduser(), 0, "") for file in files]
        batches = Batches(pictures, self.config)
        rows = [np.array(mx.softmax(self.model(mx.array(x)), axis=1)) for x, _ in batches]
        return np.concatenate([np.empty((0, len(self.classes)), np.float32), *rows])

    def save(self, folder: str | Path) -> Path:
        """Write the classes, the sizes and every weight, the frozen ones too."""
        folder, config = Path(folder).expanduser(), self.config
        folder.mkdir(parents=True, exist_ok=True)
        # The manifest goes first and comes last, so that it never stands beside other weights.
        (folder / _MANIFEST).unlink(missing_ok=True)
        self.model.save_weights(str(folder / _WEIGHTS))
        sizes = config.size, config.widths, config.blocks
        manifest = msgspec.to_builtins(_Manifest(_FORMAT, _VERSION, self.classes, *sizes))
        (folder / _MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
        return folder

    @classmethod
    def load(cls, folder: str | Path) -> "Classifier":
        """Open what `save` wrote, or the run that holds it. It needs no network."""
        folder = Path(folder).expanduser()
        if os.path.isdir(folder / FOLDER):
            folder /= FOLDER
        if not os.path.isfile(folder / _MANIFEST):
            raise wb.CheckpointError(
                f"{folder} has no {_MANIFEST}. Give the folder of a finished run of `workbench "
                "train images`, or one that `Classifier.save` wrote."
            )
        try:
            stored = _parsed(folder, json.loads((folder / _MANIFEST).read_bytes()))
            config = Config(size=stored.size, widths=stored.widths, blocks=stored.blocks)
            model = PictureNet(len(stored.classes), config)
            model.load_weights(str(folder / _WEIGHTS))
            mx.eval(model.parameters())  # Loading is lazy, and the file may be replaced later.
        except wb.CheckpointError:
            raise
        except (OSError, ValueError, RuntimeError, msgspec.ValidationError) as error:
            raise wb.CheckpointError(
                f"The classifier in {folder} is damaged ({str(error).splitlines()[0]}). Copy or "
                "save it again."
            ) from error
        return cls(model, stored.classes, config)


def _parsed(folder: Path, fields: Any) -> _Manifest:
    if not isinstance(fields, dict) or fields.get("format") != _FORMAT:
        raise ValueError(f"{_MANIFEST} is not of the format {_FORMAT}")
    if isinstance(version := fields.get("version"), int) and version > _VERSION:
        raise wb.CheckpointError(
            f"The classifier in {folder} has version {version} of its format, and this workbench "
            f"reads up to {_VERSION}. Upgrade mlx-workbench."
        )
    return msgspec.convert(fields, _Manifest)
