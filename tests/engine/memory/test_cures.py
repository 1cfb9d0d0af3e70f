"""A step that does not fit is split or recomputed, and trains to the same weights."""

import gc
import re

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import workbench as wb
from tests.engine.memory.sized import ROWS, chain, cures, data, limited, peak_of, trainer_with
from tests.engine.plain import Apply, after_step, assert_same, fit
from workbench.records.run import record_of


def errors(model, x, y):
    return (model(x) - y).square().mean(axis=-1)


def counted(model, x, y):
    kept = y[..., 0] > 0
    return (errors(model, x, y) * kept).sum() / mx.maximum(kept.sum(), 1), kept.sum()


def contrastive(model, x, y):
    similarity = model(x).mean(axis=1) @ y.mean(axis=1).T
    return nn.losses.cross_entropy(similarity, mx.arange(len(x)), reduction="mean")


def penalised(model, x, y):
    penalty = model.layers[0].layers[0].weight.square().mean()
    return {"fit": errors(model, x, y).mean(), "penalty": penalty}


SPLIT = {
    "a mean": lambda model, x, y: errors(model, x, y).mean(),
    "a sum": lambda model, x, y: errors(model, x, y).sum() / 2000,
    "a count": counted,
    "a penalty": penalised,
    "a sum over its length": lambda model, x, y: (errors(model, x, y) / len(x)).sum() / 8,
    "each row's own pick": lambda model, x, y: errors(model, x, y)[
        mx.arange(len(x)), y[:, 0, :8].argmax(1)
    ].mean(),
}
UNSPLIT = {
    "a count that is not given": lambda model, x, y: counted(model, x, y)[0],
    "another count": lambda model, x, y: (counted(model, x, y)[0], (y > 0).sum()),
    "contrastive": contrastive,
    "a root": lambda model, x, y: errors(model, x, y).mean().sqrt(),
    "the worst row": lambda model, x, y: errors(model, x, y).max(),
    "centred": lambda model, x, y: errors(model, x - x.mean(axis=0), y).mean(),
    "rolled": lambda model, x, y: errors(model, x + mx.roll(x, 1, 0), y).mean(),
    "by position": lambda model, x, y: (errors(model, x, y).T * mx.arange(len(x))).mean() / 99,
    "blended": lambda model, x, y: errors(model, x + x[::-1] / 9, y).mean(),
    "a running sum": lambda model, x, y: errors(model, x.cumsum(axis=0) / 9, y).mean(),
    "a mean and a sum": lambda model, x, y: (e := errors(model, x, y)).mean() + e.sum() / 50,
    "a fixed layout": lambda model, x, y: errors(model, x, y).reshape(ROWS // 2, -1).mean(),
}


def neighbours(model, x, y):
    nearest = (mx.abs(y[:, 0, :2]) * (ROWS - 1)).astype(mx.int32)
    return errors(model, x[nearest].mean(axis=1), y).mean()


def first_rows_weighted(model, x, y):
    weights = mx.ones(len(x))
    weights[:64] = 2
    return (errors(model, x, y).T * weights).mean()


# On a few rows, or with these weights, each of these gives the same in parts as it does whole.
HIDDEN = {
    "a small sum": lambda model, x, y: (e := errors(model, x, y)).mean() + e.sum() * 1e-7,
    "a sum that is still zero": lambda model, x, y: {
        "fit": (e := errors(model, x, y)).mean(),
        "hinge": mx.maximum(e - 99, 0).sum(),
    },
    "a small sum in each row": lambda model, x, y: (
        (e := errors(model, x, y)) / len(x) + e * 1e-7
    ).sum(),
    "a prior over the length": lambda model, x, y: (
        errors(model, x, y).mean() + penalised(model, x, y)["penalty"] * 1e-5 / mx.array(len(x))
    ),
    "a sum and a penalty": lambda model, x, y: (
        errors(model, x, y).sum() + penalised(model, x, y)["penalty"] * 1e-5
    ),
    "the hardest rows": lambda model, x, y: mx.sort(errors(model, x, y).mean(1))[-100:].mean(),
    "the first rows": lambda model, x, y: errors(model, x, y)[:64].mean(),
    "weights for the first rows": first_rows_weighted,
    "slowly fading weights": lambda model, x, y: (
        errors(model, x, y).T * 0.99999 ** mx.arange(len(x))
    ).mean(),
    "a branch on the length": lambda model, x, y: (
        errors(model, x, y).sqrt() if len(x) > 99 else errors(model, x, y)
    ).mean(),
    "a count beside a mean": lambda model, x, y: (errors(model, x, y).mean(), (y > -0.999).sum()),
    "nearly the count": lambda model, x, y: (
        errors(model, x, y).sum() / (y > -9).sum(),
        (y > -8).sum(),
    ),
    "neighbours": neighbours,
    "two masks": lambda model, x, y: (
        errors(model, x, y).sum() / (y > -9)[:, 1].sum(),
        (y > -9)[:, 0].sum(),
    ),
    "sorted rows": lambda model, x, y: (mx.sort(model(x)[:, 0, 0]) * y[:, 0, 0]).mean(),
    "a blend that is off": lambda model, x, y: errors(model, x + x[::-1] * 0, y).mean(),
    "a sum and a prior on one number": lambda model, x, y: (
        errors(model, x, y).sum() + model.scale**2
    ),
}


@pytest.mark.parametrize("objective", HIDDEN.values(), ids=HIDDEN)
def test_what_a_few_rows_hide_keeps_a_batch_from_being_split(objective):
    (model := chain(blocks=1)).scale = mx.array(0.0)
    trainer = trainer_with(model, objective=objective, memory_limit="1MB")
    with pytest.raises(wb.DeviceError, match=r"cannot be split, since (its loss|it runs)"):
        fit(trainer, *data(), batch_size=ROWS)


def test_an_error_in_the_users_code_is_not_taken_for_a_lack_of_memory():
    trainer = trainer_with(
        chain(blocks=1), objective=lambda model, x, y: model(x).sqare(), memory_limit="400kB"
    )
    with pytest.raises(AttributeError, match="sqare"):
        fit(trainer, *data(), batch_size=ROWS)


@pytest.mark.parametrize(("guards_the_count", "accumulate"), [(False, 1), (True, 1), (False, 2)])
def test_a_part_with_nothing_to_count_is_not_lost(guards_the_count, accumulate):
    def objective(model, x, y):
        count = (marked := y[..., 0] > 0).sum()
        each = errors(model, x, y) * (marked if guards_the_count else 1)
        divisor = mx.maximum(count, 1)
        return each.sum() / divisor, divisor if guards_the_count else count

    x, y = data()
    sparse = np.where(np.arange(ROWS)[:, None, None] < 8, y, -1)
    free, tight = (
        trainer_with(chain(), objective=objective, accumulate=accumulate, memory_limit=limit)
        for limit in (None, "5MB")
    )
    for trainer in (free, tight):
        trainer.fit([(x, y)] * (2 * accumulate - 1) + [(x, sparse)], verbose=False)
    assert "nothing to count" in cures(tight)["recompute"].remedy and "split" in cures(tight)
    assert_alike(free, tight)


def assert_alike(free, tight):
    assert_same(tight.model, free.model)
    for name in free.run.steps:
        np.testing.assert_allclose(tight.run.steps[name], free.run.steps[name], rtol=1e-4)


@pytest.mark.parametrize("objective", SPLIT.values(), ids=SPLIT)
def test_a_batch_is_split_where_that_gives_the_same_gradient(objective):
    free, tight = limited(chain, objective=objective)
    assert list(cures(tight)) == ["split"]
    assert_alike(free, tight)


@pytest.mark.parametrize("objective", UNSPLIT.values(), ids=UNSPLIT)
def test_layers_are_recomputed_where_splitting_would_change_the_gradient(objective):
    free, tight = limited(chain, objective=objective)
    assert list(cures(tight)) == ["recompute"]
    assert "cannot be split" in cures(tight)["recompute"].remedy
    assert_alike(free, tight)


def test_rows_that_happen_to_agree_prove_nothing_about_a_hidden_count():
    x, y = data()
    y[..., 0] = 1  # So every row has the same count, in this batch.
    objective = UNSPLIT["a count that is not given"]
    assert list(cures(limited(chain, batch=(x, y), objective=objective)[1])) == ["recompute"]


@pytest.mark.parametrize("layer", [nn.BatchNorm, lambda width: nn.Dropout(0.2)])
@pytest.mark.parametrize("compile", [True, False])
def test_statistics_and_masks_are_those_of_the_whole_batch(gpu, layer, compile):
    free, tight = limited(lambda: chain(layer), gpu=gpu, compile=compile)
    (row,) = cures(tight).values()
    assert (row.op, row.count) == ("recompute", 2)
    assert "saves" in row.message and "% more arithmetic" in row.remedy
    assert any(layer.recompute == "fallback" for layer in record_of(tight.run).plan.layers)
    assert_alike(free, tight)


def flattened(blocks):
    return [layer for block in blocks for layer in block.layers]


def test_a_flat_model_is_recomputed_in_runs_of_layers():
    assert_alike(*limited(lambda: nn.Sequential(*flattened(chain(nn.BatchNorm).layers))))


@pytest.mark.parametrize("is_a_stack", [True, False])
def test_a_rule_on_all_of_the_blocks_at_once_does_not_keep_a_step_from_fitting(is_a_stack):
    def model():
        blocks = chain(nn.BatchNorm, blocks=8).layers
        return nn.Sequential(nn.Sequential(*(blocks if is_a_stack else flattened(blocks))))

    free = trainer_with(model())
    plain = wb.estimate_memory(free, *data()).peak
    tight = trainer_with(model(), memory_limit=plain // 2)
    tight.recompute("layers.0")
    assert (wb.estimate_memory(tight, *data()).peak < 0.75 * plain) == is_a_stack
    for trainer in (free, tight):
        fit(trainer, *data(), batch_size=ROWS)
    assert ("recompute" in cures(tight)) != is_a_stack
    assert_alike(free, tight)


def test_a_rule_can_forbid_recomputing():
    trainer = trainer_with(chain(nn.BatchNorm), memory_limit="14MB")
    trainer.recompute("layers.0.layers.2", enabled=False)
    run = fit(trainer, *data(), batch_size=ROWS)
    chosen = {row.layer for row in record_of(run).plan.layers if row.recompute}
    assert chosen and not chosen & {"layers.0", "layers.0.layers.2"}
    trainer.recompute("*", enabled=False)
    with pytest.raises(wb.DeviceError, match=r"The batch is too large.*running_"):
        fit(trainer, *data(), batch_size=ROWS)


def test_a_split_that_draws_other_masks_is_the_last_resort_and_says_so():
    tight = limited(lambda: chain(lambda width: nn.Dropout(0.2)), share=0.08)[1]
    assert "random draws differ" in cures(tight)["split"].remedy


def test_accumulated_batches_are_each_split():
    free = trainer_with(chain(), objective=counted, accumulate=2)
    tight = trainer_with(chain(), objective=counted, accumulate=2, memory_limit="4MB")
    for trainer in (free, tight):
        fit(trainer, *data(600), batch_size=ROWS, epochs=2)
    assert "split" in cures(tight)
    assert_alike(free, tight)


def test_only_the_long_batch_in_the_middle_of_a_run_is_cured():
    batches = [data(4, length) for length in (8, 12, 512, 12, 512)]
    free, tight = trainer_with(chain()), trainer_with(chain(), memory_limit="2.5MB")
    free.fit(batches, verbose=False)
    assert peak_of(lambda: tight.fit(batches, verbose=False)) <= 2.5e6
    assert {(row.first_step, row.count) for row in cures(tight).values()} == {(3, 2)}
    assert_alike(free, tight)


def test_a_batch_stops_being_split_when_a_callback_makes_its_rows_meet():
    def train(**options):
        settings = {"centre": False}
        model = nn.Sequential(Apply(lambda x: x - x.mean(0) if settings["centre"] else x), chain())
        trainer, centre = trainer_with(model, **options), lambda n: settings.update(centre=n > 1)
        fit(trainer, *data(), batch_size=ROWS, epochs=4, callbacks=[after_step(centre)])
        return trainer

    free, tight = train(), train(memory_limit="5MB")
    assert {op: row.count for op, row in cures(tight).items()} == {"split": 2, "recompute": 2}
    assert_alike(free, tight)


def test_a_metric_that_is_no_mean_of_its_parts_is_named():
    def worst(output, target):
        return (output - target).abs().max()

    def rare(output, target):
        return (target > 0.99999).sum()

    def recall(output, target):
        return rare(output, target) / mx.maximum((target > 0.9999).sum(), 1)

    free, tight = limited(chain, metrics=["rmse", worst, rare, recall])
    assert re.findall("'(.*?)'", cures(tight)["split"].remedy) == ["worst", "recall"]
    for name in ("rmse", "rare"):
        np.testing.assert_allclose(tight.run.steps[name], free.run.steps[name], rtol=1e-5)


def test_a_prediction_that_depends_on_a_rows_place_is_not_split():
    model = nn.Sequential(Apply(lambda x: (x.T + mx.arange(len(x)) // 16).T), chain(blocks=1))
    with pytest.raises(wb.DeviceError, match="cannot be split, since its output"):
        trainer_with(model, memory_limit="1MB").predict(data()[0], batch_size=ROWS)


def test_validation_and_prediction_are_split_too():
    free, tight = (trainer_with(chain(nn.BatchNorm), memory_limit=n) for n in (None, "6MB"))
    x, y = data(2048)
    results = {}

    def infer(trainer):
        results[trainer] = (
            trainer.predict(x, batch_size=2048),
            trainer.evaluate(x, y, batch_size=2048),
        )

    assert peak_of(lambda: infer(tight)) <= 6e6 < peak_of(lambda: infer(free))
    np.testing.assert_allclose(results[tight][0], results[free][0], atol=1e-5)
    assert results[tight][1] == pytest.approx(results[free][1], rel=1e-4)
    assert list(cures(tight)) == ["split"]
    for trainer in (free, tight):
        trainer.fit([data(8)], validation_data=[(x, y)], verbose=False)
    assert tight.run.history["val_loss"] == pytest.approx(free.run.history["val_loss"], rel=1e-4)


def test_a_nan_in_a_split_step_is_undone_and_explained():
    x, y = data()
    x[200, 0, 0] = -7
    model = nn.Sequential(chain(), Apply(mx.tanh))
    trainer = trainer_with(
        model,
        objective=lambda model, x, y: errors(model, mx.log(x + 6), y).mean(),
        memory_limit="5MB",
    )
    with pytest.raises(wb.NonFiniteError, match="log in layer '<loss>'"):
        fit(trainer, x, y, batch_size=ROWS)
    assert_same(model.layers[0], chain(), 0)


def test_fallback_error_raises_instead_and_changes_nothing():
    trainer = trainer_with(chain(), memory_limit="5MB", fallback="error")
    with pytest.raises(wb.FallbackError, match=r"limit is 5\S* MB \(memory_limit\)"):
        fit(trainer, *data(), batch_size=ROWS)
    assert_same(trainer.model, chain(), 0)


def test_a_run_records_each_peak_and_its_limit(tmp_path):
    trainer = trainer_with(chain(), memory_limit="5MB", runs_dir=tmp_path)
    peak = peak_of(lambda: fit(trainer, *data(), batch_size=ROWS, epochs=3))
    record = record_of(wb.load_run(trainer.run.path))
    assert record.memory_limit == 5e6
    np.testing.assert_allclose(record.clock.column("peak"), peak, rtol=0.25)


def test_finding_a_cure_leaves_no_batch_behind():
    trainer, (x, y) = trainer_with(chain(blocks=2), memory_limit="6MB"), data(2048)
    trainer.predict(x[:2])
    gc.collect()
    before = mx.get_active_memory()
    trainer.evaluate(x, y, batch_size=len(x))
    assert cures(trainer) and mx.get_active_memory() - before < x.nbytes / 10
