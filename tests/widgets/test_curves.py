import base64
import json

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.widgets.records import add_steps, make_record
from workbench.records.events import PlacementChanged
from workbench.widgets.curves import MAX_BUCKETS, MAX_NAMES, Curves, Envelope


def unpack(text, dtype="<f4"):
    return np.frombuffer(base64.b64decode(text), dtype)


def lines_of(curves):
    return {line["name"]: line for line in curves.state()["lines"]}


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.integers(0, 3000), min_size=1, max_size=8), st.integers(0, 100))
def test_buckets_hold_the_extremes_and_mean_however_the_values_arrive(sizes, seed):
    random = np.random.default_rng(seed)
    values = random.standard_cauchy(sum(sizes))
    values[random.random(len(values)) < 0.2] = random.choice([np.nan, np.inf, -np.inf])
    envelope = Envelope()
    for part in np.split(values, np.cumsum(sizes)[:-1]):
        envelope.extend(part)

    expected = []
    for start in range(0, len(values), envelope.width):
        bucket = values[start : start + envelope.width]
        kept = bucket[np.isfinite(bucket)]
        figures = (kept.min(), kept.max(), kept.mean()) if len(kept) else (np.nan,) * 3
        expected.append((start + len(bucket), *figures))
    actual = np.column_stack([envelope.ends, envelope.low, envelope.high, envelope.mean])
    assert len(expected) <= MAX_BUCKETS
    np.testing.assert_allclose(actual, np.reshape(expected, (-1, 4)))


def test_a_million_steps_make_a_small_message_that_keeps_one_spike():
    record = make_record(epochs=0)
    loss = np.ones(1_000_000)
    loss[654_321] = 1e4
    add_steps(record, loss=loss)
    record.epochs.extend({"val_loss": np.ones(50_000)}, 50_000)
    record.epoch_ends = list(range(20, 1_000_001, 20))
    record.placements += [PlacementChanged(step, "head on cpu", {}) for step in range(5000)]

    state = Curves(record).state()

    assert len(json.dumps(state)) < 40_000
    line = state["lines"][0]
    high, ends = unpack(line["high"]), unpack(state["steps"], "<f8")
    assert high.max() == 1e4
    assert ends[high.argmax()] - line["width"] <= 654_321 < ends[high.argmax()]


def test_validation_is_drawn_at_the_steps_where_epochs_ended():
    lines = lines_of(Curves(make_record()))
    assert unpack(lines["val_loss"]["steps"], "<f8").tolist() == [100, 200, 300]
    np.testing.assert_allclose(unpack(lines["val_loss"]["mean"]), [1 / 2, 1 / 4, 1 / 6])
    np.testing.assert_allclose(unpack(lines["loss"]["mean"]), 1 / np.arange(1, 301), rtol=1e-6)


def test_a_name_that_appears_late_lines_up_with_the_steps():
    record = make_record(epochs=1)
    curves = Curves(record)
    curves.state()
    add_steps(record, loss=[1.0], penalty=[7.0])
    penalty = unpack(lines_of(curves)["penalty"]["mean"])
    assert np.flatnonzero(~np.isnan(penalty)).tolist() == [100]


def test_a_run_that_goes_back_to_a_checkpoint_is_drawn_anew():
    record = make_record(epochs=0)
    add_steps(record, loss=np.full(100, 5.0))
    curves = Curves(record)
    curves.state()
    record.values.truncate(2)
    record.clock.truncate(2)
    add_steps(record, loss=[1.0])
    assert unpack(lines_of(curves)["loss"]["mean"]).tolist() == [5, 5, 1]


def test_too_many_names_are_counted_and_the_loss_is_kept():
    record = make_record(epochs=0)
    add_steps(record, **{f"term {index}": [1.0] for index in range(100)}, loss=[1e300])
    state = Curves(record).state()
    assert state["omitted"] == 101 - MAX_NAMES
    assert state["lines"][0]["name"] == "loss"
    assert np.isfinite(unpack(state["lines"][0]["mean"])).all()
