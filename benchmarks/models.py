"""The five benchmark models in MLX, each with its loss and a seeded batch of random data."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn
import numpy as np

INTERIOR, WALLS, START = 1000, 400, 100
VOCABULARY, CONTEXT, WIDTH, HEADS, DEPTH = 256, 64, 128, 4, 2


@dataclass(frozen=True)
class Workload:
    """A model to train with Adam.

    Attributes:
        title: Its name in tables.
        build: Makes the model. `build(dropout=False)` makes one whose loss can be compared.
        objective: `objective(model, *batch)` is the loss.
        batch: Makes one batch of NumPy arrays from a random generator.
        learning_rate: Adam's.
    """

    title: str
    build: Callable[..., nn.Module]
    objective: Callable[..., mx.array]
    batch: Callable[[np.random.Generator], tuple[np.ndarray, ...]]
    learning_rate: float = 1e-3


class Flatten(nn.Module):
    def __call__(self, x: mx.array) -> mx.array:
        return x.flatten(1)


class SameConv2d(nn.Conv2d):
    """Keeps the image's size under an even kernel, which needs more padding after than before."""

    def __call__(self, x: mx.array) -> mx.array:
        sides = [((size - 1) // 2, size // 2) for size in self.weight.shape[1:3]]
        return super().__call__(mx.pad(x, [(0, 0), *sides, (0, 0)]))


class Transformer(nn.Module):
    """A causal language model over bytes."""

    def __init__(self, dropout: bool = True):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.encoder = nn.TransformerEncoder(
            DEPTH, WIDTH, HEADS, dropout=0.1 * dropout, activation=nn.gelu
        )
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def __call__(self, tokens: mx.array) -> mx.array:
        x = self.tokens(tokens) + self.positions(mx.arange(tokens.shape[1]))
        return self.head(self.encoder(x, "causal"))


def mlp(dropout: bool = True) -> nn.Module:
    return nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


def digit_cnn(dropout: bool = True) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Dropout(0.25 * dropout), Flatten()),
        *(nn.Linear(12 * 12 * 64, 128), nn.ReLU(), nn.Dropout(0.5 * dropout), nn.Linear(128, 10)),
    )


def keyword_cnn(dropout: bool = True) -> nn.Module:
    return nn.Sequential(
        *(SameConv2d(1, 64, (20, 8)), nn.ReLU(), nn.Dropout(0.5 * dropout), nn.MaxPool2d(2)),
        *(SameConv2d(64, 64, (10, 4)), nn.ReLU(), nn.Dropout(0.5 * dropout)),
        *(Flatten(), nn.Linear(49 * 20 * 64, 12)),
    )


def heat_network(dropout: bool = True) -> nn.Module:
    hidden = [layer for width in [3] + [200] * 8 for layer in (nn.Linear(width, 200), nn.Tanh())]
    return nn.Sequential(*hidden, nn.Linear(200, 1))


def cross_entropy(model: nn.Module, x: mx.array, y: mx.array) -> mx.array:
    return nn.losses.cross_entropy(model(x), y, reduction="mean")


def heat_loss(model: nn.Module, points: mx.array) -> mx.array:
    """The residual of u_t = u_xx + u_yy, zero on the walls, and a sine bump at t = 0."""
    interior, walls, start = mx.split(points, [INTERIOR, INTERIOR + WALLS])

    def curvature(axis: int) -> tuple[mx.array, mx.array]:
        along = mx.broadcast_to(mx.eye(3)[axis], interior.shape)
        (slope,), (second,) = mx.vjp(mx.grad(lambda p: model(p).sum()), [interior], [along])
        return slope, second[:, axis]

    (slope, u_xx), (_, u_yy) = curvature(0), curvature(1)
    residual = slope[:, 2] - u_xx - u_yy
    bump = mx.sin(math.pi * start[:, 0]) * mx.sin(math.pi * start[:, 1])
    return sum(
        error.square().mean() for error in (residual, model(walls), model(start)[:, 0] - bump)
    )


def heat_points(random: np.random.Generator) -> tuple[np.ndarray]:
    points = random.random((INTERIOR + WALLS + START, 3), np.float32)
    for index, wall in enumerate(np.split(points[INTERIOR:-START], 4)):
        wall[:, index // 2] = index % 2
    points[-START:, 2] = 0
    return (points,)


def labelled(*shape: int, classes: int) -> Callable[[np.random.Generator], tuple[np.ndarray, ...]]:
    return lambda random: (
        random.random(shape, np.float32),
        random.integers(classes, size=shape[0], dtype=np.int32),
    )


def text(random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    tokens = random.integers(VOCABULARY, size=(32, CONTEXT + 1), dtype=np.int32)
    return tokens[:, :-1].copy(), tokens[:, 1:].copy()


WORKLOADS = {
    "mlp": Workload("MLP", mlp, cross_entropy, labelled(128, 784, classes=10)),
    "digits": Workload("Digit CNN", digit_cnn, cross_entropy, labelled(128, 28, 28, 1, classes=10)),
    "keywords": Workload(
        "Keyword CNN", keyword_cnn, cross_entropy, labelled(100, 98, 40, 1, classes=12)
    ),
    "heat": Workload("Heat network", heat_network, heat_loss, heat_points, learning_rate=1e-4),
    "transformer": Workload("Transformer", Transformer, cross_entropy, text),
}
