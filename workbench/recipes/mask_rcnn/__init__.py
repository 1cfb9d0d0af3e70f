"""Mask R-CNN, on generated shapes or on a folder of annotated images."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.optimizers as optim

import workbench as wb
from workbench.recipes import Outcome
from workbench.recipes.mask_rcnn import pretrained
from workbench.recipes.mask_rcnn.config import FIRST_LARGE, LARGE, SMALL, Config
from workbench.recipes.mask_rcnn.data.batches import Batches
from workbench.recipes.mask_rcnn.data.formats import read_dataset
from workbench.recipes.mask_rcnn.data.samples import Dataset
from workbench.recipes.mask_rcnn.data.shapes import shapes
from workbench.recipes.mask_rcnn.model import MaskRCNN
from workbench.recipes.mask_rcnn.optimizer import AdamW
from workbench.recipes.mask_rcnn.painting import log_masks
from workbench.recipes.mask_rcnn.scoring import detect, score

__all__ = [
    "LARGE",
    "SMALL",
    "Batches",
    "Config",
    "MaskRCNN",
    "detect",
    "load",
    "log_masks",
    "make_trainer",
    "score",
    "shapes",
    "train",
]

EPOCHS = 18
_LARGE_EPOCHS, _LARGE_STEPS = 15, 1800  # Whichever is longer.
_STEPS_TO_VALIDATE = 600  # After each epoch of a small set, it would take a fifth of the time.
_WARM_UP = 0.05  # Of all steps.


def load(data: str | Path | None = None) -> Dataset:
    """Images with COCO, Labelme or VIA annotations or PNG masks, or else the generated shapes."""
    return shapes() if data is None else read_dataset(Path(data).expanduser())


def objective(model: MaskRCNN, *batch: mx.array) -> dict[str, mx.array]:
    """The five losses on one of `Batches`."""
    return model.losses(*batch)


def make_trainer(
    classes: int,
    config: Config = SMALL,
    *,
    steps: int,
    weights: str | Path | None = None,
    frozen_stages: int = 0,
    seed: int = 0,
    **options: Any,
) -> wb.Trainer:
    """A new model, with a learning rate that warms up and then decays over `steps`.

    `weights` is a file for the pretrained backbone, in place of the download. Its first
    `frozen_stages` do not train, nor then does its stem. `options` go to `wb.Trainer`.
    """
    mx.random.seed(int(seed))
    model = MaskRCNN(classes, config)
    if weights or config.pretrained:
        pretrained.load_resnet18(model.backbone, weights or pretrained.download())
        if frozen_stages:
            for layer in [model.backbone.stem, *model.backbone.stages[:frozen_stages]]:
                layer.freeze()
    peak, warm_up = config.learning_rate, max(1, round(_WARM_UP * steps))
    rate = optim.join_schedules(
        [optim.linear_schedule(peak / 10, peak, warm_up), optim.cosine_decay(peak, steps)],
        [warm_up],
    )
    kind = AdamW if config.scaled_rates else optim.AdamW
    optimizer = kind(rate, weight_decay=0.05, bias_correction=True)
    options = {"name": "mask-rcnn", "clip_norm": 5.0, "config": config, **options}
    return wb.Trainer(model, optimizer, objective=objective, seed=seed, **options)


def train(
    data: str | Path | None = None,
    *,
    epochs: int | None = None,
    steps: int | None = None,
    large: bool = False,
    seed: int = 0,
    resume: str | Path | None = None,
    **options: Any,
) -> Outcome:
    """Train, and score the held-out images once. `large` starts from a pretrained ResNet-18."""
    dataset, config = load(data), _large_config(resume) if large else SMALL
    batches, validate_every = Batches(dataset.train, config, seed), None
    if config is LARGE and epochs is None:
        validate_every = len(batches) * math.ceil(_STEPS_TO_VALIDATE / len(batches))
    if epochs is None and steps is None:
        enough = max(_LARGE_EPOCHS, math.ceil(_LARGE_STEPS / len(batches)))
        epochs = enough if config is LARGE else EPOCHS
    total = steps or (epochs or 1) * len(batches)
    options = {"frozen_stages": 1 if config is LARGE else 0, **options}
    trainer = make_trainer(len(dataset.classes), config, steps=total, seed=seed, **options)
    run = trainer.fit(
        batches,
        epochs=epochs,
        steps=steps,
        resume=resume,
        validation_data=Batches(dataset.held_out, config),
        validate_every=validate_every,
        callbacks=[log_masks(trainer, dataset.held_out)],
    )
    return Outcome(trainer, run, dataset.name, score(trainer, dataset.held_out))


def _large_config(resume: str | Path | wb.Run | None) -> Config:
    """A run goes on as it began. `resume` may be a checkpoint within its folder."""
    path = resume.path if isinstance(resume, wb.Run) else resume
    for folder in [path, *Path(path).absolute().parents[:2]] if path else []:
        with suppress(wb.CheckpointError):
            stored = wb.load_run(folder).settings.get("config") or {}
            return LARGE if stored.get("crop") else FIRST_LARGE
    return LARGE
