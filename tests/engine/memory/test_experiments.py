"""Phases, figures and epoch metrics under a memory limit."""

import numpy as np
import pytest

from tests.engine.memory.sized import ROWS, chain, cures, data, limited
from tests.engine.plain import assert_same, mse


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_step_with_phases_is_recomputed_and_gives_the_same_weights(accumulate):
    objective = {f"layers.{n}": mse for n in (1, 0)}

    def make():
        model = chain()
        model.layers = [chain(blocks=4), chain(blocks=4)]
        return model

    free, tight = limited(make, 0.6, objective=objective, accumulate=accumulate, compile=False)
    assert "its step has phases" in cures(tight)["recompute"].remedy
    assert_same(tight.model, free.model)


def test_a_figure_that_is_no_mean_does_not_keep_a_batch_from_being_split():
    def objective(model, x, y):
        errors = (model(x) - y).square()
        return errors.mean(), {"worst": errors.max(), "size": errors.sqrt().mean()}

    median = {"median": lambda outputs, y: np.median(abs(outputs - y))}
    free, tight = limited(chain, objective=objective, epoch_metrics=median, ema=0.5, compile=False)
    assert "'worst' is now a mean over the parts" in cures(tight)["split"].remedy
    np.testing.assert_allclose(tight.run.steps["size"], free.run.steps["size"], rtol=1e-5)
    assert_same(tight.averaged, free.averaged)
    many = data(8 * ROWS)
    whole, parts = (t.evaluate(*many, batch_size=8 * ROWS)["median"] for t in (free, tight))
    assert parts == pytest.approx(whole, rel=1e-4)
