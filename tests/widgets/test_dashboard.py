"""The state that a dashboard sends, and what its commands do to a real trainer."""

import asyncio
import gc
import json
import threading
import time
import weakref

import mlx.core as mx
import mlx.optimizers as optim
import pytest

import workbench as wb
from tests.widgets.models import FOREVER, Net, X, Y, make_trainer
from tests.widgets.records import SIMULATED, make_record
from workbench.engine.training.front import log_of
from workbench.records.autoplacement import Autoplacement, ChosenRule, LayerCost, Trial
from workbench.records.rows import Rows
from workbench.widgets.dashboard import Dashboard
from workbench.widgets.live import RunPanel
from workbench.widgets.pacing import INTERVAL
from workbench.widgets.results import AutoplacePanel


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


def test_undo_takes_an_automatic_placement_back():
    undone = []
    rules = Rows(ChosenRule, [ChosenRule("head", "cpu")])
    trials = Rows(Trial, [Trial("before", 2.0, 0.1, False), Trial("proposal", 1.0, 0.1, True)])
    result = Autoplacement(
        SIMULATED, 2.0, 1.0, rules, trials, Rows(LayerCost), 0.0, "", lambda: undone.append(True)
    )
    widget = AutoplacePanel(result).widget
    gc.collect()
    click(widget, "undo")
    assert (undone, widget.autoplace["undone"]) == ([True], True)
