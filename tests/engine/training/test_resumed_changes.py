"""What a run changes about its model, beside the weights, comes back with it."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

from tests.engine.plain import assert_same, fit, network, trainer_for


class Carrying(nn.Module):
    def __init__(self):
        super().__init__()
        self._last = None

    def __call__(self, x):
        carried = x if self._last is None else x + self._last
        self._last = mx.stop_gradient(x.mean(0))
        return carried


def test_unfreezing_and_a_buffer_made_on_first_use_are_resumed(tmp_path):
    def train(**options):
        model = network(Carrying())
        model.layers[0].freeze()

        def unfreeze(event):
            if getattr(event, "step", 0) == 2:
                model.unfreeze()

        return model, fit(trainer_for(model, runs_dir=tmp_path), callbacks=[unfreeze], **options)

    _, broken = train(steps=4)
    assert_same(train(steps=8, resume=broken.path)[0], train(steps=8)[0], 0)


def test_a_learning_rate_that_resuming_overrides_is_announced(tmp_path, caplog):
    run = fit(trainer_for(network(), optim.SGD(0.5), runs_dir=tmp_path), steps=1)
    fit(trainer_for(network(), optim.SGD(0.5)), steps=2, resume=run.path)
    assert not caplog.text
    fit(trainer_for(network(), optim.SGD(0.01)), steps=2, resume=run.path)
    assert "0.5, and not at 0.01" in caplog.text
