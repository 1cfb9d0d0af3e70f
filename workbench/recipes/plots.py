"""The pictures that several notebooks draw."""

from collections.abc import Sequence

import matplotlib.pyplot as plt
import numpy as np


def show_images(images: np.ndarray, captions: Sequence[object]) -> None:
    """Draw a row of greyscale images, each under its caption."""
    _, axes = plt.subplots(1, len(images), figsize=(0.9 * len(images), 1.2), squeeze=False)
    for axis, image, caption in zip(axes[0], images, captions, strict=True):
        axis.imshow(image, cmap="gray_r")
        axis.set_title(str(caption), fontsize=9, parse_math=False)
        axis.set_axis_off()
    plt.show()


def show_confusion(truth: np.ndarray, predicted: np.ndarray, names: Sequence[object]) -> None:
    """Draw how often each class was taken for each other. Only the mistakes are coloured."""
    counts = np.zeros((len(names), len(names)), int)
    np.add.at(counts, (truth, predicted), 1)
    mistakes = counts - np.diag(counts.diagonal())

    _, axis = plt.subplots(figsize=(1 + 0.42 * len(names),) * 2)
    axis.imshow(mistakes, cmap="Oranges", vmax=1.6 * max(mistakes.max(), 1))
    for row, column in np.argwhere(counts):
        axis.text(column, row, counts[row, column], ha="center", va="center", fontsize=9)
    labels = [str(name) for name in names]
    turn = 90 if max(map(len, labels)) > 2 else 0
    axis.set_xticks(range(len(names)), labels, rotation=turn, parse_math=False)
    axis.set_yticks(range(len(names)), labels, parse_math=False)
    axis.set(xlabel="predicted", ylabel="true")
    plt.show()
