"""Each form of data trains to the weights that clean NumPy arrays give."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pandas as pd
import pytest

import workbench as wb

_random = np.random.default_rng(0)
X = _random.integers(0, 2, size=(22, 4)).astype(np.float32)
Y = _random.integers(0, 3, size=22).astype(np.int32)


class Joining(nn.Linear):
    """Takes its features as one array, or in pieces."""

    def __call__(self, *pieces, **named):
        (x,) = pieces if len(pieces) == 1 else [pieces or named]
        if not isinstance(x, mx.array):
            x = mx.concatenate([x["a"], x["b"]] if isinstance(x, dict) else list(x), axis=1)
        return super().__call__(x)


def trainer_for(model=None):
    mx.random.seed(0)
    model = Joining(4, 3) if model is None else model
    return wb.Trainer(model, optim.SGD(0.1), "cross_entropy", seed=0, runs_dir=None)


def trained(*data, **options):
    trainer = trainer_for()
    trainer.fit(*data, epochs=2, batch_size=8, verbose=False, **options)
    return np.array(trainer.model.weight)


def batches():
    yield from ((X[at : at + 8], Y[at : at + 8]) for at in range(0, 22, 8))


FORMS = {
    "float64 and int64": (X.astype(float), Y.astype(int)),
    "booleans": (X > 0, Y),
    "lists": (X.tolist(), Y.tolist()),
    "mlx": (mx.array(X), mx.array(Y)),
    "pandas": (pd.DataFrame(X).astype({0: bool, 1: int}), pd.Series(Y)),
    "float labels": (X, Y.astype(float)),
    "a column of labels": (X, pd.DataFrame({"label": Y})),
    "one-hot labels": (X, np.eye(3)[Y]),
    "dummies": (X, pd.get_dummies(Y)),
    "a tuple": ((X[:, :1], X[:, 1:]), Y),
    "a dict": ({"a": X[:, :1], "b": X[:, 1:]}, Y),
}


@pytest.mark.parametrize("form", FORMS)
def test_arrays_in_any_form(form):
    expected = trained(X, Y, validation_split=0.2)
    np.testing.assert_allclose(trained(*FORMS[form], validation_split=0.2), expected, atol=1e-6)


@pytest.mark.parametrize("source", [batches, list(batches())])
def test_iterables(source):
    assert np.array_equal(trained(source, validation_data=source), trained(X, Y, shuffle=False))


def test_a_data_loader():
    torch = pytest.importorskip("torch")
    samples = torch.utils.data.TensorDataset(torch.tensor(X).double(), torch.tensor(Y).long())
    loader = torch.utils.data.DataLoader(samples, batch_size=8)
    assert np.array_equal(trained(loader), trained(X, Y, shuffle=False))
    trainer = trainer_for()
    np.testing.assert_allclose(trainer.predict(loader), trainer.predict(X), atol=1e-6)


def test_a_generator_gives_one_whole_epoch_and_then_says_why_not_two():
    assert trainer_for().fit(batches(), verbose=False).step == 3
    with pytest.raises(wb.DataError, match="only once"):
        trained(batches())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((X, Y[1:]), "22 samples but y has 21"),
        (([(X, Y[1:])],), "21"),
        ((X, np.array(["a", "b"] * 11)), "text"),
        ((X, np.append(Y[1:], 3)), "label"),
        ((X, np.append(Y[1:], np.nan)), "(?i)label|nan"),
    ],
)
def test_bad_data_is_refused_before_any_weight_changes(data, message):
    trainer = trainer_for()
    before = trainer.model.weight.tolist()
    with pytest.raises(wb.DataError, match=message):
        trainer.fit(*data, batch_size=8, shuffle=False, verbose=False)
    assert trainer.model.weight.tolist() == before


def test_channels_first_images_get_the_remedy():
    model = nn.Sequential(nn.Conv2d(3, 3, 8), lambda x: x.reshape(-1, 3))
    with pytest.raises(wb.DataError, match="transpose"):
        trainer_for(model).fit(np.zeros((22, 3, 8, 8)), Y, verbose=False)
