"""Every library's arrays give the batch that a clean NumPy array gives."""

import mlx.core as mx
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from workbench.engine.data import evaluation_feed, single_batch, training_feeds
from workbench.errors import DataError

X = np.arange(30, dtype=np.float32).reshape(10, 3)


def shuffled(x):
    feed, _ = training_feeds(
        x, None, batch_size=10, shuffle=True, validation_data=None, validation_split=0, seed=1
    )
    batch = next(feed.batches(1))
    return batch.parts[0], batch.rows


FORMS = {
    "float64": X.astype(np.float64),
    "big-endian": X.astype(">f4"),
    "column-major": np.asfortranarray(X),
    "reversed view": X[::-1].copy()[::-1],
    "objects": X.astype(object),
    "unmasked": np.ma.array(X),
    "lists": X.tolist(),
    "tuples in a list": [tuple(row) for row in X.tolist()],
    "rows": list(X),
    "mlx": mx.array(X),
    "mlx rows": list(mx.array(X)),
    "lazy mlx transpose": mx.array(X.T.copy()).T,
    "mlx float64": mx.array(X.astype(np.float64), dtype=mx.float64),
    "frame": pd.DataFrame(X, index=range(10, 0, -1), columns=["a", "a", "b"]),
    "mixed frame": pd.DataFrame(X).astype({0: "int64", 1: "Float64", 2: "category"}),
    "nullable frame": pd.DataFrame(X).astype("Float32"),
    "series of rows": pd.Series(list(X)),
    "sparse": scipy.sparse.coo_matrix(X),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_float32_batch(form):
    batch, rows = shuffled(FORMS[form])
    assert batch.dtype == mx.float32
    assert batch.tolist() == X[rows].tolist()


def test_torch_tensors_and_bfloat16():
    torch = pytest.importorskip("torch")
    for x, dtype in [
        (torch.tensor(-X, requires_grad=True).double(), mx.float32),
        (list(torch.tensor(-X, requires_grad=True)), mx.float32),
        (torch.tensor(-X).bfloat16(), mx.bfloat16),
        (mx.array(-X).astype(mx.bfloat16), mx.bfloat16),
    ]:
        batch, rows = shuffled(x)
        assert (batch.dtype, batch.tolist()) == (dtype, (-X)[rows].tolist())


def test_an_hdf5_dataset_is_read_by_batch(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "data.h5", "w") as file:
        batch, rows = shuffled(file.create_dataset("x", data=X))
    assert batch.tolist() == X[rows].tolist()


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (np.array([1, -(2**31)]), mx.int32),
        (np.array([1, 2**31]), mx.int64),
        (np.array([1, 2], np.uint64), mx.int32),
        (np.array([1, 255], np.uint8), mx.uint8),
        (np.array([1, 0.5], np.float16), mx.float16),
        (np.array([True, False]), mx.float32),
        (np.array([1j, 2]), mx.complex64),
        (pd.Series([1, 2], dtype="Int64"), mx.int32),
        (range(2), mx.int32),
    ],
)
def test_types_narrow_only_where_nothing_is_lost(values, dtype):
    (part,) = single_batch(values, None).parts
    assert (part.dtype, part.tolist()) == (dtype, list(values))


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (["cat", "dog"], r"y holds text, such as 'cat'.*np\.unique"),
        (np.array(["cat", "dog"]), "y holds text, such as 'cat'"),
        ([1.5, "n/a"], "such as 'n/a'"),
        (pd.Series(["cat", "dog"], dtype="category"), "y holds text"),
        (pd.DataFrame({"age": [1, 2], "city": ["Oslo", "Rome"]}), "column 'city' of y holds text"),
        (pd.DataFrame({"age": [1, None]}), "column 'age' of y has 1 missing.*row 1.*fillna"),
        (pd.Series([None, 1], dtype="Int64"), "1 missing"),
        (pd.DataFrame({"day": pd.date_range("2020", periods=2)}), "column 'day' of y holds dates"),
        (pd.Series(pd.date_range("2020", periods=2, tz="UTC")), "y holds dates"),
        (pd.DataFrame(index=[0, 1]), "no columns"),
        ([1, None], "missing values"),
        ([[1, 2], [3]], r"row 0 is \(2,\) and row 1 is \(1,\)"),
        (np.ma.array([1, 2], mask=[0, 1]), "masked"),
        (np.zeros(2, [("a", "f4")]), "record array"),
        ([{"a": 1}, {"a": 2}], "type dict"),
    ],
)
def test_what_is_not_numbers_names_its_cause(y, message):
    with pytest.raises(DataError, match=message):
        evaluation_feed(X[:2], y, 2)
