"""Automatic placement from end to end, on devices that are slow at different ops."""

import json

import pytest

import workbench as wb
from tests.profiler.models import SlowCPU, SlowGPU, X, Y, by_layer, mlp, trainer_of
from workbench.engine.training.front import log_of
from workbench.widgets.dashboard import Dashboard
from workbench.widgets.results import AutoplacePanel


def split_trainer(gpu=None, **options):
    """Its tanh is slow on the GPU, and its sigmoid on the CPU."""
    trainer = trainer_of(mlp(), gpu=gpu or SlowGPU("tanh"), **options)
    log_of(trainer).placed.routing.devices.cpu = SlowCPU("sigmoid")
    return trainer


def device_of(trainer, op):
    return next(row.device for row in trainer.plan(X, Y).ops if row.op == op)


def test_each_layer_goes_where_it_is_fast_and_undo_keeps_the_users_later_rules():
    trainer = split_trainer()
    result = wb.autoplace(trainer, X, Y)
    assert (device_of(trainer, "tanh"), device_of(trainer, "sigmoid")) == ("cpu", "gpu")
    assert [trial.placement for trial in result.trials if trial.kept] == ["proposal"]
    assert {"before", "all GPU", "all CPU"} < {trial.placement for trial in result.trials}
    assert result.after_ms < result.before_ms
    assert by_layer(result.layers)["layers.1"].device == "cpu"
    in_force = [(rule["layers"], rule["device"]) for rule in trainer.placement["rules"]]
    assert [(rule.layers, rule.device) for rule in result.rules] == in_force
    assert json.loads(json.dumps(result.to_dict()))["changed"]
    assert "simulated" in str(result)

    trainer.place("layers.0", "cpu", op="matmul")
    for _ in range(2):
        result.undo()
        assert trainer.placement["rules"] == [
            {"layers": "layers.0", "op": "matmul", "device": "cpu"}
        ]


def test_a_second_call_revises_the_first_ones_rules_and_can_be_undone():
    gpu = SlowGPU("tanh")
    trainer = trainer_of(mlp(), gpu=gpu)
    assert wb.autoplace(trainer, X, Y).changed
    first = trainer.placement
    gpu.slow_ops, log_of(trainer).placed.routing.devices.cpu = (), SlowCPU("tanh")
    second = wb.autoplace(trainer, X, Y)
    assert device_of(trainer, "tanh") == "gpu"
    second.undo()
    assert trainer.placement == first


@pytest.mark.parametrize("rule", [{"layers": "layers.1"}, {"layers": "*", "op": "tanh"}])
def test_the_users_rule_stands_though_it_is_slow(rule):
    trainer = trainer_of(mlp(), gpu=SlowGPU("tanh", "sigmoid"))
    trainer.place(device="gpu", **rule)
    assert wb.autoplace(trainer, X, Y).changed
    assert (device_of(trainer, "tanh"), device_of(trainer, "sigmoid")) == ("gpu", "cpu")
    assert trainer.placement["rules"][-1] == {"op": None, "device": "gpu"} | rule


@pytest.mark.parametrize("moment", ["build", "eval"])
def test_no_layer_is_moved_to_a_device_that_refuses_it(moment):
    gpu = wb.SimulatedGPU(refuse={"tanh": moment})
    trainer = split_trainer(gpu, device="cpu", fallback="error")
    assert wb.autoplace(trainer, X, Y).changed
    assert device_of(trainer, "sigmoid") == "gpu"
    assert trainer.fit(X, Y, verbose=False).status == "finished"
    assert not trainer.fallbacks


def test_with_nothing_to_choose_nothing_changes(monkeypatch):
    pinned = split_trainer()
    pinned.place("*", "gpu")
    monkeypatch.setenv("WORKBENCH_DEVICE", "cpu")
    for trainer, reason in ((pinned, "Your own rules"), (trainer_of(mlp()), "only device")):
        before = trainer.placement
        result = wb.autoplace(trainer, X, Y)
        result.undo()
        assert trainer.placement == before
        assert reason in str(result)
        assert not result.rules
        assert result.before_ms == result.after_ms > 0


def test_a_hopeless_device_gets_one_step_and_its_layers_still_get_their_times():
    class Counted(SlowCPU):
        steps = 0

        def build(self, call):
            Counted.steps += call.op == "tanh"
            return super().build(call)

    trainer = trainer_of(mlp(), gpu=wb.SimulatedGPU())
    log_of(trainer).placed.routing.devices.cpu = Counted("tanh")
    result = wb.autoplace(trainer, X, Y)
    assert Counted.steps == 1
    (trial,) = (trial for trial in result.trials if trial.placement == "all CPU")
    assert (trial.kept, trial.remark) == (False, "Dropped after one much slower step.")
    tanh = by_layer(result.layers)["layers.1"]
    assert trial.step_ms >= tanh.cpu_ms > 10 * tanh.gpu_ms


def test_undo_survives_a_second_call_and_an_edit_and_panels_follow_it():
    trainer = split_trainer()
    trainer.fit(X, Y, verbose=False)
    first, second = wb.autoplace(trainer), wb.autoplace(trainer)
    assert (first.state, second.state) == ("in force", "")
    (tanh,) = (row for row in first.moved if row.layer == "layers.1")
    assert (tanh.device, tanh.gpu_ms > tanh.cpu_ms) == ("cpu", True)
    kept = next(trial for trial in second.trials if trial.kept)
    assert all(trial.remark for trial in second.trials if trial.step_ms < kept.step_ms)

    mine = {"layers": "layers.4", "op": "matmul", "device": "cpu"}
    trainer.placement = [*trainer.placement["rules"], mine]
    dashboard, alone = Dashboard(trainer), AutoplacePanel(first)
    assert dashboard.widget.controls["can_undo"]
    dashboard.widget._handle_custom_msg({"action": "undo"}, [])
    assert trainer.placement["rules"] == [mine]
    alone._refresh()
    assert (alone.widget.autoplace["state"], alone.widget.controls["can_undo"]) == ("undone", False)

    again = wb.autoplace(trainer)
    trainer.placement = []
    assert "have since been removed" in str(again)
