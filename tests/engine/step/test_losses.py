import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

from tests.engine.plain import X, trainer_for


@pytest.mark.parametrize("loss", ["mae", lambda output, target: mx.abs(output - target)])
def test_a_float16_loss_does_not_overflow_in_its_mean(loss):
    x = np.full((32, 64), 100, np.float16)
    assert trainer_for(nn.Identity(), loss=loss).evaluate(x, x * 0)["loss"] == pytest.approx(100)


@pytest.mark.parametrize("targets", [X > 0, X.max(axis=1, keepdims=True) == X])
def test_accuracy_tells_many_labels_from_one_under_any_loss(targets):
    def loss(output, target):
        return (output - target) ** 2

    trainer = trainer_for(nn.Identity(), loss=loss, metrics="accuracy", compile=False)
    assert trainer.evaluate(X, targets)["accuracy"] == 1
