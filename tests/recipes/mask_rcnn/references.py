"""Slow, plain versions of the model's parts, in Python loops and float64."""

import math

import numpy as np


def random_boxes(rng, shape, side=64.0):
    corners = np.sort(rng.uniform(0, side, (*shape, 2, 2)), axis=-2)
    return corners.reshape(*shape, 4).astype(np.float32)


def iou(a, b):
    width = max(0.0, min(a[2], b[2]) - max(a[0], b[0]))
    height = max(0.0, min(a[3], b[3]) - max(a[1], b[1]))
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - width * height
    return width * height / union if union else 0.0


def encode(box, reference):
    def centred(left, top, right, bottom):
        return (left + right) / 2, (top + bottom) / 2, right - left, bottom - top

    (x, y, w, h), (rx, ry, rw, rh) = centred(*map(float, box)), centred(*map(float, reference))
    return [(x - rx) / rw, (y - ry) / rh, math.log(w / rw), math.log(h / rh)]


def suppress(boxes, usable, threshold, groups):
    kept = []
    for index, box in enumerate(boxes):
        rivals = [boxes[other] for other in kept if groups[other] == groups[index]]
        if usable[index] and all(iou(box, rival) <= threshold for rival in rivals):
            kept.append(index)
    return kept


def roi_align_terms(shapes, boxes, bins, samples, roi_size):
    """Each term of the result: where it is added, its level, the cell it reads, and its weight."""
    for image, number in np.ndindex(boxes.shape[:2]):
        left, top, right, bottom = boxes[image, number].tolist()
        side = math.sqrt((right - left) * (bottom - top))
        level = min(max(math.floor(math.log2(side / roi_size)), 0), len(shapes) - 1) if side else 0
        (height, width), stride = shapes[level], 4 * 2**level
        for i, j in np.ndindex(bins * samples, bins * samples):
            y = (top + (bottom - top) * (i + 0.5) / (bins * samples)) / stride - 0.5
            x = (left + (right - left) * (j + 0.5) / (bins * samples)) / stride - 0.5
            y, x = min(max(y, 0), height - 1), min(max(x, 0), width - 1)
            for row in {math.floor(y), math.ceil(y)}:
                for column in {math.floor(x), math.ceil(x)}:
                    weight = (1 - abs(y - row)) * (1 - abs(x - column)) / samples**2
                    place = image, number, i // samples, j // samples
                    yield place, level, (image, row, column), weight


def resnet18(weights, images):
    """The four stages' outputs, from weights with timm's names and layout. Channels are last."""

    def windows(x, size, stride, fill=0.0):
        edge = (size // 2,) * 2
        x = np.pad(x, [(0, 0), edge, edge, (0, 0)], constant_values=fill)
        view = np.lib.stride_tricks.sliding_window_view(x, (size, size), axis=(1, 2))
        return view[:, ::stride, ::stride]

    def layer(x, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"].astype(float)
        x = np.tensordot(windows(x, kernel.shape[-1], stride), kernel, [(3, 4, 5), (1, 2, 3)])
        x = (x - weights[f"{norm}.running_mean"]) / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
        return x * weights[f"{norm}.weight"] + weights[f"{norm}.bias"]

    x = (images / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    x = windows(layer(x, "conv1", "bn1", 2).clip(0), 3, 2, -np.inf).max((-2, -1))
    stages = []
    for stage in range(1, 5):
        for block in range(2):
            name, stride = f"layer{stage}.{block}", 2 if stage > 1 and block == 0 else 1
            inner = layer(x, f"{name}.conv1", f"{name}.bn1", stride).clip(0)
            if stride == 2:
                x = layer(x, f"{name}.downsample.0", f"{name}.downsample.1", 2)
            x = (x + layer(inner, f"{name}.conv2", f"{name}.bn2")).clip(0)
        stages.append(x)
    return stages
