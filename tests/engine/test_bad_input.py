import os
import signal
import threading

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest

import workbench as wb
from tests.engine.plain import (
    LABELS,
    X,
    Y,
    arrays,
    assert_same,
    fit,
    network,
    stateful,
    trainer_for,
)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "cross_entrpy"}, "Did you mean 'cross_entropy'"),
        ({"loss": None}, "Neither of loss and objective"),
        ({"metrics": ["acuracy"]}, "Did you mean 'accuracy'"),
        ({"device": "mps"}, "Did you mean 'gpu'"),
        ({"gpu": "gpu"}, "pass device='gpu'"),
        ({"fallback": "eror"}, "Did you mean 'error'"),
        ({"precision": "float16"}, "precision='float16'"),
        ({"accumulate": 0}, "accumulate=0"),
        ({"clip_norm": -1}, "clip_norm=-1"),
        ({"seed": 2**64}, "seed="),
        ({"optimizer": optim.Adam}, "Pass an instance"),
    ],
)
def test_a_bad_trainer_argument_is_named(options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        trainer_for(network(), **options)


@pytest.mark.parametrize(
    ("loss", "options", "message"),
    [
        ("cross_entropy", {"y": np.r_[LABELS[:-1], 3]}, "from 0 to 3.*takes 0 to 2"),
        ("cross_entropy", {"y": LABELS - 10**9}, "takes 0 to 2"),
        ("cross_entropy", {"y": LABELS + 0.5}, "whole numbers"),
        ("cross_entropy", {"y": LABELS, "validation_data": (X, LABELS + 1)}, "from 1 to 3"),
        (nn.losses.cross_entropy, {"y": LABELS + 1}, "from 1 to 3"),
        ("binary_cross_entropy", {"y": np.sign(Y)}, "takes 0 to 1"),
        ("mse", {"y": Y[:, :1]}, r"\(8, 3\) and the target \(8, 1\)"),
        ("mse", {"y": None}, "no y"),
        ("mse", {"x": None, "y": None}, "needs data"),
        ("mse", {"epochs": 1, "steps": 1}, "only one"),
        ("mse", {"epochs": 0}, "epochs=0"),
        ("mse", {"callbacks": [wb.EarlyStopping]}, "not a callback"),
        (lambda output, target: 1.0, {}, "must be an MLX array"),
    ],
)
def test_a_bad_run_is_refused_before_any_weight_changes(loss, options, message):
    trainer = trainer_for(stateful(), loss=loss)
    before = arrays(trainer.model)
    with pytest.raises(wb.WorkbenchError, match=message):
        fit(trainer, **options)
    assert_same(trainer.model, before, 0)


def test_a_bad_label_in_a_later_batch_of_a_compiled_step_is_caught():
    trainer = trainer_for(network(), loss="cross_entropy")
    with pytest.raises(wb.DataError, match="takes 0 to 2"):
        fit(trainer, [(X, LABELS), (X, LABELS + 1)], None)
    assert (trainer.run.status, trainer.run.step) == ("failed", 1)


def test_channels_first_images_get_the_remedy(gpu):
    trainer = trainer_for(nn.Sequential(nn.Conv2d(3, 2, 3)), gpu=gpu)
    with pytest.raises(wb.DataError, match=r"x.transpose\(0, 2, 3, 1\)"):
        trainer.predict(np.zeros((2, 3, 8, 8)))


@pytest.mark.parametrize("compile", [True, False])
def test_the_users_exception_keeps_its_type_and_is_never_retried(gpu, compile):
    calls = []

    def fails_on_the_last_batch(x):
        calls.append(len(x))
        return {8: x}[len(x)]

    expected = trainer_for(stateful(lambda x: x), compile=compile)
    fit(expected, steps=2)
    trainer = trainer_for(stateful(fails_on_the_last_batch), gpu=gpu, compile=compile)
    with pytest.raises(KeyError) as caught:
        fit(trainer)
    assert caught.traceback[-1].name == "fails_on_the_last_batch"
    assert sum("workbench/engine" in str(entry.path) for entry in caught.traceback) <= 1
    assert caught.value.__notes__ == [
        "Raised in layer 'layers.1', on inputs of shape (4, 4) float32, at step 3."
    ]
    assert (calls.count(4), list(trainer.fallbacks)) == (1, [])
    assert_same(trainer.model, expected.model)
    assert fit(trainer, steps=2).status == "finished"


def test_a_shape_error_on_the_gpu_is_not_taken_for_a_refusal(gpu):
    trainer = trainer_for(network(lambda x: mx.linalg.inv(x)), gpu=gpu)
    with pytest.raises(ValueError, match="square"):
        fit(trainer)
    assert list(trainer.fallbacks) == []


def test_a_numerical_failure_at_evaluation_names_its_layer(gpu):
    trainer = trainer_for(network(lambda x: x @ mx.linalg.inv(x[:4] * 0)), gpu=gpu)
    with pytest.raises(RuntimeError, match="LU factorization failed") as caught:
        fit(trainer)
    assert f"linalg.inv in layer 'layers.1' ({__file__}:" in str(caught.value)
    assert_same(trainer.model, network(mx.abs), 0)


@pytest.mark.parametrize("delay", [0.0, 0.003, 0.007, 0.012, 0.02, 0.031])
@pytest.mark.parametrize("compile", [True, False])
def test_ctrl_c_at_any_moment_keeps_the_last_whole_step(delay, compile):
    timer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT))

    def press_soon(event):
        if getattr(event, "step", 0) == 3:
            timer.start()

    trainer = trainer_for(stateful(), compile=compile)
    with pytest.raises(KeyboardInterrupt):
        fit(trainer, steps=10**6, callbacks=[press_soon])
    assert trainer.run.status == "interrupted"
    expected = trainer_for(stateful(), compile=compile)
    fit(expected, steps=trainer.run.step)
    for each in (trainer, expected):
        fit(each)
    assert_same(trainer.model, expected.model, 0)
