"""Profiles, checks and automatic placements stay true across runs, resumes and reports."""

import pytest

import workbench as wb
from tests.profiler.conftest import clock  # noqa: F401  (No result depends on real times.)
from tests.profiler.models import SlowGPU
from tests.widgets.models import X, Y, make_trainer
from workbench.widgets.dashboard import Dashboard
from workbench.widgets.state import report_state


@pytest.fixture
def faulty(tmp_path):
    gpu = wb.SimulatedGPU(skew={"tanh": 1.5})
    return lambda: make_trainer(gpu=gpu, runs_dir=tmp_path, compile=False)


def fit(trainer, steps=1, **options):
    return trainer.fit(X, Y, steps=steps, verbose=False, **options)


def report(run):
    return report_state(wb.load_run(run.path)._record)


def test_a_cure_after_the_last_step_is_not_claimed_by_the_report_or_a_resumed_run(faulty):
    first, second = faulty(), faulty()
    run = fit(first)
    wb.check(first).apply()
    assert Dashboard(first).widget.check["applied"]
    before = report(run)["check"]
    fit(second, 2, resume=run.path)
    assert second.placement["rules"] == []
    for check in (before, Dashboard(second).widget.check, report(run)["check"]):
        assert not check["applied"]
        assert "have been placed" not in check["verdict"]


def test_a_cure_that_the_run_trained_with_is_claimed_by_its_report(faulty):
    trainer = faulty()
    wb.check(trainer, X[:8], Y[:8]).apply()
    trainer.place("head", "cpu")
    check = report(fit(trainer))["check"]
    assert (check["applied"], check["outdated"]) == (True, "")


def test_a_report_is_not_green_for_a_run_that_trained_on_the_fault(faulty):
    trainer = faulty()
    run = fit(trainer)
    wb.check(trainer).apply()
    result = wb.check(trainer)
    assert (result.ok, result.outdated) == (True, "")
    assert "another placement" in report(run)["check"]["outdated"]
    trainer.placement = []
    assert "another placement" in repr(result)


def test_a_check_before_training_speaks_for_the_first_run_alone(tmp_path):
    trainer = make_trainer(runs_dir=tmp_path, compile=False)
    result = wb.check(trainer, X[:8], Y[:8])

    def notes(run):
        shown = Dashboard(trainer).widget.check
        return {result.outdated, shown["outdated"], report(run)["check"]["outdated"]}

    first = fit(trainer)
    assert notes(first) == {""}
    assert notes(fit(trainer)) == {"This check is from an earlier run."}
    assert report(first)["check"]["outdated"] == ""
    assert notes(fit(trainer, 2, resume=first.path)) == {"This check is from an earlier run."}


def test_an_automatic_placement_is_held_against_the_rules_on_show(tmp_path):
    first, second = (
        make_trainer(gpu=SlowGPU("tanh"), runs_dir=tmp_path, compile=False) for _ in range(2)
    )
    run = fit(first)
    result = wb.autoplace(first)
    assert (result.state, report(run)["autoplace"]["state"]) == ("in force", "absent")
    fit(second, 2, resume=run.path)
    assert "not in the run's latest" in Dashboard(second).widget.autoplace["summary"][1]
    assert report(fit(first))["autoplace"]["state"] == "in force"

    timed = first.placement
    first.place("body.layers.1", "gpu", op="tanh")
    assert (result.state, result.can_undo) == ("edited", True)
    assert "may not hold" in Dashboard(first).widget.autoplace["summary"][1]
    first.placement = timed
    assert result.state == "in force"
    first.placement = []
    first.placement = timed
    assert "nothing to undo" in repr(result)


def test_a_resumed_run_pairs_its_latest_profile_with_the_next(faulty):
    first, second = faulty(), faulty()
    run = fit(first)
    for size in (4, 5):
        wb.profile(first, X[:size], Y[:size])
    fit(second, 2, resume=run.path)
    wb.profile(second, X[:6], Y[:6])
    for before, after in (Dashboard(second).widget.profiles, report(run)["profiles"]):
        assert (before["batch_size"], after["batch_size"]) == (5, 6)
        assert ("earlier run" in before["taken"], "earlier run" in after["taken"]) == (True, False)


@pytest.mark.parametrize("same_trainer", [True, False])
def test_a_result_from_before_a_resume_does_not_wipe_those_after_it(faulty, same_trainer):
    first = faulty()
    run = fit(first)
    check = wb.check(first)
    second = first if same_trainer else faulty()
    fit(second, 2, resume=run.path)
    wb.profile(second)
    check.apply()
    assert wb.load_run(run.path)._record.attachments.keys() == {"check", "profile"}
