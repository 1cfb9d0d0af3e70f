"""Small models, and stand-ins that are wrong or merely different, for testing `wb.check`."""

import dataclasses

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np

import workbench as wb
from workbench.engine.backend.trees import arrays_in, is_float, map_arrays

CLASSES = 4


class Flatten(nn.Module):
    def __call__(self, x):
        return x.flatten(1)


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(width), nn.Linear(width, width)

    def __call__(self, x):
        return x + self.linear(nn.relu(self.norm(x)))


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 16)
        self.encoder = nn.TransformerEncoder(1, 16, 2, dropout=0.1, activation=nn.gelu)
        self.head = nn.Linear(16, CLASSES)

    def __call__(self, tokens):
        return self.head(self.encoder(self.embed(tokens), "causal").mean(axis=1))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru, self.head = nn.LSTM(3, 8), nn.GRU(8, 8), nn.Linear(8, CLASSES)

    def __call__(self, x):
        return self.head(self.gru(self.lstm(x)[0])[:, -1])


class Ranking(nn.Module):
    """Sorts and gathers among many equal values, and has an empty array, as a detector does."""

    def __init__(self):
        super().__init__()
        self.score, self.head = nn.Linear(6, 12), nn.Linear(21, CLASSES)

    def __call__(self, x):
        scores = mx.maximum(self.score(x), 0.5)
        fixed = mx.stop_gradient(scores)
        best = mx.take_along_axis(scores, mx.argsort(fixed, axis=1)[:, -3:], axis=1)
        top = mx.take_along_axis(scores, mx.argmax(fixed, axis=1)[:, None], axis=1)
        parts = [mx.sort(scores, axis=1), mx.topk(scores, 5, axis=1), best, top, scores[:, :0] * 2]
        return self.head(mx.concatenate(parts, axis=1))


def mlp(middle=None):
    return nn.Sequential(
        nn.Linear(6, 8), nn.Tanh() if middle is None else middle, nn.Linear(8, CLASSES)
    )


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(1, 4, 3), nn.BatchNorm(4), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.25)),
        *(Flatten(), nn.Linear(36, CLASSES)),
    )


def deep(depth=100):
    return nn.Sequential(
        nn.Linear(6, 8), *(Residual(8) for _ in range(depth)), nn.Linear(8, CLASSES)
    )


def _images(random):
    # A flat background makes ties in the pooling windows.
    return random.random((16, 8, 8, 1), np.float32) * (random.random((16, 8, 8, 1)) > 0.9)


def _rows(random):
    return random.standard_normal((16, 6), np.float32)


MODELS = {
    "mlp": (mlp, _rows),
    "cnn": (cnn, _images),
    "transformer": (Attending, lambda random: random.integers(20, size=(16, 5))),
    "recurrent": (Recurrent, lambda random: random.standard_normal((16, 6, 3), np.float32)),
    "ranking": (Ranking, _rows),
    "deep": (deep, _rows),
}


def batch(name="mlp"):
    random = np.random.default_rng(0)
    return MODELS[name][1](random), random.integers(CLASSES, size=16)


def trainer(name="mlp", gpu=None, *, build=None, optimizer=None, **options):
    mx.random.seed(0)
    options = {"compile": False, "seed": 0, "runs_dir": None} | options
    if "objective" not in options:
        options.setdefault("loss", "cross_entropy")
    model = (build or MODELS[name][0])()
    gpu = gpu or (None if wb.has_gpu() else wb.SimulatedGPU())
    return wb.Trainer(model, optimizer or optim.SGD(0.1), gpu=gpu, **options)


def named(rows):
    return [(row.layer, row.op, row.phase, row.device) for row in rows]


class FaultyWhen(wb.SimulatedGPU):
    """Has its faults only in the calls that `condition` picks."""

    def __init__(self, condition, **faults):
        super().__init__()
        self._condition, self._faulty = condition, wb.SimulatedGPU(**faults)

    def build(self, call):
        return self._faulty.build(call) if self._condition(call) else super().build(call)


class OtherRounding(wb.SimulatedGPU):
    """Right, and unlike the CPU: exact sums, TF32 products, and the last of equal values first."""

    def build(self, call):
        if call.op in ("matmul", "addmm", "conv2d", "fast.scaled_dot_product_attention"):
            function = _through(call.function, _to_tf32)
        elif call.op in ("sort", "topk", "argsort", "argmax"):
            function = _from_the_end(call)
        elif any(map(is_float, call.inputs)) and not call.op.startswith(("random.", "astype")):
            function = _through(call.function, lambda array: array.astype(mx.float64))
        else:
            function = call.function
        return super().build(dataclasses.replace(call, function=function))


def _through(function, convert):
    def converted(*args, **kwargs):
        types = iter([array.dtype for array in arrays_in(function(*args, **kwargs))])
        args, kwargs = map_arrays(lambda a: convert(a) if is_float(a) else a, (args, kwargs))
        return map_arrays(lambda array: array.astype(next(types)), function(*args, **kwargs))

    return converted


def _to_tf32(array):
    array = array.astype(mx.float32)
    fixed = mx.stop_gradient(array)
    return array + mx.stop_gradient((fixed.view(mx.uint32) & 0xFFFFE000).view(mx.float32) - fixed)


def _from_the_end(call):
    def reversed_input(array, *args, **kwargs):
        result = call.function(array[:, ::-1], *args, **kwargs)
        if call.op.startswith("arg"):
            return array.shape[1] - 1 - result
        return result[:, ::-1] if call.op == "topk" else result

    return reversed_input


def on_the_gpu():
    return mx.default_device() == mx.gpu
