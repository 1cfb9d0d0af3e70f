"""The state that a dashboard sends, and what its commands do to a real trainer."""

import asyncio
import gc
import json
import threading
import time
import weakref

import mlx.core as mx
import mlx.optimizers as optim
import numpy as np
import pytest

import workbench as wb
from tests.engine.parity.zoo import FaultyWhen
from tests.widgets.models import FOREVER, Net, X, Y, make_trainer
from tests.widgets.records import make_record
from workbench.engine.training.front import log_of
from workbench.widgets.dashboard import Dashboard
from workbench.widgets.live import RunPanel
from workbench.widgets.pacing import INTERVAL
from workbench.widgets.results import CheckPanel
from workbench.widgets.state import report_state


def click(widget, action, **arguments):
    """Deliver a message as the browser's comm does."""
    widget._handle_custom_msg({"action": action, **arguments}, [])


def device_shown(widget, layer):
    return next(row["device"] for row in widget.plan["layers"] if row["layer"] == layer)


@pytest.fixture
def trainer():
    return make_trainer()


def test_a_click_before_any_run_places_the_layer_and_its_children(trainer):
    widget = Dashboard(trainer).widget
    click(widget, "place", layer="body", op=None, device="cpu")
    assert device_shown(widget, "body.layers.0") == "cpu"
    ops = trainer.plan(X[:8], Y[:8]).ops
    assert {op.device for op in ops if op.layer.startswith("body")} == {"cpu"}
    click(widget, "place", layer="body", op=None, device="auto")
    assert (device_shown(widget, "body"), widget.rules) == ("gpu", [])


def test_an_error_is_shown_until_the_next_click(trainer):
    widget = Dashboard(trainer).widget
    click(widget, "place", layer="haed", op=None, device="cpu")
    assert "Did you mean 'head'" in widget.notice["text"]
    click(widget, "place", layer="head", op=None, device="cpu")
    assert widget.notice is None


@pytest.mark.parametrize("text", ["", "-1", "nan", "inf", "1e99", "0,1"])
def test_a_bad_learning_rate_changes_nothing(trainer, text):
    widget = Dashboard(trainer).widget
    click(widget, "learning_rate", value=text)
    assert f"{text!r} is not a learning rate" in widget.notice["text"]
    assert trainer.optimizer.learning_rate.item() == pytest.approx(0.01)


def test_a_learning_rate_takes_over_from_a_schedule_mid_run():
    trainer = make_trainer(optim.SGD(optim.exponential_decay(0.5, 0.5)))
    widget = Dashboard(trainer).widget

    def set_rate(event):
        if getattr(event, "step", 0) == 2:
            click(widget, "learning_rate", value=" 0.75 ")

    run = trainer.fit(X, Y, steps=4, callbacks=[set_rate], verbose=False)
    assert run.steps["learning_rate"].tolist() == [0.5, 0.25, 0.75, 0.75]


def test_the_dashboard_of_a_fit_keeps_its_run_and_the_trainers_moves_on(trainer):
    moving = Dashboard(trainer).widget
    staying = Dashboard(trainer, trainer.fit(X, Y, steps=3, verbose=False)).widget
    assert staying.controls["place"]
    trainer.place("head", "cpu")
    trainer.fit(X, Y, steps=5, verbose=False)

    assert (moving.progress["step"], device_shown(moving, "head")) == (5, "cpu")
    assert (staying.progress["step"], device_shown(staying, "head")) == (3, "gpu")
    assert not staying.controls.get("place")
    click(staying, "place", layer="head", op=None, device="gpu")
    assert trainer.placement["rules"][0]["device"] == "cpu"
    json.dumps([moving.get_state(), staying.get_state()], allow_nan=False)


def test_a_dashboard_does_not_keep_the_model_alive():
    trainer = make_trainer()
    widget = Dashboard(trainer).widget
    trainer.fit(X, Y, steps=1, verbose=False)
    link = weakref.ref(trainer.model)
    del trainer
    gc.collect()
    assert link() is None
    click(widget, "place", layer="head", op=None, device="cpu")
    assert "no longer exists" in widget.notice["text"]


