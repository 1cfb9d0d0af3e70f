"""A small job with everything that a resumed run has to get right.

`python -m tests.engine.resumable RUNS_DIR [RUN]` trains it. After each step it prints the step's
number and waits for a line, and only then writes that step's checkpoint.
"""

import sys

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
from mlx.utils import tree_flatten

import workbench as wb
from workbench.engine.checkpoints import schedule

_random = np.random.default_rng(0)
X = _random.normal(size=(50, 4)).astype(np.float32)
Y = (X[:, 0] + _random.normal(size=50) > 0).astype(np.int32)
STEPS_PER_EPOCH = 5  # Of 40 samples, the last batch holding four.
LONG_EPOCHS = 12


def make_trainer(runs_dir, weights_seed=0, **options):
    mx.random.seed(weights_seed)
    model = nn.Sequential(
        nn.Linear(4, 8), nn.BatchNorm(8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 2)
    )
    optimizer = optim.Adam(optim.cosine_decay(0.05, 100), bias_correction=True)
    options = {"seed": 7, "device": "cpu", "metrics": ["accuracy"], **options}
    return wb.Trainer(model, optimizer, "cross_entropy", runs_dir=runs_dir, **options)


class Annealed(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self._means = 0, (mx.zeros(4),)

    def __call__(self, x):
        if self.training:
            self.calls, self._means = self.calls + 1, (0.5 * self._means[0] + x.mean(0),)
        return (x - self._means[0]) * (1 + 4 / self.calls)


def annealed_trainer(runs_dir):
    """The trainer of the fixture in format 2, whose step carries a Python value and a tuple."""
    mx.random.seed(0)
    model = nn.Sequential(Annealed(), nn.Linear(4, 2))
    options = {"seed": 7, "device": "cpu", "name": "fixture", "runs_dir": runs_dir}
    return wb.Trainer(model, optim.Adam(0.05), "cross_entropy", **options)


def fit(trainer, **options):
    return trainer.fit(X, Y, batch_size=9, validation_split=0.2, verbose=False, **options)


def outcome(trainer, run):
    """All that must be the same, bit for bit, however often the run was broken."""
    arrays = tree_flatten([trainer.model.parameters(), trainer.optimizer.state])
    return {
        "arrays": {name: array.tolist() for name, array in arrays},
        "steps": {name: values.tolist() for name, values in run.steps.items()},
        "history": run.history,
    }


def report_and_wait(event):
    if isinstance(event, wb.StepFinished):
        print(event.step, flush=True)
        input()


if __name__ == "__main__":
    # A checkpoint at every step, so that kills land in writes.
    schedule.CHECKPOINT_SECONDS = schedule._LEAST_TRAINING_PER_WRITE = 0
    schedule._WRITING_SHARE = 1e9
    fit(
        make_trainer(sys.argv[1]),
        epochs=LONG_EPOCHS,
        resume=sys.argv[2] if sys.argv[2:] else None,
        callbacks=[report_and_wait],
    )
