"""Which settings a comparison shows as different."""

import math

import mlx.optimizers as optim
import numpy as np

import workbench as wb
from tests.widgets.models import X, Y, make_trainer
from tests.widgets.records import add_steps, make_record
from workbench.records.comparison import layout_of


def differing(*runs):
    comparison = wb.compare(run if isinstance(run, wb.Run) else wb.Run(run) for run in runs)
    names = [column.name for column in layout_of(comparison).columns if column.kind == "setting"]
    return {name: comparison.columns[name] for name in names if not name.startswith("git_")}


def with_rates(rates, name="learning_rate", **settings):
    record = make_record(epochs=0, **{"schedule": None} | settings)
    add_steps(record, **{name: rates})
    return record


def test_a_config_is_compared_leaf_by_leaf():
    same = {"floor": math.nan, "sizes": [1, math.nan]}
    one = make_record(config=same | {"net": {"width": 8, "bias": True}, "net.width": 1})
    other = make_record(config=same | {"net": {"width": 8, "bias": 1}, "net.width": 2})
    assert differing(one, other) == {"config.net.bias": [True, 1], "config.net.width (2)": [1, 2]}


def test_what_an_earlier_release_did_not_store_is_no_difference():
    new = [make_record(config={"width": n, "depth": 2}, parameters=9, ema=0.9) for n in (8, 16)]
    assert differing(make_record(), *new) == {"config.width": [None, 8, 16]}
    assert "An earlier release stored 1 run" in str(wb.compare(map(wb.Run, [make_record(), *new])))
    assert "config.depth" in differing(make_record(config=None), *new)


def test_a_setting_that_changed_in_mid_run():
    changes = [
        {"step": 101, "name": "batch_size", "before": 32, "after": 64},
        {"step": 101, "name": "config", "before": {"a": 1, "b": 5}, "after": {"a": 2, "b": 5}},
    ]
    latest = {"batch_size": 64, "config": {"a": 2, "b": 5}}
    assert differing(make_record(**latest), make_record(**latest, changes=changes)) == {
        "batch_size changes": [None, "32; 64 from step 101"],
        "config.a changes": [None, "1; 2 from step 101"],
    }


def test_a_rate_that_a_callback_changed():
    def halve(event):
        if isinstance(event, wb.StepFinished) and event.step == 2:
            trainer.optimizer.learning_rate *= 0.5

    runs = []
    for callbacks in ([], [halve]):
        trainer = make_trainer(optim.SGD(0.1), compile=False)
        runs.append(trainer.fit(X, Y, steps=4, callbacks=callbacks, verbose=False))
    assert differing(*runs) == {"learning_rate changes": [None, "0.1; 0.05 from step 3"]}


def test_a_group_that_changed_beside_one_with_a_schedule():
    def halve(event):
        if isinstance(event, wb.StepFinished) and event.step == 2:
            groups[1].learning_rate = 0.05

    runs = []
    for callbacks in ([], [halve]):
        groups = [optim.SGD(optim.cosine_decay(0.2, 9)), optim.SGD(0.1)]
        optimizer = optim.MultiOptimizer(groups, [lambda path, _: "head" in path])
        trainer = make_trainer(optimizer, compile=False)
        runs.append(trainer.fit(X, Y, steps=4 + len(runs), callbacks=callbacks, verbose=False))
    assert differing(*runs) == {
        "setting steps": [4, 5],
        "learning_rate_2 changes": [None, "0.1; 0.05 from step 3"],
    }


def test_a_run_that_was_resumed_with_another_setting(tmp_path):
    def fit(steps, clip_norm, **options):
        trainer = make_trainer(compile=False, runs_dir=tmp_path, clip_norm=clip_norm)
        return trainer.fit(X, Y, steps=steps, verbose=False, **options)

    runs = fit(2, 2.0), fit(2, 2.0, resume=fit(1, 1.0).path)
    assert differing(*runs) == {"clip_norm changes": [None, "1.0; 2.0 from step 2"]}


def test_rates_of_other_groups_and_before_the_first_step():
    for name in ("learning_rate_2", "critic/learning_rate"):
        assert differing(with_rates([0.1, 0.1], name), with_rates([0.2, 0.3], name)) == {
            name: [0.1, 0.2],
            f"{name} changes": [None, "0.2; 0.3 from step 2"],
        }
    records = (with_rates([np.float32(rate)], learning_rate=0.1) for rate in (0.1, 0.2))
    assert differing(*records) == {"learning_rate changes": [None, "0.1; 0.2 from step 1"]}


def test_a_schedule_is_no_change_but_what_follows_its_end_is():
    assert not differing(*(with_rates([0.4, 0.3, 0.2][:n], schedule="cosine") for n in (2, 3)))
    ended = [{"step": 3, "name": "schedule", "before": "cosine", "after": None}]
    records = (with_rates([0.4, 0.3, rate, rate], changes=ended) for rate in (0.1, 0.2))
    assert differing(*records) == {
        "learning_rate changes": ["0.4; 0.1 from step 3", "0.4; 0.2 from step 3"]
    }


def test_long_histories_that_differ_in_one_step_are_short_and_differ():
    rates = np.linspace(1, 0.1, 1000)
    other = np.where(np.arange(1000) == 500, 2, rates)
    texts = differing(with_rates(rates), with_rates(other))["learning_rate changes"]
    assert max(map(len, texts)) < 120
