"""Faults that only the compiled step has. One tiny model, since each new kernel is compiled."""

import mlx.core as mx
import mlx.nn as nn
import pytest

import workbench as wb
from tests.engine.parity import zoo


def compiled_trainer(gpu=None, middle=None):
    def objective(model, x):
        return model(x).sum()

    def build():
        return nn.Sequential(nn.Linear(6, 8, bias=False), nn.Tanh() if middle is None else middle)

    return zoo.trainer(gpu=gpu, build=build, objective=objective, compile=True)


def test_a_healthy_compiled_step_agrees():
    result = wb.check(compiled_trainer(), zoo.batch()[0])
    assert [row.status for row in result.rows if row.compiled] == ["agrees"]


@pytest.mark.parametrize(("fault", "phase"), [("skew", "forward"), ("skew_gradient", "backward")])
def test_an_op_that_is_wrong_only_when_compiled_is_named_and_cured(fault, phase):
    trainer = compiled_trainer(
        zoo.FaultyWhen(lambda call: call.compiled, **{fault: {"tanh": 1.01}})
    )
    result = wb.check(trainer, zoo.batch()[0])
    assert zoo.named(result.faults) == [("layers.1", "tanh", phase, "gpu")]
    assert "once compiled" in result.verdict
    result.apply()
    assert wb.check(trainer, zoo.batch()[0]).ok


def test_a_step_that_cannot_be_compiled_says_so():
    result = wb.check(compiled_trainer(middle=lambda x: x / mx.abs(x).max().item()), zoo.batch()[0])
    assert result.ok
    assert [row.status for row in result.rows if row.compiled] == ["skipped"]
