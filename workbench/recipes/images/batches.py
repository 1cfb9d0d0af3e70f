"""Picture files as batches, which are decoded while the step before them runs."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from workbench.recipes.images.ahead import map_ahead
from workbench.recipes.images.config import Config
from workbench.recipes.images.decoding import centre, random_crop
from workbench.recipes.images.folder import Picture


class Batches:
    """An iterable of (pixels, labels). It holds two batches beside the one in use.

    With a `seed`, each pass has a new order and new crops. Without, it has the pictures' centres.
    """

    def __init__(self, pictures: Sequence[Picture], config: Config, seed: int | None = None):
        self._pictures, self._config = pictures, config
        # The trainer finds this generator, and restores it when a run is resumed.
        self._random = None if seed is None else np.random.default_rng(seed)

    def __len__(self) -> int:
        return math.ceil(len(self._pictures) / self._config.batch_size)

    def __iter__(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        count, batch_size = len(self._pictures), self._config.batch_size
        jobs: Iterator[tuple[int, int | None]] = zip(range(count), itertools.repeat(None))
        if self._random is not None:
            # All is drawn here, so that the threads' timing changes nothing.
            order, seeds = self._random.permutation(count), self._random.integers(2**63, size=count)
            jobs = zip(order, seeds, strict=True)
        rows = map_ahead(self._row, jobs, 2 * batch_size)
        while batch := list(itertools.islice(rows, batch_size)):
            pixels, labels = zip(*batch, strict=True)
            yield np.stack(pixels), np.array(labels, np.int32)

    def _row(self, job: tuple[int, int | None]) -> tuple[np.ndarray, int]:
        index, seed = job
        (path, label, _), size = self._pictures[index], self._config.size
        return centre(path, size) if seed is None else random_crop(path, size, seed), label
