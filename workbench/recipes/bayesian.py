"""Regression with predictive intervals: a network with a distribution over its first layer."""

import math
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
from scipy.special import ndtr

import workbench as wb
from workbench.recipes import Outcome
from workbench.recipes.data import downloads
from workbench.recipes.data.summary import counted, listed
from workbench.recipes.data.tables import Table, read_table

STEPS = 20_000
BATCH_SIZE = 32
UNITS = 8
DRAWS = 128
# Small weights keep a sigmoid linear, and the prior then prunes units before they learn a curve.
GAIN = 3
MIN_ROWS = 10
MAX_FEATURES = 500  # The posterior's factor has (8 x features)^2 entries: 16 million here.


class Rows(NamedTuple):
    """Standardised features, and the standardised target as one column."""

    x: np.ndarray
    y: np.ndarray


@dataclass(frozen=True)
class Split:
    """A table split 70/30 and standardised by its training rows."""

    name: str
    target: str
    train: Rows
    test: Rows
    target_mean: float
    target_scale: float

    def unscale(self, y: np.ndarray) -> np.ndarray:
        """Standardised targets or predictions, in the target's own units."""
        return np.asarray(y, np.float64) * self.target_scale + self.target_mean


def load(
    data: str | Path | None = None, target: str | float | None = None, *, download: bool = True
) -> Split:
    """Your own CSV file, else white Wine Quality, else the UCI Wine table that mlxtend ships.

    Args:
        data: A CSV file of numbers.
        target: The column to predict: a name, or a number counted from 1. By default the last.
        download: Whether the network may be used.
    """
    try:
        path = downloads.locate(downloads.WINE_QUALITY, data, download=download)
    except downloads.Unavailable as reason:
        from mlxtend.data import wine_data

        print(f"Using mlxtend's 178 rows of UCI Wine. {reason}")
        names = ["alcohol", *(f"column {number}" for number in range(2, 14)), "cultivar"]
        return split(Table("mlxtend's UCI Wine", names, np.column_stack(wine_data())), target)
    file = _only_table(path) if path.is_dir() else path
    return split(read_table(file, max_features=MAX_FEATURES), target)


def _only_table(folder: Path) -> Path:
    files = sorted(file for file in folder.glob("[!.]*") if file.suffix.lower() == ".csv")
    usual = folder / Path(downloads.WINE_QUALITY.place).name
    if len(files) != 1 and usual not in files:
        raise wb.DataError(f"{folder} holds {len(files)} CSV files. Give the path of one.")
    chosen = usual if usual in files else files[0]
    if others := [file.name for file in files if file != chosen]:
        print(f"Leaving out the other tables in {folder}: {listed(others)}.")
    return chosen


def split(table: Table, target: str | float | None = None) -> Split:
    """Hold out 30% of the rows, the same ones every time."""
    table, column = _numeric_part(table, table.column_index(target))
    rows, features = len(table.values), len(table.columns) - 1
    if rows < MIN_ROWS or not 1 <= features <= MAX_FEATURES:
        raise wb.DataError(
            f"{table.name} has {rows:,} rows and {features:,} features. This model needs at least "
            f"{MIN_ROWS} rows and 1 to {MAX_FEATURES} features."
        )
    shuffled = table.values[np.random.default_rng(0).permutation(rows)]
    cut = round(0.7 * rows)
    mean, constant = shuffled[:cut].mean(axis=0), np.ptp(shuffled[:cut], axis=0) == 0
    if constant[column]:
        raise wb.DataError(
            f"The target, {table.columns[column]!r}, is {mean[column]:g} in every training row of "
            f"{table.name}. Choose another column (--target)."
        )
    scale = np.where(constant, 1, shuffled[:cut].std(axis=0))
    scaled = ((shuffled - mean) / scale).astype(np.float32)
    train, test = (
        Rows(np.delete(part, column, 1), part[:, [column]]) for part in np.split(scaled, [cut])
    )
    print(
        f"Predicting {table.columns[column]!r} from {counted(features, 'feature')}, with "
        f"{rows:,} rows: {cut:,} train, {rows - cut:,} test."
    )
    return Split(table.name, table.columns[column], train, test, mean[column], scale[column])


def _numeric_part(table: Table, target: int) -> tuple[Table, int]:
    """The table without its columns of text, and the target's position in it."""
    numeric = ~np.isnan(table.values[0])
    if not numeric[target]:
        raise wb.DataError(
            f"The target, {table.columns[target]!r}, holds no numbers in {table.name}. Name the "
            "column to predict (--target)."
        )
    for name in compress(table.columns, ~numeric):
        print(f"Leaving out {name!r}, which holds no numbers.")
    kept = Table(table.name, list(compress(table.columns, numeric)), table.values[:, numeric])
    return kept, int(numeric[:target].sum())


class VariationalLinear(nn.Module):
    """A dense layer whose weights and biases are jointly Gaussian, with full covariance.

    It returns (draws, rows, outputs). Training takes one fresh draw of the weights at each step.
    Evaluation always takes the same `DRAWS`, so that predictions repeat.
    """

    def __init__(self, inputs: int, outputs: int):
        super().__init__()
        self.outputs = outputs
        size = (inputs + 1) * outputs
        self.mean = GAIN * mx.random.normal((size,)) / math.sqrt(inputs)
        self.log_diagonal = mx.full((size,), -3.0)
        self.lower = mx.zeros((size, size))

    def factor(self) -> mx.array:
        """The lower-triangular L in the covariance L L^T."""
        # Scaled down, or the optimizer's jitter in a row's many entries would add up to a variance.
        below = mx.tril(self.lower, -1) / math.sqrt(self.mean.size)
        return below + mx.diag(mx.exp(self.log_diagonal))

    def divergence(self) -> mx.array:
        """The Kullback-Leibler divergence from the standard normal prior."""
        squares = self.factor().square().sum() + self.mean.square().sum()
        return (squares - self.mean.size) / 2 - self.log_diagonal.sum()

    def __call__(self, x: mx.array) -> mx.array:
        draws, key = (1, None) if self.training else (DRAWS, mx.random.key(0))
        noise = mx.random.normal((draws, self.mean.size), key=key)
        weights = (self.mean + noise @ self.factor().T).reshape(draws, -1, self.outputs)
        return x @ weights[:, :-1] + weights[:, -1:]


