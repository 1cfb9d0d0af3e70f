"""Small models for the profiler's tests, and devices that are slow at one op."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
from mlx.utils import tree_flatten

import workbench as wb
from workbench.engine.devices.device import Device, use_stream

X = np.random.default_rng(0).normal(size=(16, 4)).astype(np.float32)
Y = X.sum(axis=1, keepdims=True)


def mlp():
    mx.random.seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Sigmoid(), nn.Linear(8, 1))


def trainer_of(model, objective=None, optimizer=None, **options):
    options = {"compile": False, "runs_dir": None, "cpu_kernels": "stock"} | options
    loss = None if objective else "mse"
    return wb.Trainer(model, optimizer or optim.SGD(0.01), loss, objective=objective, **options)


def everything_in(trainer):
    """The weights, buffers, optimizer state and random state, as plain values."""
    state = {"model": trainer.model.parameters(), "optimizer": trainer.optimizer.state}
    values = {path: array.tolist() for path, array in tree_flatten(state)}
    return values | {"random": mx.random.state[0].tolist()}


def by_layer(rows):
    return {row.layer: row for row in rows}


NOISE = mx.array(np.random.default_rng(1).random(150_000, np.float32))


def after_long_work(array, noise=NOISE):
    """`array`, but only once a long sort is done, which dwarfs these models."""
    return array + 0 * mx.sort(noise)[0]


class _SlowAt:
    def build(self, call):
        result = super().build(call)
        with use_stream(self.stream):
            # With two sizes, neither op reuses the other's buffer, which the clock would miss.
            noise = NOISE if call.op == "tanh" else NOISE[:120_000]
            return after_long_work(result, noise) if call.op in self.slow_ops else result


class SlowGPU(_SlowAt, wb.SimulatedGPU):
    def __init__(self, *slow_ops, **faults):
        super().__init__(**faults)
        self.slow_ops = slow_ops


class SlowCPU(_SlowAt, Device):
    def __init__(self, *slow_ops):
        super().__init__("cpu")
        self.slow_ops = slow_ops
