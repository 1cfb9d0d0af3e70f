"""`wb.check` as a user meets it: what it leaves alone, what `apply` does, and what it says."""

import json

import mlx.core as mx
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx.utils import tree_flatten

import workbench as wb
from tests.engine.parity import zoo
from workbench.records.check import Check


def bad_dropout():
    return zoo.FaultyWhen(lambda call: call.layer == "layers.4", skew_gradient={"multiply": 6.0})


def trained(trainer):
    trainer.fit(*zoo.batch("cnn"), steps=3, batch_size=8, verbose=False)
    arrays = tree_flatten([trainer.model.parameters(), trainer.optimizer.state])
    return np.concatenate([np.ravel(array) for _, array in arrays])


def test_a_check_changes_nothing():
    checked, untouched = (
        zoo.trainer("cnn", bad_dropout(), optimizer=optim.Adam(0.01)) for _ in "ab"
    )
    key = mx.random.state[0].tolist()
    wb.check(checked, *zoo.batch("cnn"))
    assert mx.random.state[0].tolist() == key
    assert checked.placement == untouched.placement
    np.testing.assert_array_equal(trained(checked), trained(untouched))


def test_a_check_in_a_callback_leaves_the_run_as_it_would_be():
    def losses(callbacks):
        trainer = zoo.trainer("cnn")
        calls = [lambda event, call=call: call(trainer) for call in callbacks]
        run = trainer.fit(*zoo.batch("cnn"), steps=2, batch_size=4, callbacks=calls, verbose=False)
        return run.steps["loss"].tolist()

    assert losses([wb.check]) == losses([])


def test_after_apply_only_the_faulty_op_has_moved_and_training_is_healthy():
    trainer = zoo.trainer("cnn", bad_dropout(), cpu_kernels="stock")
    result = wb.check(trainer, *zoo.batch("cnn"))
    assert zoo.named(result.faults) == [("layers.4", "multiply", "backward", "gpu")]
    result.apply()
    on_cpu = {(op.layer, op.op) for op in trainer.plan(*zoo.batch("cnn")).ops if op.device == "cpu"}
    assert on_cpu == {("layers.4", "multiply")}
    again = wb.check(trainer, *zoo.batch("cnn"))
    assert (again.ok, again.first) == (True, None)
    assert "kept off the wrong device" in again.verdict
    healthy = trained(zoo.trainer("cnn"))
    np.testing.assert_array_equal(trained(trainer), healthy)
    assert not np.allclose(trained(zoo.trainer("cnn", bad_dropout())), healthy, atol=1e-3)


def test_a_fault_is_reported_wherever_its_layer_happens_to_run():
    trainer = zoo.trainer("cnn", bad_dropout())
    trainer.place("layers.4", "cpu")
    assert wb.check(trainer, *zoo.batch("cnn")).first.device == "gpu"


def test_it_uses_the_latest_batch_and_is_stored_with_the_run(tmp_path):
    trainer = zoo.trainer(gpu=wb.SimulatedGPU(skew={"tanh": 2.0}), runs_dir=tmp_path)
    run = trainer.fit(*zoo.batch(), steps=1, verbose=False)
    result = wb.check(trainer)
    result.apply()
    stored = Check.from_dict(wb.load_run(run.path)._record.attachments["check"])
    assert (stored.rows, stored.verdict, stored.applied) == (result.rows, result.verdict, True)
    with pytest.raises(wb.WorkbenchError, match="stored run"):
        stored.apply()


def test_the_result_prints_converts_and_is_strict_json():
    result = wb.check(zoo.trainer(gpu=wb.SimulatedGPU(skew={"tanh": float("nan")})), *zoo.batch())
    assert "simulated GPU computes a wrong value for tanh in layer 'layers.1'" in str(result)
    assert (
        Check.from_dict(json.loads(json.dumps(result.to_dict(), allow_nan=False))).rows
        == result.rows
    )
    assert len(result.to_pandas()) == len(result.rows)
    assert [row.layer for row in result.layers if row.status == "differs"] == ["layers.1"]


def test_with_one_device_there_is_no_answer_and_a_reason(monkeypatch):
    if not wb.has_gpu():
        trainer = wb.Trainer(zoo.mlp(), optim.SGD(0.1), "cross_entropy", runs_dir=None)
        assert "no second device" in str(wb.check(trainer, *zoo.batch()))
    monkeypatch.setenv("WORKBENCH_DEVICE", "cpu")
    result = wb.check(zoo.trainer(), *zoo.batch())
    assert (result.ok, result.first, len(result.rows)) == (None, None, 0)
    assert "WORKBENCH_DEVICE" in result.verdict


def test_bad_calls_say_what_to_pass():
    with pytest.raises(wb.WorkbenchError, match=r"needs a wb\.Trainer"):
        wb.check(zoo.mlp())
    with pytest.raises(wb.WorkbenchError, match="no batch"):
        wb.check(zoo.trainer())


def test_a_bug_in_the_model_keeps_its_type_and_names_its_layer():
    x, y = zoo.batch()
    with pytest.raises(ValueError, match="addmm") as raised:
        wb.check(zoo.trainer(), x[:, :5], y)
    assert "layers.0" in "".join(raised.value.__notes__)
