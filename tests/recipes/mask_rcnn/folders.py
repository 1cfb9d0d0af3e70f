"""A small folder in COCO's format, with each kind of annotation and image."""

import json

import numpy as np
from PIL import Image
from pycocotools import mask as run_lengths


def rectangle(height, width, left, top, right, bottom):
    mask = np.zeros((height, width), np.uint8, order="F")
    mask[top:bottom, left:right] = 1
    return mask


def document():
    ring = rectangle(50, 20, 2, 10, 18, 40) - rectangle(50, 20, 6, 20, 12, 30)
    compressed = run_lengths.encode(ring)
    annotations = [
        (7, 90, [4, 5, 16, 10], [[4, 5, 20, 5, 20, 15, 4, 15]], 0),
        (7, 3, [0, 0, 2, 30], {"size": [30, 40], "counts": [0, 60, 1140]}, 1),
        (7, 3, [9, 9, 0, 0], [[9, 9, 9, 9, 9, 9]], 0),
        (0, 3, [2, 10, 16, 30], {**compressed, "counts": compressed["counts"].decode()}, 0),
    ]
    fields = ("image_id", "category_id", "bbox", "segmentation", "iscrowd")
    return {
        "images": [
            {"id": 7, "file_name": "wide.jpg", "height": 30, "width": 40},
            {"id": 0, "file_name": "grey.png", "height": 50, "width": 20},
            {"id": 12, "file_name": "empty.png", "height": 16, "width": 16},
        ],
        "categories": [{"id": 90, "name": "crème"}, {"id": 3, "name": "ring"}],
        "annotations": [
            {"id": 100 + index, **dict(zip(fields, row, strict=True))}
            for index, row in enumerate(annotations)
        ],
    }


def write(root, content=None, file="annotations/instances_{}2017.json", images="{}2017"):
    """The same images to train and to validate on. `{}` stands for the name of the split."""
    for split in ("train", "val"):
        folder, path = root / images.format(split), root / file.format(split)
        folder.mkdir(parents=True, exist_ok=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (40, 30), "red").save(folder / "wide.jpg")
        Image.new("L", (20, 50), 77).save(folder / "grey.png")
        Image.new("RGBA", (16, 16), "blue").save(folder / "empty.png")
        path.write_text(json.dumps(content or document()))
    return root
