"""A pretrained ResNet-18, fine-tuned on one folder of pictures for each class."""

import math
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Any

import mlx.core as mx

import workbench as wb
from workbench.recipes import Outcome
from workbench.recipes.data import downloads
from workbench.recipes.images.batches import Batches
from workbench.recipes.images.classifier import FOLDER, Classifier
from workbench.recipes.images.config import DEFAULT, LARGE, MINIATURE, Config
from workbench.recipes.images.folder import Pictures, read_pictures
from workbench.recipes.images.model import PictureNet
from workbench.recipes.images.results import Results, score
from workbench.recipes.images.schedule import make_optimizer, unfreezing
from workbench.recipes.mask_rcnn import pretrained

__all__ = [
    "DEFAULT",
    "LARGE",
    "MINIATURE",
    "Batches",
    "Classifier",
    "Config",
    "default_epochs",
    "load",
    "make_trainer",
    "score",
    "train",
    "unfreezing",
]


def load(data: str | Path | None = None, *, download: bool = True) -> Pictures:
    """Your own folder of pictures, or else 3,670 photographs of five kinds of flower."""
    if data is None:
        return read_pictures(downloads.locate(downloads.FLOWERS, download=download))
    return read_pictures(Path(data).expanduser())


def default_epochs(batches: Batches) -> int:
    """Four, or on a small set as many as make 100 steps."""
    return max(4, math.ceil(100 / len(batches)))


def make_trainer(
    pictures: Pictures,
    config: Config = DEFAULT,
    *,
    steps: int,
    weights: str | Path | None = None,
    seed: int = 0,
    **options: Any,
) -> wb.Trainer:
    """A frozen backbone and a new head, with rates for a run of `steps` that has `unfreezing`.

    `weights` is a file for the backbone, in place of the download. `options` go to `wb.Trainer`.
    """
    mx.random.seed(int(seed))
    model = PictureNet(len(pictures.classes), config)
    if weights or config.pretrained:
        pretrained.load_resnet18(model.backbone, weights or pretrained.download())
    options = {"name": "images", "metrics": ["accuracy"], **options}
    options["config"] = {**asdict(config), "pictures": pictures.checksum()}
    return wb.Trainer(model, make_optimizer(config, steps), "cross_entropy", seed=seed, **options)


def train(
    data: str | Path | None = None,
    *,
    epochs: int | None = None,
    steps: int | None = None,
    large: bool = False,
    config: Config | None = None,
    seed: int = 0,
    resume: str | Path | None = None,
    **options: Any,
) -> Outcome:
    """Train the head and then the last stages, test once, and save the classifier in the run."""
    pictures, config = load(data), config or (LARGE if large else DEFAULT)
    batches = Batches(pictures.train, config, seed)
    stored = _settings_to_resume(resume, pictures, config) if resume else {}
    if epochs is None and steps is None:
        steps = stored.get("steps")
        epochs = None if steps else stored.get("epochs") or default_epochs(batches)
    total = steps or (epochs or 1) * len(batches)
    trainer = make_trainer(pictures, config, steps=total, seed=seed, **options)
    model: Any = trainer.model
    run = trainer.fit(
        batches,
        epochs=epochs,
        steps=steps,
        resume=resume,
        validation_data=Batches(pictures.validation, config) if pictures.validation else None,
        callbacks=[unfreezing(model, config, total)],
    )
    if run.path:  # Before the test, so that nothing there can lose the model.
        Classifier(model, pictures.classes, config).save(run.path / FOLDER)
    results = score(trainer, pictures, config)
    _report(trainer, results, run.path)
    return Outcome(trainer, run, str(pictures.folder), results.figures())


def _settings_to_resume(run: str | Path, pictures: Pictures, config: Config) -> dict[str, Any]:
    """The trainer cannot compare batches, so it would go on with other pictures in silence."""
    settings = wb.load_run(run).settings
    before = settings.get("config") or {}
    if "pictures" not in before:
        raise wb.CheckpointError(f"{run} is not a run of the images recipe. Give one that is.")
    if before["pictures"] != pictures.checksum():
        raise wb.CheckpointError(
            f"{run} was trained on other pictures or classes than {pictures.folder} has now, so "
            "some that it learned might be tested on. Give the folder as it was, or start anew."
        )
    for name, value in asdict(config).items():
        if before.get(name) != (list(value) if isinstance(value, tuple) else value):
            raise wb.CheckpointError(
                f"{run} was trained with {name}={before.get(name)}, not {value}. Give the same "
                "--large, or the same config, as before."
            )
    return settings


def _report(trainer: wb.Trainer, results: Results, folder: Path | None) -> None:
    drawings = {"confusion": results.draw_confusion(), "mistakes": results.draw_mistakes()}
    trainer.log(**drawings)
    if folder:
        for name, drawing in drawings.items():
            drawing.save(folder / f"{name}.png")
        results.write_table(folder / "predictions.csv")
        print(f"See confusion.png, mistakes.png and predictions.csv in {folder}.")
        print(f"To predict: python -m {__name__} {shlex.quote(str(folder))} FILE...")
