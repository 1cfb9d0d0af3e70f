"""A small trainer for the dashboard's tests, in this process and in a kernel."""

import time

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np

import workbench as wb

X = np.random.default_rng(0).normal(size=(256, 8)).astype(np.float32)
Y = (X[:, 0] > 0).astype(np.int32)
FOREVER = 10**7


class Whiten(nn.Module):
    """Metal refuses `eigh`, so this layer gives the log a row."""

    def __call__(self, x):
        values, vectors = mx.linalg.eigh(x.T @ x / len(x) + mx.eye(x.shape[1]))
        return x @ (vectors * mx.rsqrt(values)) @ vectors.T


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.whiten = Whiten()
        self.body = nn.Sequential(nn.Linear(8, 16), nn.Tanh())
        self.head = nn.Linear(16, 2)

    def __call__(self, x):
        return self.head(self.body(self.whiten(x)))


def make_trainer(optimizer=None, **options):
    mx.random.seed(0)
    options = {"gpu": wb.SimulatedGPU(), "runs_dir": None, "metrics": ["accuracy"]} | options
    return wb.Trainer(Net(), optimizer or optim.SGD(0.01), "cross_entropy", seed=0, **options)


def slowly(event):
    """A callback that leaves the processor to the browser."""
    time.sleep(0.02)
