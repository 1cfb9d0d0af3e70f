"""Order, batching and the validation split."""

import tracemalloc

import mlx.core as mx
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from workbench.engine.data import (
    columns,
    evaluation_feed,
    prediction_feed,
    single_batch,
    training_feeds,
)
from workbench.engine.data.batch import TargetRange
from workbench.errors import DataError

X = np.arange(30, dtype=np.float32).reshape(10, 3)
Y = np.arange(10, dtype=np.int32) % 3


def feeds(x, y=None, **options):
    defaults = {"batch_size": 4, "shuffle": False, "validation_data": None, "validation_split": 0}
    return training_feeds(x, y, **{**defaults, "seed": 0, **options})


def rows(feed, epoch=1, skip=0):
    return [batch.rows.tolist() for batch in feed.batches(epoch, skip)]


def joined(feed, part=0, epoch=1):
    return np.concatenate([np.array(batch.parts[part]) for batch in feed.batches(epoch)])


def pairs():
    yield from ((X[at : at + 4], Y[at : at + 4]) for at in range(0, 10, 4))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(4, 60), st.integers(1, 70), st.integers(-5, 2**64), st.integers(0, 5))
def test_each_sample_is_trained_on_or_held_out_exactly_once(samples, batch_size, seed, skip):
    x = np.arange(samples)
    options = {"batch_size": batch_size, "seed": seed, "shuffle": True, "validation_split": 0.3}
    train, validation = feeds(x, -x, **options)
    assert sorted([*joined(train), *joined(validation)]) == list(range(samples))
    assert (joined(train, 1) == -joined(train)).all()
    assert np.concatenate(rows(train)).tolist() == joined(train).tolist()
    assert train.length == len(rows(train))
    assert rows(feeds(x, -x, **options)[0], 3, skip) == rows(train, 3)[skip:]


def test_unshuffled_data_keeps_its_order_and_its_last_partial_batch():
    assert rows(feeds(X, Y)[0]) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]


def test_order_changes_with_epoch_and_seed_and_leaves_global_state_alone():
    before = np.random.get_state()[1].tolist(), mx.random.state[0].tolist()
    one, other = (feeds(X, Y, shuffle=True, seed=seed)[0] for seed in (1, 2))
    assert rows(one, 1) != rows(one, 2) != rows(other, 1) != rows(one, 1)
    assert before == (np.random.get_state()[1].tolist(), mx.random.state[0].tolist())


@pytest.mark.parametrize("shuffle", [False, True])
def test_data_sorted_by_label_is_split_in_proportion(shuffle):
    y = np.repeat([0, 1, 2], [500, 300, 50])
    _, validation = feeds(y, y, validation_split=0.2, shuffle=shuffle)
    assert np.bincount(joined(validation, 1)).tolist() == [100, 60, 10]


def test_periodic_labels_do_not_fool_the_split():
    y = np.arange(2000) % 10
    assert np.bincount(joined(feeds(y, y, validation_split=0.1)[1], 1), minlength=10).min() > 8


def test_no_data_gives_endless_empty_batches():
    feed, _ = feeds(None)
    batches = feed.batches(1)
    assert feed.length is None
    assert {(batch.parts, batch.size) for batch in (next(batches) for _ in range(99))} == {((), 1)}


def test_tuples_and_dicts_keep_their_shape_and_their_masks():
    x, y = single_batch((X, X > 3), {"label": Y, "flag": Y > 0}).parts
    assert [part.dtype for part in x] == [mx.float32, mx.bool_]
    assert {key: part.dtype for key, part in y.items()} == {"label": mx.int32, "flag": mx.bool_}
    assert len(single_batch((X, X, Y), None).parts) == 3
    assert single_batch({"a": X}, None).parts[0].keys() == {"a"}


def test_prediction_gives_the_whole_input_as_one_part():
    (whole,) = next(prediction_feed((X, Y), 4).batches(1)).parts
    assert [part.shape for part in whole] == [(4, 3), (4,)]
    assert (joined(prediction_feed([(X, ["text"] * 10)], 4)) == X).all()


@pytest.mark.parametrize(
    ("y", "expected"),
    [
        (Y, TargetRange(0, 2, True)),
        (Y[:, None] - 1.0, TargetRange(-1, 1, True)),
        (Y / 4, TargetRange(0, 0.5, False)),
        (np.where(Y == 1, np.nan, Y), TargetRange(0, 2, False)),
        (mx.array(Y).astype(mx.bfloat16), TargetRange(0, 2, True)),
    ],
)
def test_the_range_covers_all_targets(y, expected, monkeypatch):
    monkeypatch.setattr(columns, "_SCAN_CHUNK", 1)
    feed = evaluation_feed(X, y, 1)
    assert feed.targets == next(feed.batches(1)).targets == expected


def test_arrays_too_large_to_scan_are_judged_by_batch(monkeypatch):
    monkeypatch.setattr(columns, "SCAN_LIMIT", 2)
    feed = evaluation_feed(X[:4], np.array([1, 2, 3, 2**40]), 2)
    assert feed.targets is None
    found = [(batch.targets.high, batch.parts[1].dtype) for batch in feed.batches(1)]
    assert found == [(2, mx.int32), (2**40, mx.int64)]


def test_a_memory_map_of_64_gigabytes_is_read_by_batch(tmp_path):
    x = np.memmap(tmp_path / "sparse", np.int64, "w+", shape=(2**16, 2**17))
    train, _ = feeds(x, x, shuffle=True, validation_split=0.1)
    assert next(train.batches(1)).parts[0].shape == (4, 2**17)


