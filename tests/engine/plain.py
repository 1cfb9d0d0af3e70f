"""Small models and data, and the hand-written loop that the trainer is compared with."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
from mlx.utils import tree_flatten

import workbench as wb

_rng = np.random.default_rng(0)
X = _rng.normal(size=(20, 4)).astype(np.float32)
Y = (X[:, :3] * 2 + 1).astype(np.float32)
LABELS = X[:, :3].argmax(axis=1)


class Apply(nn.Module):
    """A layer that is one function."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def __call__(self, x):
        return self.function(x)


def network(*middle):
    """Two dense layers with the same weights every time. `middle` starts at "layers.1"."""
    mx.random.seed(1)
    layers = [item if isinstance(item, nn.Module) else Apply(item) for item in middle]
    return nn.Sequential(nn.Linear(4, 4), *layers, nn.Linear(4, 3))


def stateful(*middle):
    """A network whose step also advances BatchNorm's statistics and the random state."""
    return network(*middle, nn.BatchNorm(4), nn.Dropout(0.3))


def trainer_for(model, optimizer=None, loss="mse", **options):
    options = {"runs_dir": None, "seed": 7} | options
    loss = None if "objective" in options else loss
    return wb.Trainer(model, optimizer or optim.SGD(0.05, momentum=0.5), loss, **options)


def fit(trainer, x=X, y=Y, **options):
    return trainer.fit(x, y, **({"batch_size": 8, "shuffle": False, "verbose": False} | options))


def trained(model, **options):
    trainer = trainer_for(model, **options)
    fit(trainer)
    return trainer


def mse(model, x, y):
    return nn.losses.mse_loss(model(x), y)


def masked(model, x, y):
    """A mean over the large targets, of which each batch has another number, and that number."""
    kept = y > 1
    return (((model(x) - y) ** 2) * kept).sum() / kept.sum(), kept.sum()


def plain_loop(model, optimizer=None, objective=mse, *, y=Y, epochs=1, batch_size=8, before=None):
    """Train with MLX alone, on the CPU. Gives the loss of each step."""
    optimizer = optimizer or optim.SGD(0.05, momentum=0.5)
    mx.random.seed(7)
    losses = []
    with mx.stream(mx.cpu):
        for start in list(range(0, len(X), batch_size)) * epochs:
            batch = [mx.array(array[start : start + batch_size]) for array in (X, y)]
            if before:
                before(len(losses) + 1)
            loss, gradients = nn.value_and_grad(model, objective)(model, *batch)
            optimizer.update(model, gradients)
            mx.eval(model.parameters(), optimizer.state)
            losses.append(loss.item())
    return losses


def plainly_trained(model, **options):
    plain_loop(model, **options)
    return model


def arrays(tree):
    tree = tree.parameters() if isinstance(tree, nn.Module) else tree
    with mx.stream(mx.cpu):
        return {path: np.array(array.astype(mx.float32)) for path, array in tree_flatten(tree)}


def assert_same(actual, expected, tolerance=2e-5):
    actual, expected = (t if _is_numpy(t) else arrays(t) for t in (actual, expected))
    assert actual.keys() == expected.keys()
    for path in expected:
        np.testing.assert_allclose(
            actual[path], expected[path], rtol=tolerance, atol=tolerance, err_msg=path
        )


def _is_numpy(tree):
    return type(tree) is dict and all(isinstance(v, np.ndarray) for v in tree.values())


def rows(trainer):
    return [(row.layer, row.op, row.kind) for row in trainer.fallbacks]


def line_of(function, offset=0):
    code = function.__code__
    return f"{code.co_filename}:{code.co_firstlineno + offset}"


def after_step(function):
    return lambda event: isinstance(event, wb.StepFinished) and function(event.step)
