"""A physics-informed network for u_t = u_xx + u_yy on the unit square.

The walls are held at zero and the plate starts as sin(pi x) sin(pi y). There is no data: each
step draws new points and asks how far the network is from obeying the equation at them.
"""

from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import plotly.graph_objects as go

import workbench as wb
from workbench.recipes import Outcome

STEPS = 3_000
END_TIME = 0.1
INTERIOR_POINTS, EDGE_POINTS = 1_000, 100
# The residual's terms are about 2 pi^2 times the temperature. Unweighted, it drowns the others.
EDGE_WEIGHT = 300.0

Field = Callable[[mx.array], mx.array]


class HeatNetwork(nn.Module):
    """Maps rows of (x, y, t) to temperatures, through dense layers with tanh."""

    def __init__(self, depth: int = 3, width: int = 48):
        super().__init__()
        self.hidden = [nn.Linear(*sizes) for sizes in pairwise([3] + [width] * depth)]
        self.output = nn.Linear(width, 1)
        for layer in self.hidden:  # MLX's default shrinks the signal at every tanh layer.
            scale = (2 / sum(layer.weight.shape)) ** 0.5  # Glorot's.
            layer.weight = mx.random.normal(layer.weight.shape) * scale

    def __call__(self, points: mx.array) -> mx.array:
        x = points * mx.array([2, 2, 2 / END_TIME]) - 1
        for layer in self.hidden:
            x = mx.tanh(layer(x))
        return self.output(x)[:, 0]


def residual(temperature: Field, points: mx.array) -> mx.array:
    """u_t - u_xx - u_yy at each point."""

    def derivative(field: Field, axis: int) -> Field:
        direction = mx.broadcast_to(mx.eye(3)[axis], points.shape)
        return lambda at: mx.jvp(field, [at], [direction])[1][0]

    u_xx, u_yy = (derivative(derivative(temperature, axis), axis)(points) for axis in (0, 1))
    return derivative(temperature, 2)(points) - u_xx - u_yy


def objective(model: Field) -> dict[str, mx.array]:
    """The mean square error in the equation, on the walls and at the start, at fresh points."""

    def draw(count: int, *, x: Any = (0, 1), y: Any = (0, 1), t: Any = (0, END_TIME)) -> mx.array:
        low, high = mx.array([x, y, t], mx.float32).T
        return mx.random.uniform(low, high, (count, 3))

    walls = [draw(EDGE_POINTS, **{axis: (side, side)}) for axis in "xy" for side in (0, 1)]
    start = draw(EDGE_POINTS, t=(0, 0))
    initial = mx.sin(mx.pi * start[:, 0]) * mx.sin(mx.pi * start[:, 1])
    return {
        "equation": residual(model, draw(INTERIOR_POINTS)).square().mean(),
        "walls": EDGE_WEIGHT * model(mx.concatenate(walls)).square().mean(),
        "initial": EDGE_WEIGHT * (model(start) - initial).square().mean(),
    }


def grid(times: int = 11, side: int = 41) -> np.ndarray:
    """Evenly spaced (x, y, t) points, shaped (times, side, side, 3)."""
    edge = np.linspace(0, 1, side)
    t, y, x = np.meshgrid(np.linspace(0, END_TIME, times), edge, edge, indexing="ij")
    return np.stack([x, y, t], axis=-1).astype(np.float32)


def exact(points: np.ndarray) -> np.ndarray:
    """The closed-form solution."""
    x, y, t = np.moveaxis(points, -1, 0)
    return np.exp(-2 * np.pi**2 * t) * np.sin(np.pi * x) * np.sin(np.pi * y)


def predict(trainer: wb.Trainer, points: np.ndarray) -> np.ndarray:
    """The network's temperatures, in the shape of the grid."""
    return trainer.predict(points.reshape(-1, 3), batch_size=4096).reshape(points.shape[:-1])


def score(trainer: wb.Trainer) -> dict[str, float]:
    """The error on the grid, relative to the size of the exact solution."""
    points = grid()
    error = predict(trainer, points) - exact(points)
    return {"relative_l2": float(np.linalg.norm(error) / np.linalg.norm(exact(points)))}


def log_solution(trainer: wb.Trainer, *, every: int = 100) -> Callable[[object], None]:
    """A callback that logs the figure "solution" every so many steps, and when an epoch ends.

    It has the temperature across the middle of the plate at three times, beside the exact one.
    """
    if every < 1:
        raise wb.WorkbenchError(f"every={every!r} is not a number of steps. Give 1 or more.")
    points = grid(times=3)[:, 20]
    dotted = {"name": "exact", "line": {"color": "grey", "dash": "dot"}}

    def callback(event: object) -> None:
        if isinstance(event, wb.StepFinished) and event.step % every:
            return
        figure = go.Figure(layout={"xaxis_title": "x, at y = 0.5", "yaxis_title": "temperature"})
        for row, predicted in zip(points, predict(trainer, points), strict=True):
            x, style = row[:, 0].tolist(), dotted | {"showlegend": not figure.data}
            figure.add_scatter(x=x, y=exact(row).tolist(), **style)
            figure.add_scatter(x=x, y=predicted.tolist(), name=f"t = {row[0, 2]:.2f}")
        trainer.log(solution=figure)

    return callback


def make_trainer(
    *, steps: int = STEPS, large: bool = False, seed: int = 0, **options: Any
) -> wb.Trainer:
    """A new network, with a learning rate that decays over `steps`.

    `large` selects the published nine layers of 200, at their constant rate of 1e-4.
    """
    mx.random.seed(int(seed))
    model = HeatNetwork(9, 200) if large else HeatNetwork()
    rate = 1e-4 if large else optim.cosine_decay(1e-2, steps, 1e-5)
    optimizer = optim.Adam(rate, bias_correction=True)
    options = {"name": "heat", **options}
    return wb.Trainer(model, optimizer, objective=objective, seed=seed, **options)


def train(
    *,
    epochs: int | None = None,
    steps: int | None = None,
    large: bool = False,
    resume: str | Path | None = None,
    **options: Any,
) -> Outcome:
    """Train, and compare with the exact solution. With no data, an epoch means 100 steps."""
    if steps is None:
        steps = STEPS if epochs is None else 100 * epochs
    trainer = make_trainer(steps=steps, large=large, **options)
    run = trainer.fit(steps=steps, resume=resume, callbacks=[log_solution(trainer)])
    return Outcome(trainer, run, "points drawn at each step", score(trainer))