@pytest.mark.parametrize(
    "convert",
    [np.asfortranarray, pd.DataFrame, lambda x: pd.DataFrame(x).astype({0: int, 1: bool})],
)
def test_users_arrays_are_neither_changed_nor_copied_whole(convert):
    original = np.random.default_rng(0).normal(size=(20_000, 50))
    x = convert(original.copy())
    tracemalloc.start()
    train, _ = feeds(x, original[:, 0], shuffle=True, validation_split=0.1, batch_size=256)
    assert sum(batch.size for batch in train.batches(1)) == 18_000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < original.nbytes / 5
    assert np.array_equal(x, convert(original))


@pytest.mark.parametrize(
    "source", [pairs, list(pairs()), [list(pair) for pair in pairs()], lambda: list(pairs())]
)
def test_iterables_serve_every_epoch(source):
    feed, validation = feeds(source, validation_data=source)
    for epoch in (1, 2):
        assert (joined(feed, 0, epoch) == X).all() and (joined(validation, 1, epoch) == Y).all()
    assert [(batch.size, batch.targets.high) for batch in feed.batches(1, skip=2)] == [(2, 2)]


def test_a_list_of_matrices_is_batches_and_a_list_of_vectors_is_rows():
    assert [batch.size for batch in feeds([X, X[:5]])[0].batches(1)] == [10, 5]
    assert [batch.size for batch in feeds(list(X))[0].batches(1)] == [4, 4, 2]


def test_a_batch_of_plain_rows_is_one_matrix():
    assert (joined(prediction_feed(iter([X.tolist()]), 4)) == X).all()
    assert len(single_batch(iter([[X.tolist(), Y.tolist()]]), None).parts) == 2


def test_a_generator_survives_a_look_at_its_first_batch_but_not_a_second_epoch():
    feed, _ = feeds(pairs())
    next(feed.batches(1))
    next(feed.batches(1))
    assert (joined(feed) == X).all()
    with pytest.raises(DataError, match=r"ran out after batch 3.*only once.*function"):
        joined(feed, epoch=2)


def test_a_batch_does_not_change_when_a_loader_reuses_its_buffer():
    def reusing():
        buffer = np.empty((1024, 16), np.float32)
        for value in range(3):
            buffer[:] = value
            yield buffer

    assert [b.parts[0][0, 0].item() for b in list(feeds(reusing)[0].batches(1))] == [0, 1, 2]


def test_a_shuffling_data_loader_follows_the_seed():
    torch = pytest.importorskip("torch")
    data = torch.utils.data
    loader = data.DataLoader(data.TensorDataset(torch.tensor(X), torch.arange(10)), 4, shuffle=True)
    before = torch.get_rng_state()
    feed, _ = feeds(loader)
    assert feed.length == 3
    assert joined(feed, 1).tolist() == joined(feed, 1).tolist() != joined(feed, 1, 2).tolist()
    assert (joined(feed) == X[joined(feed, 1)]).all()
    assert torch.equal(before, torch.get_rng_state())
    with pytest.raises(DataError, match="DataLoader"):
        feeds(loader.dataset)


@pytest.mark.parametrize("pair", [(X, Y), [X, Y], [X.tolist(), Y.tolist()], list(pairs())[:2]])
def test_validation_data_is_a_pair_or_batches(pair):
    assert (joined(feeds(X, Y, validation_data=pair)[1], 1)[:8] == Y[:8]).all()


@pytest.mark.parametrize(
    ("x", "y", "options", "message"),
    [
        (X, Y[:9], {}, "x has 10 samples but y has 9"),
        ({"a": X, "b": X[:2]}, Y, {}, r"x\['a'\] has 10 samples but x\['b'\] has 2"),
        ([X, X], Y, {}, "several inputs as a tuple"),
        (X[:0], Y[:0], {}, "x is empty"),
        ([], None, {}, "x is empty"),
        ((), None, {}, "x is empty"),
        ({}, None, {}, "empty"),
        (iter([]), None, {}, "x is empty"),
        ([(X[:0], Y[:0])], None, {}, "batch 1 of x is empty"),
        (3.0, None, {}, "single number"),
        (None, Y, {}, "x is None"),
        ("train.csv", None, {}, "Load the data first"),
        (object(), None, {}, "not data"),
        (pairs, Y, {}, "no separate y"),
        (list(zip(X, Y, strict=True)), None, {}, "one sample"),
        (lambda size: [], None, {}, "no arguments.*'size'"),
        (lambda: (X, Y), None, {}, "iterable of batches"),
        (X, Y, {"batch_size": 0}, "batch_size=0"),
        (X, Y, {"shuffle": "no"}, "shuffle='no'"),
        (X, Y, {"validation_split": 1}, "validation_split=1 "),
        (X, Y, {"validation_split": 0.01}, "none for validation"),
        (X, Y, {"validation_split": 0.99}, "none for training"),
        (X, Y, {"validation_split": 0.5, "validation_data": (X, Y)}, "both"),
        (pairs, None, {"validation_split": 0.5}, "needs arrays"),
        (X, Y, {"validation_data": X}, r"validation_data=\(x, y\)"),
        (X, Y, {"validation_data": (X, None)}, "holds None"),
        (X, Y, {"validation_data": (X, Y[:3])}, r"validation_data\[1\] has 3"),
    ],
)
def test_bad_input_names_its_cause(x, y, options, message):
    with pytest.raises(DataError, match=message):
        next(feeds(x, y, **options)[0].batches(1))
