"""Detections at each image's own size, and their average precision by COCO's own evaluator."""

import contextlib
import io
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from pycocotools import mask as run_lengths
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import workbench as wb
from workbench.recipes.mask_rcnn.data.batches import fitted
from workbench.recipes.mask_rcnn.data.samples import Instance, Sample, compress


class Found(NamedTuple):
    """A detected object, and the model's confidence in it."""

    instance: Instance
    score: float


def detect(trainer: wb.Trainer, pixels: np.ndarray) -> list[Found]:
    """The objects in one RGB or greyscale image of bytes, of any size, best first."""
    pixels = np.asarray(pixels)
    if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in [(), (3,), (4,)]:
        raise wb.DataError(
            f"The image is {pixels.dtype} of shape {pixels.shape}. Give one image of uint8, shaped "
            "(height, width, 3) or (height, width)."
        )
    model = trainer.model
    square, scale = fitted(pixels, model.config.image_size)
    output = {name: values[0] for name, values in trainer.predict(square[None]).items()}
    height, width = pixels.shape[:2]
    found = []
    for row in np.flatnonzero(output["labels"]):
        box, mask = output["boxes"][row] / scale, output["masks"][row]
        if mask.shape != (height, width):  # Pasting again is sharper than scaling the result.
            mask = model.paste(mx.array(output["box_masks"][row]), mx.array(box), height, width)
        box = box.clip(0, [width, height] * 2)
        instance = Instance(int(output["labels"][row]), tuple(box.tolist()), compress(mask))
        found.append(Found(instance, float(output["scores"][row])))
    return found


def score(trainer: wb.Trainer, samples: Sequence[Sample]) -> dict[str, float]:
    """The `average_precision` of the trainer's model on these samples."""
    return average_precision(samples, [detect(trainer, sample.pixels()) for sample in samples])


def average_precision(
    samples: Sequence[Sample], found: Sequence[Sequence[Found]]
) -> dict[str, float]:
    """For boxes and masks, at an IoU of 0.5 and averaged up to 0.95. NaN if there is no object."""
    truth = [[Found(instance, 1.0) for instance in sample.instances] for sample in samples]
    labels = {instance.label for sample in samples for instance in sample.instances}
    figures: dict[str, float] = {}
    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints its progress.
        for name, kind in [("box", "bbox"), ("mask", "segm")]:
            evaluator = COCOeval(_coco(samples, truth, labels), _coco(samples, found, labels), kind)
            evaluator.evaluate()
            evaluator.accumulate()
            evaluator.summarize()
            overall, at_half = (float(v) if v >= 0 else np.nan for v in evaluator.stats[:2])
            figures |= {f"{name}_ap50": at_half, f"{name}_ap": overall}
    return figures


def _coco(
    samples: Sequence[Sample], objects: Sequence[Sequence[Found]], labels: Iterable[int]
) -> COCO:
    annotations: list[dict[str, Any]] = []
    for image, rows in enumerate(objects):
        for instance, confidence in rows:
            left, top, right, bottom = instance.box
            annotations.append(
                {
                    "id": len(annotations) + 1,  # The evaluator takes an id of 0 for no match.
                    "image_id": image,
                    "category_id": instance.label,
                    "bbox": [left, top, right - left, bottom - top],
                    "segmentation": instance.runs,
                    "area": float(run_lengths.area(instance.runs)),
                    "iscrowd": int(instance.crowd),
                    "score": confidence,
                }
            )
    coco = COCO()
    coco.dataset = {
        "images": [{"id": i, "height": s.height, "width": s.width} for i, s in enumerate(samples)],
        "categories": [{"id": label} for label in labels],
        "annotations": annotations,
    }
    coco.createIndex()
    return coco