def test_updates_are_few_and_the_last_step_still_arrives():
    async def main():
        record = make_record(epochs=1)
        record.status = "running"
        widget = RunPanel(wb.Run(record)).widget
        sent = []
        widget.observe(sent.append, "progress")
        began = time.monotonic()
        for step in range(20_000):
            record.add_step({"loss": 1.0}, 1 + step, 32)
        assert len(sent) <= 1 + (time.monotonic() - began) / INTERVAL
        async with asyncio.timeout(30):
            while widget.progress["step"] < 20_100:
                await asyncio.sleep(0.05)
        record.set_status("finished")
        assert widget.progress["status"] == "finished"

    asyncio.run(main())


def test_a_fault_in_a_panel_does_not_end_the_run(trainer, caplog):
    widget = Dashboard(trainer).widget
    widget.observe(lambda change: 1 / 0, "progress")
    assert trainer.fit(X, Y, steps=3, verbose=False).status == "finished"
    assert caplog.text.count("A panel could not be updated") == 1


def test_a_click_delivered_on_another_thread_acts_on_the_runs_own(trainer):
    async def main():
        widget = Dashboard(trainer).widget
        run = trainer.start(X, Y, steps=FOREVER, verbose=False)
        threads = set()
        log_of(trainer).changed.connect(lambda: threads.add(threading.current_thread()))
        await asyncio.to_thread(click, widget, "place", layer="head", op=None, device="cpu")
        await asyncio.to_thread(click, widget, "stop")
        await run
        assert device_shown(widget, "head") == "cpu"
        assert threads == {threading.current_thread()}

    asyncio.run(main())


def test_a_failed_run_shows_its_error_and_its_finding(trainer):
    widget = Dashboard(trainer).widget
    trainer.model.head.weight *= float("inf")
    with pytest.raises(wb.NonFiniteError):
        trainer.fit(X, Y, verbose=False)
    assert "NonFiniteError" in widget.progress["error"]
    assert [row["code"] for row in widget.log["findings"]] == ["non-finite"]


def test_a_watched_loop_takes_clicks_once_it_ticks():
    async def main():
        model = Net()
        with wb.watch(model, gpu=wb.SimulatedGPU(), runs_dir=None) as session:
            widget = Dashboard(session, session.run).widget
            assert "session.tick()" in widget.controls["hint"]
            for step in range(100):
                session.log(loss=model(mx.array(X)).square().mean())
                await session.tick()
                if step == 1:
                    click(widget, "place", layer="head", op=None, device="cpu")
                    assert (widget.controls["place"], widget.controls["measures"]) == (True, False)
                if step == 3:
                    click(widget, "stop")
        assert (widget.progress["status"], widget.progress["step"]) == ("stopped", 5)
        assert {op["device"] for op in widget.plan["ops"] if op["layer"] == "head"} == {"cpu"}

    asyncio.run(main())


def test_measuring_needs_a_batch_and_says_so(trainer):
    widget = Dashboard(trainer).widget
    for action in ("profile", "autoplace", "check"):
        click(widget, action)
        assert "no batch" in widget.notice["text"]


def test_results_taken_in_a_cell_reach_the_dashboard_and_a_check_can_be_applied():
    trainer = make_trainer(gpu=wb.SimulatedGPU(skew={"tanh": 2.0}))
    trainer.fit(X, Y, steps=1, verbose=False)
    dashboard = Dashboard(trainer)
    widget = dashboard.widget
    first = wb.profile(trainer)
    wb.check(trainer)
    click(widget, "profile")
    assert [profile["step_ms"] == first.step_ms for profile in widget.profiles] == [True, False]
    assert widget.check["first"]["op"] == "tanh"
    click(widget, "apply")
    assert widget.check["applied"]
    assert wb.check(trainer).ok