class BayesianNetwork(nn.Module):
    """Gives one prediction for each draw of its weights, shaped (rows, draws)."""

    def __init__(self, features: int):
        super().__init__()
        self.norm = nn.BatchNorm(features, momentum=0.01)
        self.variational = VariationalLinear(features, UNITS)
        self.output = nn.Linear(UNITS, 1)
        self.output.weight *= GAIN
        self.log_noise = mx.array(0.0)  # The log standard deviation of the observation noise.

    def __call__(self, x: mx.array) -> mx.array:
        return self.output(mx.sigmoid(self.variational(self.norm(x))))[..., 0].T


def make_trainer(data: Split, *, steps: int = STEPS, seed: int = 0, **options: Any) -> wb.Trainer:
    """A new Bayesian network that minimises the negative evidence lower bound, per row."""
    rows, features = data.train.x.shape

    def objective(model: BayesianNetwork, x: mx.array, y: mx.array) -> dict[str, mx.array]:
        misfit = (model(x) - y) * mx.exp(-model.log_noise)
        return {
            "misfit": misfit.square().mean() / 2 + model.log_noise + math.log(2 * math.pi) / 2,
            "divergence": model.variational.divergence() / rows,
        }

    mx.random.seed(int(seed))
    options = {"name": "bayesian", **options}
    model = BayesianNetwork(features)
    return wb.Trainer(model, _optimizer(steps), objective=objective, seed=seed, **options)


def make_plain_trainer(
    data: Split, *, steps: int = STEPS, seed: int = 0, **options: Any
) -> wb.Trainer:
    """The ordinary 8-8-1 network to compare with, on squared error."""
    mx.random.seed(int(seed))
    model = nn.Sequential(
        nn.Linear(data.train.x.shape[1], UNITS),
        nn.Sigmoid(),
        nn.Linear(UNITS, UNITS),
        nn.Sigmoid(),
        nn.Linear(UNITS, 1),
    )
    options = {"name": "plain", **options}
    return wb.Trainer(model, _optimizer(steps), loss="mse", seed=seed, **options)


def _optimizer(steps: int) -> optim.Optimizer:
    return optim.RMSprop(optim.cosine_decay(7e-3, steps, 1e-4))


def predict(trainer: wb.Trainer, data: Split, x: np.ndarray) -> np.ndarray:
    """Rows of the predictive mean and the ends of its 95% interval, in the target's units."""
    draws = trainer.predict(x, batch_size=1024).astype(np.float64)
    noise = math.exp(trainer.model.log_noise.item())
    ends = [_mixture_quantile(draws, noise, level) for level in (0.025, 0.975)]
    return data.unscale(np.stack([draws.mean(axis=1), *ends]))


def _mixture_quantile(centres: np.ndarray, scale: float, level: float) -> np.ndarray:
    """For each row, a quantile of an even mixture of normal distributions, by bisection."""
    low, high = centres.min(axis=1) - 5 * scale, centres.max(axis=1) + 5 * scale
    for _ in range(24):
        middle = (low + high) / 2
        below = ndtr((middle[:, None] - centres) / scale).mean(axis=1) < level
        low, high = np.where(below, middle, low), np.where(below, high, middle)
    return (low + high) / 2


def score(trainer: wb.Trainer, data: Split) -> dict[str, float]:
    """On the test rows: the error, that of linear regression, and how often the interval holds."""
    truth = data.unscale(data.test.y[:, 0])
    mean, low, high = predict(trainer, data, data.test.x)
    train_x, test_x = (np.insert(rows.x, 0, 1, axis=1) for rows in (data.train, data.test))
    coefficients = np.linalg.lstsq(train_x, data.train.y[:, 0], rcond=None)[0]
    linear = data.unscale(test_x @ coefficients)
    return {
        "test_rmse": math.sqrt(np.mean((mean - truth) ** 2)),
        "linear_rmse": math.sqrt(np.mean((linear - truth) ** 2)),
        "coverage": float(np.mean((low <= truth) & (truth <= high))),
    }


def batch_size(rows: int) -> int:
    """32, or the next size that leaves no last batch of one row: BatchNorm needs two."""
    return next(size for size in range(BATCH_SIZE, BATCH_SIZE + rows) if rows % size != 1)


def train(
    data: str | Path | None = None,
    *,
    target: str | float | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    resume: str | Path | None = None,
    **options: Any,
) -> Outcome:
    """Train on 70% of the rows, and test once on the rest."""
    table = load(data, target)
    rows = len(table.train.y)
    size = batch_size(rows)
    if epochs is None and steps is None:
        steps = STEPS
    trainer = make_trainer(table, steps=steps or (epochs or 1) * math.ceil(rows / size), **options)
    run = trainer.fit(*table.train, epochs=epochs, steps=steps, batch_size=size, resume=resume)
    return Outcome(trainer, run, table.name, score(trainer, table))
