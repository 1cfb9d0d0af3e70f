"""Models whose activations take some megabytes, and a way to measure them."""

import gc

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np

from tests.engine.plain import fit, trainer_for

ROWS, LENGTH, WIDTH = 256, 8, 16


def chain(*inner, blocks=8):
    """Blocks that each keep several times what they return. `inner` makes more layers for each."""
    mx.random.seed(1)
    wide = 4 * WIDTH

    def block():
        middle = [make(wide) for make in inner]
        return nn.Sequential(nn.Linear(WIDTH, wide), *middle, nn.Tanh(), nn.Linear(wide, WIDTH))

    return nn.Sequential(*(block() for _ in range(blocks)))


def data(rows=ROWS, length=LENGTH):
    x = np.random.default_rng(0).normal(size=(rows, length, WIDTH)).astype(np.float32)
    return x, np.sin(x)


def trainer_with(model, **options):
    return trainer_for(model, optim.SGD(0.05, momentum=0.5), **options)


def peak_of(function):
    gc.collect()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    function()
    return mx.get_peak_memory() - before


def limited(make, share=0.4, batch=None, **options):
    """A trainer that has had no limit, and one that had that share of the first one's peak."""
    batch = batch or data()
    free = trainer_with(make(), **options)
    limit = int(share * peak_of(lambda: fit(free, *batch, batch_size=len(batch[0]), epochs=2)))
    tight = trainer_with(make(), memory_limit=limit, **options)
    assert peak_of(lambda: fit(tight, *batch, batch_size=len(batch[0]), epochs=2)) <= limit
    return free, tight


def cures(trainer):
    return {row.op: row for row in trainer.fallbacks if row.kind == "memory"}