def test_apply_cures_the_faults_on_show_and_the_check_follows_its_rules():
    gpu = FaultyWhen(
        lambda call: call.op == "tanh" and len(call.inputs[0]) == 7, skew={"tanh": 2.0}
    )
    trainer = make_trainer(gpu=gpu, compile=False)
    trainer.fit(X, Y, steps=1, verbose=False)
    result = wb.check(trainer, X[:7], Y[:7])
    dashboard, alone = Dashboard(trainer), CheckPanel(result)

    def shown():
        for panel in (dashboard, alone):
            panel._refresh()
        states = {
            (p.widget.check["applied"], p.widget.controls["can_apply"]) for p in (dashboard, alone)
        }
        assert len(states) == 1
        return states.pop()

    assert "batch of 7 x 8" in dashboard.widget.check["taken"]
    click(dashboard.widget, "apply")
    assert [rule["op"] for rule in trainer.placement["rules"]] == ["tanh"]
    assert shown() == (True, False)
    trainer.placement = []
    assert shown() == (False, True)


def test_a_green_check_does_not_outlive_its_cure_or_its_run():
    trainer = make_trainer(gpu=wb.SimulatedGPU(skew={"tanh": 2.0}), compile=False)
    trainer.fit(X, Y, steps=1, verbose=False)
    wb.check(trainer).apply()
    assert wb.check(trainer).ok
    cured = trainer.placement
    assert Dashboard(trainer).widget.check["outdated"] == ""
    trainer.placement = []
    assert "another placement" in Dashboard(trainer).widget.check["outdated"]
    trainer.placement = cured
    trainer.fit(X, Y, steps=1, verbose=False)
    assert "earlier run" in Dashboard(trainer).widget.check["outdated"]


@pytest.mark.parametrize("as_iterable", [False, True])
def test_measurements_take_a_full_batch_and_a_change_of_batch_is_said(as_iterable, trainer):
    batches = [(X[:64], Y[:64]), (X[64:67], Y[64:67])]
    data = (batches,) if as_iterable else (X[:67], Y[:67])
    run = trainer.fit(*data, batch_size=32 if as_iterable else 64, verbose=False)
    assert run._record.settings["batch_size"] == 64
    assert wb.profile(trainer).batch_size == 64
    wb.profile(trainer, X[:3], Y[:3])
    widget = Dashboard(trainer).widget
    assert "from 64 to 3" in widget.summary[1]
    assert widget.profiles[0]["taken"].startswith("Taken at step 2 of 'Net', on a batch of 64 x 8")


def test_results_taken_before_training_are_stored_with_the_first_run(tmp_path):
    trainer = make_trainer(runs_dir=tmp_path, compile=False)
    wb.profile(trainer, X[:8], Y[:8]), wb.check(trainer, X[:8], Y[:8])
    report = report_state(wb.load_run(trainer.fit(X, Y, steps=1, verbose=False).path)._record)
    assert report["profiles"][0]["taken"].startswith("Taken before training")
    assert (report["check"]["ok"], report["check"]["outdated"]) == (True, "")


def test_each_run_shows_its_own_fallbacks_and_a_resumed_one_those_stored(tmp_path):
    trainer = make_trainer(runs_dir=tmp_path, compile=False)
    dashboard = Dashboard(trainer)
    first = trainer.fit(X, Y, steps=3, verbose=False)
    trainer.fit(X, Y, steps=2, verbose=False)
    assert dashboard.widget.counts == [2]
    trainer.fit(X, Y, steps=5, resume=first.path, verbose=False)
    assert (
        dashboard.widget.counts == [row.count for row in wb.load_run(first.path).fallbacks] == [5]
    )
    trainer.predict(X[:8])
    trainer.place("whiten", "cpu")
    trainer.fit(X, Y, steps=1, verbose=False)
    assert dashboard.widget.log["fallbacks"] == []


def test_a_loaded_run_notices_that_it_was_resumed(tmp_path):
    path = make_trainer(runs_dir=tmp_path, compile=False).fit(X, Y, steps=3, verbose=False).path
    loaded = wb.load_run(path)
    panel = RunPanel(loaded)
    resumed = make_trainer(runs_dir=tmp_path, compile=False)
    resumed.fit(X, Y, steps=12, resume=path, verbose=False)
    assert (loaded.step, loaded.history) == (12, resumed.run.history)
    panel._refresh()
    assert panel.widget.progress["step"] == 12


