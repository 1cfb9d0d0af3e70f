"""Each layer's figures by NumPy, from a hand-written loop."""

from collections import defaultdict
from contextlib import ExitStack, contextmanager
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np

from tests.engine.plain import X, Y, arrays, mse

FIGURES = ("grad_norm", "weight_norm", "update_ratio", "output_mean", "output_std", "zero_share")


@contextmanager
def outputs_of(model):
    """Gives, by path, a list that collects what each layer returns."""
    paths, seen = {id(module): path for path, module in model.named_modules()}, defaultdict(list)

    def spy(call):
        def spied(module, *args, **kwargs):
            output = call(module, *args, **kwargs)
            seen[paths[id(module)]].append((output[0] if type(output) is tuple else output) + 0)
            return output

        return spied

    with ExitStack() as stack:
        for kind in {type(module) for module in model.modules() if callable(module)}:
            stack.enter_context(mock.patch.object(kind, "__call__", spy(kind.__call__)))
        yield seen


def norm(by_path, layer):
    inside = (path for path in by_path if not layer or path.startswith(f"{layer}."))
    squares = [(by_path[p].astype(float) ** 2).sum() for p in inside if "running_" not in p]
    return np.sqrt(sum(squares)) if squares else np.nan


def figures_by_hand(model, optimizer=None, objective=mse, x=X, y=Y, batch_size=8):
    """One epoch's figures, by step and layer."""
    optimizer, found = optimizer or optim.SGD(0.05, momentum=0.5), {}
    mx.random.seed(7)
    for step, start in enumerate(range(0, len(x), batch_size), 1):
        batch = [mx.array(array[start : start + batch_size]) for array in (x, y)]
        before = arrays(model)
        with mx.stream(mx.cpu):
            with outputs_of(model) as outputs:
                _, gradients = nn.value_and_grad(model, objective)(model, *batch)
            optimizer.update(model, gradients)
        gradients, after = arrays(gradients), arrays(model)
        updates = {path: after[path] - before[path] for path in before}
        for layer, _ in model.named_modules():
            row = [norm(gradients, layer), norm(before, layer)]
            row.append(norm(updates, layer) / row[1])
            values = np.concatenate([a.ravel() for a in arrays(outputs[layer]).values()] or [[]])
            values = values.astype(float)
            row += (
                [values.mean(), values.std(), (values == 0).mean()] if len(values) else [np.nan] * 3
            )
            if not np.isnan(row).all():
                found[step, layer] = row
    return found


def figures_of(run):
    return {(r.step, r.layer): [getattr(r, name) for name in FIGURES] for r in run.layer_stats}


def assert_figures(run, expected, tolerance=1e-4, columns=slice(None)):
    actual = figures_of(run)
    assert actual.keys() == expected.keys()
    for key, row in expected.items():
        np.testing.assert_allclose(
            actual[key][columns], row[columns], tolerance, tolerance / 10, err_msg=str(key)
        )
