"""On an MLX that breaks one of the engine's assumptions, training goes on and says what is off."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest

import workbench as wb
from tests.engine.plain import assert_same, fit, plainly_trained, stateful, trainer_for
from workbench.engine.backend import assumptions, internals, mlx_errors, op_names


@pytest.fixture(autouse=True)
def untested_version(monkeypatch):
    monkeypatch.setattr(mx, "__version__", "9.0.0")
    assumptions.broken.cache_clear()
    yield
    assumptions.broken.cache_clear()


def test_a_new_version_that_changes_nothing_is_tested_once_and_in_silence(caplog, monkeypatch):
    mx.random.seed(3)
    key = mx.random.state[0].tolist()
    assert assumptions.broken() == {}
    assert mx.random.state[0].tolist() == key
    monkeypatch.setattr(assumptions, "ALL", None)
    trainer = trainer_for(stateful())
    assert not fit(trainer).findings
    assert not caplog.records


def rename(owner, old, patch):
    """Make the instances of `owner` keep the private attribute `old` under another name."""
    new = f"{old}_renamed"
    get, put = (lambda self: vars(self)[new]), (lambda self, v: vars(self).update({new: v}))
    patch.setattr(owner, old, property(get, put), raising=False)


def draw_otherwise(file, *arrays, **names):
    file.write("digraph {}")


def refuse_to_assign(array, value):
    raise ValueError("Cannot index mlx array using the given type.")


CHANGES = {
    "methods of arrays": lambda patch: patch.setattr(internals, "assign", refuse_to_assign),
    "docstring": lambda patch: patch.delitem(op_names.SPELLINGS, "addmm"),
    "random state": lambda patch: patch.setattr(mx.random, "state", {"counter": 0}),
    "export_to_dot": lambda patch: patch.setattr(mx, "export_to_dot", draw_otherwise),
    "wording": lambda patch: patch.setattr(mlx_errors, "_READS_A_VALUE", "other words"),
    "block_masked_mm": lambda patch: patch.setattr(internals, "failing_array", lambda: mx.ones(())),
    "frozen names": lambda patch: rename(nn.Module, "_no_grad", patch),
    "schedules": lambda patch: rename(optim.Optimizer, "_schedulers", patch),
}


@pytest.mark.parametrize("words", CHANGES)
def test_a_broken_assumption_is_named_and_the_weights_are_still_right(
    words, monkeypatch, caplog, tmp_path
):
    CHANGES[words](monkeypatch)
    gpu = wb.SimulatedGPU(refuse={"tanh": "eval"})
    trainer = trainer_for(stateful(nn.Tanh()), gpu=gpu, runs_dir=tmp_path, seed=None)
    mx.random.seed(7)
    if words == "random state":  # A fallback would repeat draws that can no longer be put back.
        trainer.place("*", "cpu", op="tanh")
    (finding,) = fit(trainer, epochs=2).findings
    broken = 1 + (words == "export_to_dot")  # Memory is estimated with its help too.
    assert (finding.code, finding.message.count("MLX 9.0.0")) == ("untested-mlx", broken)
    assert words in finding.message
    assert caplog.text.count("untested-mlx") == 1
    assert_same(trainer.model, plainly_trained(stateful(nn.Tanh()), epochs=2))
