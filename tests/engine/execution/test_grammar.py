"""Compiled `fit` gives the plain loop's weights for any model of the grammar."""

import os

import pytest

from tests.engine.execution.grammar import cases
from tests.engine.plain import X, Y, assert_same, fit, network, plain_loop, trainer_for

# GRAMMAR_CASES=2000 makes a long search of it.
CASES = cases(int(os.environ.get("GRAMMAR_CASES", 76)), seed=0)
EPOCHS, STEPS_PER_EPOCH, BATCH = 4, 5, 4


def plain(case):
    code = case.build()
    model = network(code.layer)

    def before(step):
        if step > 1 and case.writer != "forward pass":
            code.change(step - 1)

    plain_loop(model, epochs=EPOCHS, batch_size=BATCH, before=before)
    return model


def train(case, runs_dir=None, **options):
    """Train in a new module, as a new process would."""
    code = case.build()
    trainer = trainer_for(network(code.layer), runs_dir=runs_dir)

    def callback(event):
        if hasattr(event, "step"):
            code.change(event.step)

    def batches():
        for start in range(0, len(X), BATCH):
            if trainer.run.step:
                code.change(trainer.run.step)
            yield X[start : start + BATCH], Y[start : start + BATCH]

    data = (batches, None) if case.writer == "data" else (X, Y)
    callbacks = [callback] if case.writer == "callback" else []
    return trainer, fit(trainer, *data, batch_size=BATCH, callbacks=callbacks, **options)


@pytest.mark.parametrize("case", CASES, ids=", ".join)
def test_fit_gives_the_weights_of_a_plain_loop_with_or_without_a_break(case, tmp_path, caplog):
    expected = plain(case)
    trainer, run = train(case, epochs=EPOCHS)
    assert_same(trainer.model, expected)
    assert not run.findings
    if case.time == "never" and case.writer != "forward pass" and case.way != "chained comparison":
        assert not run.fallbacks

    # A generator is replayed up to the break, with its side effects, so it breaks between epochs.
    breaks_at = 2 * STEPS_PER_EPOCH if case.writer == "data" else 8
    _, broken = train(case, tmp_path, steps=breaks_at)
    trainer, _ = train(case, tmp_path, epochs=EPOCHS, resume=broken.path)
    assert_same(trainer.model, expected)
    assert "cannot restore" not in caplog.text
