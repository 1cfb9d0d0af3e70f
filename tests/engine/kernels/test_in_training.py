"""The tuned kernels as the trainer puts them in."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx.utils import tree_flatten

import workbench as wb
from tests.engine.kernels.comparing import assert_close

X = np.random.default_rng(0).normal(size=(8, 8, 8, 2)).astype(np.float32)
Y = np.arange(8) % 3


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(
            *(nn.Conv2d(2, 4, 3, stride=2, padding=1), nn.Tanh(), nn.Dropout(0.25)),
            *(nn.ConvTranspose2d(4, 8, 2, stride=2), nn.GELU(), nn.MaxPool2d(2), nn.SiLU()),
        )
        self.attention = nn.MultiHeadAttention(8, 2)
        self.head = nn.Linear(8, 3)

    def __call__(self, x):
        x = self.image(x).flatten(1, 2)
        return self.head(self.attention(x, x, x).mean(1))


def trainer(**options):
    mx.random.seed(0)
    options = {"device": "cpu", "compile": False, "seed": 0, "runs_dir": None} | options
    return wb.Trainer(Everything(), optim.SGD(0.5), "cross_entropy", **options)


def weights(trainer):
    trainer.fit(X, Y, steps=3, batch_size=4, verbose=False)
    return [weight for _, weight in tree_flatten(trainer.model.parameters())]


@pytest.mark.parametrize("gpu", [None, wb.SimulatedGPU], ids=["cpu", "beside the stand-in"])
def test_trains_to_the_stock_weights(gpu):
    tuned = trainer(cpu_kernels="tuned", **({"gpu": gpu(), "device": "gpu"} if gpu else {}))
    tuned.place("image", "cpu")
    assert_close(weights(tuned), weights(trainer(cpu_kernels="stock")))


def test_the_plan_names_each_kernel_and_the_stand_in_keeps_stock():
    assert {op.kernel for op in trainer(cpu_kernels="tuned").plan(X, Y).ops} == {
        *("stock", "unfolded convolution", "max-pool", "dense layer"),
        *(f"vectorised {op}" for op in ("tanh", "erf", "sigmoid", "attention", "logsumexp")),
    }
    stand_in = trainer(cpu_kernels="tuned", gpu=wb.SimulatedGPU(), device="gpu")
    assert {op.kernel for op in stand_in.plan(X, Y).ops} == {"stock"}