def test_the_warning_about_an_unused_rule_goes_with_the_rule(trainer):
    trainer.place("head", "cpu", op="conv2d")
    dashboard = Dashboard(trainer)
    trainer.fit(X, Y, steps=1, verbose=False)
    assert [row["code"] for row in dashboard.widget.log["findings"]] == ["unused-rule"]
    click(dashboard.widget, "place", layer="head", op="conv2d", device="auto")
    assert dashboard.widget.log["findings"] == []


def test_without_a_gpu_the_buttons_that_need_one_say_so(monkeypatch):
    monkeypatch.setenv("WORKBENCH_DEVICE", "cpu")
    trainer = make_trainer()
    trainer.fit(X, Y, steps=1, verbose=False)
    reasons = Dashboard(trainer).widget.controls["obstacles"]
    assert {name for name, why in reasons.items() if "no GPU" in why} == {"autoplace", "check"}
    assert "profile" not in reasons


def test_the_line_that_resumes_a_run_gives_the_weights_of_an_unbroken_one(tmp_path):
    options = {"epochs": 2, "batch_size": 50, "validation_split": 0.25, "verbose": False}

    def stop(event):
        raise wb.StopTraining

    whole, first, second = (make_trainer(runs_dir=tmp_path, compile=False) for _ in range(3))
    expected = whole.fit(X, Y, **options)
    first.fit(X, Y, callbacks=[stop], **options)
    line = Dashboard(first).widget.progress["resume"]
    resumed = eval(line, {"trainer": second, "x": X, "y": Y})
    assert (resumed.path, resumed.history) == (first.run.path, expected.history)


def test_the_line_that_resumes_a_run_has_the_data_that_it_was_given(tmp_path):
    trainer = make_trainer(runs_dir=tmp_path, compile=False)
    trainer.fit([(X, Y)], validation_data=(X, Y), verbose=False)
    line = Dashboard(trainer).widget.progress["resume"]
    assert line.startswith("trainer.fit(x, validation_data=validation_data, resume=")


def test_an_old_validation_figure_is_not_final_after_a_resume_without_that_data(tmp_path, caplog):
    trainer = make_trainer(runs_dir=tmp_path, compile=False)
    path = trainer.fit(X, Y, validation_data=(X, Y), verbose=False).path
    assert "val_loss" in repr(wb.load_run(path))
    run = trainer.fit(X, Y, epochs=2, resume=path, verbose=False)
    assert "goes on without" in caplog.text
    assert "val_loss" not in f"{run} {wb.load_run(path)}"
    assert "val_loss" not in wb.compare([run]).columns


def test_an_unused_rule_is_reported_once_after_a_resume_and_only_while_it_exists(tmp_path):
    first, second = (make_trainer(runs_dir=tmp_path, compile=False) for _ in range(2))
    first.place("head", "cpu", op="conv2d")
    path = first.fit(X, Y, steps=1, verbose=False).path
    run = second.fit(X, Y, steps=2, resume=path, verbose=False)
    assert [row.code for row in run.findings] == ["unused-rule"]
    second.placement = []
    assert not second.fit(X, Y, steps=3, resume=path, verbose=False).findings


def test_speeds_leave_out_the_steps_before_a_saved_checkpoint(tmp_path):
    first, second = make_trainer(compile=False), make_trainer(compile=False)
    first.fit(X, Y, steps=20, verbose=False)
    first.save(tmp_path / "saved")
    run = second.fit(X, Y, steps=23, resume=tmp_path / "saved", verbose=False)
    times = np.diff(run._record.clock.column("seconds"))[-3:]
    assert run.step_ms == pytest.approx(1000 * np.median(times))
    rate = pytest.approx(32 / np.median(times))
    assert wb.compare([run]).columns["samples_per_second"] == [rate]
    assert Dashboard(second).widget.progress["rate"] == rate


def test_a_run_resumed_onto_an_epochs_remainder_is_measured_on_a_full_batch(tmp_path):
    first, second = (make_trainer(runs_dir=tmp_path, compile=False) for _ in range(2))
    path = first.fit(X[:67], Y[:67], steps=1, batch_size=64, verbose=False).path
    second.fit(X[:67], Y[:67], steps=2, batch_size=64, resume=path, verbose=False)
    assert wb.profile(second).batch_size == 64
