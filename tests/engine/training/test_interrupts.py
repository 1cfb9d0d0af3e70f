"""Ctrl-C at the awkward moments: inside a callback, and where Python swallows it."""

import contextlib
import signal
import time

import pytest

import workbench as wb
from tests.engine.plain import X, Y, assert_same, fit, network, trainer_for
from workbench.engine.training import interrupts


def train(folder, kind, pause=None, **options):
    """Halves the rate at each event of that `kind`, and with a `pause` presses Ctrl-C first."""

    def halve(event):
        if isinstance(event, kind):
            if pause is not None:
                signal.raise_signal(signal.SIGINT)
                time.sleep(pause)
            trainer.optimizer.learning_rate *= 0.5

    trainer = trainer_for(network(), runs_dir=folder)
    with pytest.raises(KeyboardInterrupt) if pause is not None else contextlib.nullcontext():
        fit(trainer, epochs=3, callbacks=[halve], **options)
    return trainer


@pytest.mark.parametrize("kind", [wb.StepFinished, wb.EpochFinished])
def test_a_callback_is_let_finish(kind, tmp_path, caplog):
    broken = train(tmp_path, kind, pause=0).run
    assert broken.status == "interrupted"
    assert_same(train(tmp_path, kind, resume=broken.path).model, train(None, kind).model, 0)
    assert not caplog.text


def test_a_slow_callback_is_cut_short_and_resuming_says_so(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(interrupts, "_BRIEF_SECONDS", 0.01)
    broken = train(tmp_path, wb.EpochFinished, pause=60).run
    train(tmp_path, wb.EpochFinished, resume=broken.path)
    assert "ended inside a callback after step 3" in caplog.text


def test_an_interrupt_that_is_swallowed_within_a_step_still_ends_the_run():
    def layer(x):
        with contextlib.suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        return x

    trainer = trainer_for(network(layer))
    with pytest.raises(KeyboardInterrupt):
        fit(trainer)
    assert (trainer.run.status, trainer.run.step) == ("interrupted", 1)


def test_data_and_callbacks_may_catch_ctrl_c(monkeypatch):
    def press(event=None):
        with contextlib.suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
            time.sleep(60)

    def batches():
        for _ in range(2):
            press()
            yield X, Y

    monkeypatch.setattr(interrupts, "_BRIEF_SECONDS", 0.01)
    assert fit(trainer_for(network()), batches, None, callbacks=[press]).status == "finished"
