"""Forms of model, batch and objective that a hand-written loop takes without a thought."""

import collections
import dataclasses

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest

import workbench as wb
from tests.engine.plain import (
    LABELS,
    X,
    Y,
    arrays,
    assert_same,
    fit,
    masked,
    mse,
    network,
    plain_loop,
    plainly_trained,
    stateful,
    trainer_for,
)

both_ways = pytest.mark.parametrize("compile", [True, False])


def _unfrozen_batch_norm():
    return stateful().freeze().unfreeze()


class StartsFromData(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift, self.is_set = mx.zeros(4), False

    def __call__(self, x):
        if not self.is_set:
            self.shift, self.is_set = mx.stop_gradient(x.mean(0)), True
        return x - self.shift


class Clamped(nn.Linear):
    def __call__(self, x):
        self.weight = mx.clip(self.weight, -0.2, 0.2)
        return super().__call__(x)


class ClampedInPlace(nn.Linear):
    def __call__(self, x):
        self.weight[0] = 0.0
        self.bias *= 0.5
        return super().__call__(x)


def _broadcasts_in_place(x):
    scores = mx.zeros((1, 4))
    scores += x
    scores @= mx.ones((4, 8)) / 4
    return scores[:, :4]


def _with(kind):
    mx.random.seed(2)
    return network(kind(4, 4))


@both_ways
@pytest.mark.parametrize(
    "build",
    [
        _unfrozen_batch_norm,
        lambda: network(StartsFromData()),
        lambda: _with(Clamped),
        lambda: _with(ClampedInPlace),
        lambda: network(_broadcasts_in_place),
    ],
)
def test_what_the_forward_pass_writes_stays_written(build, compile, gpu):
    trainer = trainer_for(build(), compile=compile, gpu=gpu)
    fit(trainer, epochs=3)
    assert_same(trainer.model, plainly_trained(build(), epochs=3), 1e-4)


def test_unfrozen_statistics_advance_in_bfloat16_too():
    trainer = trainer_for(_unfrozen_batch_norm(), precision="bfloat16")
    fit(trainer, epochs=3)
    assert_same(trainer.model, plainly_trained(_unfrozen_batch_norm(), epochs=3), 0.03)


@dataclasses.dataclass(frozen=True)
class Frozen:
    mean: mx.array
    extra: dict
    name: str = "output"


Named = collections.namedtuple("Named", "mean extra")


@both_ways
@pytest.mark.parametrize("kind", [Frozen, Named])
def test_a_structured_output_works_everywhere(kind, compile, gpu):
    def build():
        model = network(lambda x: kind(x, {"twice": 2 * x}), lambda inner: mx.tanh(inner.mean))
        model.layers.append(type(model.layers[1])(lambda x: kind(x, {"twice": 2 * x})))
        return model

    def objective(model, x, y):
        return nn.losses.mse_loss(model(x).extra["twice"], y)

    trainer = trainer_for(build(), objective=objective, compile=compile, gpu=gpu)
    fit(trainer, validation_data=(X, Y))
    assert_same(trainer.model, expected := plainly_trained(build(), objective=objective), 1e-4)
    output = trainer.predict(X, batch_size=8)
    assert type(output) is kind
    np.testing.assert_allclose(output.extra["twice"], 2 * expected(mx.array(X)).mean, atol=1e-3)
    assert {op.op for op in trainer.plan(X, Y).ops} >= {"tanh", "multiply"}
    assert wb.check(trainer, X, Y).ok
    assert {row.layer for row in wb.profile(trainer, X, Y).layers} >= {"layers.1", "layers.4"}


_EDGES = np.array([[0, 1, 2], [1, 2, 3]])


@pytest.mark.parametrize(
    ("batch", "objective"),
    [
        ((X, _EDGES, Y[:3]), lambda model, x, e, y: ((model(x)[e[0]] - y) ** 2).mean()),
        ([X, Y], mse),
        ({"x": X, "edges": _EDGES}, lambda model, b: model(b["x"])[b["edges"]].mean()),
        ((Named(X, Y), Y, 2.0), lambda model, b, y, k: mse(model, b.mean, y) * k),
        (X, lambda model, x: model(x).mean()),
    ],
    ids=["graph", "list", "dict", "named tuple and number", "array"],
)
def test_the_tools_take_any_batch_that_fit_takes(batch, objective, gpu):
    trainer = trainer_for(network(), objective=objective, gpu=gpu)
    ops = [op.op for op in trainer.plan(batch).ops]
    assert wb.check(trainer, batch).ok and wb.profile(trainer, batch).layers
    fit(trainer, [batch], None)
    assert [op.op for op in trainer.plan().ops] == ops


def _assign(optimizer):
    optimizer.learning_rate = 0.005


def _scale_in_place(optimizer):
    optimizer.learning_rate *= 0.005 / optimizer.learning_rate.item()


def _write_into_the_state(optimizer):
    optimizer.state["learning_rate"][...] = 0.005


@both_ways
@pytest.mark.parametrize("change", [_assign, _scale_in_place, _write_into_the_state])
def test_a_rate_that_is_set_under_a_schedule_is_the_next_steps(change, compile):
    trainer = trainer_for(network(), optim.SGD(optim.cosine_decay(0.1, 20)), compile=compile)
    run = fit(
        trainer,
        epochs=3,
        validation_data=(X, Y),
        callbacks=[lambda e: getattr(e, "epoch", 0) == 1 and change(trainer.optimizer)],
    )
    schedule = optim.cosine_decay(0.1, 20)
    plain = optim.SGD(lambda step: mx.where(step < 3, schedule(step), 0.005))
    assert_same(trainer.model, plainly_trained(network(), optimizer=plain, epochs=3))
    assert run.steps["learning_rate"][3:] == pytest.approx([0.005] * 6)


@both_ways
def test_a_count_makes_accumulated_batches_one_large_batch(compile):
    trainer = trainer_for(network(), objective=masked, accumulate=5, compile=compile)
    run = fit(trainer, batch_size=4, epochs=3, validation_data=(X, Y))
    expected, whole = network(), lambda *batch: masked(*batch)[0]
    losses = plain_loop(expected, objective=whole, epochs=3, batch_size=20)
    assert_same(trainer.model, expected)
    assert run.history["loss"] == pytest.approx(losses, 1e-5)
    last = whole(expected, mx.array(X), mx.array(Y)).item()
    assert run.history["val_loss"][-1] == pytest.approx(last, 1e-5)
    assert trainer.evaluate(X, Y, batch_size=3)["loss"] == pytest.approx(last, 1e-5)


def test_a_count_weights_an_epochs_mean_and_a_batch_with_none_adds_nothing():
    trainer = trainer_for(network(), optim.SGD(0.0), objective=masked, accumulate=2)
    y = np.concatenate([Y[:16], np.zeros((4, 3), np.float32)])[::-1]
    run = fit(trainer, X, y, batch_size=4)
    whole = masked(trainer.model, mx.array(X), mx.array(y.copy()))[0].item()
    assert run.history["loss"] == pytest.approx([whole], 1e-5)


@pytest.mark.parametrize(
    ("count", "message"), [(-1, "count of -1"), (mx.ones(2), "not .loss, count"), ("3", "tuple")]
)
def test_what_is_no_count_is_refused(count, message):
    trainer = trainer_for(network(), objective=lambda *batch: (mse(*batch), count))
    with pytest.raises(wb.WorkbenchError, match=message):
        fit(trainer)
    assert_same(trainer.model, network(), 0)


def test_labels_of_minus_100_are_left_out_as_in_pytorch():
    torch = pytest.importorskip("torch")
    labels = np.where(np.arange(20) % 3 == 0, -100, LABELS)
    trainer = trainer_for(
        network(), optim.SGD(0.5), "cross_entropy", metrics=["accuracy"], accumulate=3
    )
    twin = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 3))
    weights = {k.removeprefix("layers."): torch.tensor(v) for k, v in arrays(trainer.model).items()}
    twin.load_state_dict(weights)
    logits = twin(torch.tensor(X))
    (loss := torch.nn.functional.cross_entropy(logits, torch.tensor(labels))).backward()
    right = (logits.argmax(1).numpy() == labels).sum() / (labels >= 0).sum()

    run = fit(trainer, X, labels)
    assert (run.history["loss"], run.history["accuracy"]) == (
        pytest.approx([loss.item()], 1e-5),
        pytest.approx([right]),
    )
    stepped = {
        f"layers.{k}": (p - 0.5 * p.grad).detach().numpy() for k, p in twin.named_parameters()
    }
    assert_same(trainer.model, stepped)


@pytest.mark.parametrize("error", [OSError("disk"), ValueError("row"), RuntimeError("worker")])
def test_an_error_in_reading_data_reaches_the_user(error):
    class Rows:
        """An HDF5 dataset, as far as the trainer can tell."""

        shape, dtype, chunks, attrs = X.shape, X.dtype, None, None

        def __len__(self):
            return len(X)

        def __getitem__(self, rows):
            if trainer.run and trainer.run.step >= 1:
                raise error
            return X[rows]

    def batches():
        yield X, Y
        raise error

    for data in ((Rows(), Y), (batches, None)):
        trainer = trainer_for(network())
        with pytest.raises(type(error)) as caught:
            fit(trainer, *data, batch_size=4)
        assert caught.value is error and trainer.run.status == "failed"


def test_a_term_that_only_some_batches_have_is_averaged_over_those():
    def objective(model, x, y):
        return {"fit": mse(model, x, y)} | ({"rare": 0 * model(x).sum() + 3} if len(x) == 4 else {})

    run = fit(trainer_for(network(), objective=objective), validation_data=(X, Y))
    assert run.history["rare"] == run.history["val_rare"] == [3]


def test_terms_with_the_names_of_built_in_figures_are_plain_means():
    def objective(model, x, y):
        return {"rmse": mse(model, x, y), "val_loss": mx.abs(model(x)).mean()}

    trainer = trainer_for(network(), optim.SGD(0.0), objective=objective)
    run, whole = fit(trainer), objective(network(), mx.array(X), mx.array(Y))
    for name, term in whole.items():
        assert run.history[name] == pytest.approx([term.item()], 1e-5)
    with pytest.raises(wb.WorkbenchError, match=r"'val_loss'.*Rename"):
        fit(trainer, validation_data=(X, Y))


def test_a_clamp_that_never_binds_changes_nothing_in_bfloat16():
    class Clamped(nn.Linear):
        def __call__(self, x):
            self.weight = mx.clip(self.weight, -5, 5)
            return super().__call__(x)

    def train(kind):
        mx.random.seed(0)
        trainer = trainer_for(kind(4, 3), optim.Adam(1e-4), precision="bfloat16")
        fit(trainer, epochs=10)
        return trainer.model

    assert_same(train(Clamped), train(nn.Linear), 1e-6)


class Holding(nn.Module):
    """It holds one array under two names, and may add to it in place."""

    def __init__(self, array, increment):
        super().__init__()
        self._first, self._second, self.increment = array, array, increment

    def __call__(self, x):
        if self.increment:
            self._first += self.increment
        return x * self._second


@both_ways
@pytest.mark.parametrize(("by_the_step", "by_the_user"), [(0.1, 0), (0, 0.1)])
def test_an_array_changed_in_place_changes_for_all_who_hold_it(
    by_the_step, by_the_user, compile, tmp_path
):
    def build():
        def edit(event):
            if by_the_user and not isinstance(event, wb.EpochFinished):
                handle[0] += by_the_user

        handle = mx.ones(4)
        return network(Holding(handle, by_the_step)), edit

    (expected, edit), optimizer = build(), optim.SGD(0.01)
    for rows in [slice(0, 8), slice(8, 16), slice(16, 20)] * 3:
        # Passing the model as an argument would make MLX itself replace its handles.
        step = nn.value_and_grad(expected, lambda x, y: mse(expected, x, y))
        optimizer.update(expected, step(mx.array(X[rows]), mx.array(Y[rows]))[1])
        edit(None)
    resume = None
    for steps in (5, 9):
        model, edit = build()
        trainer = trainer_for(model, optim.SGD(0.01), compile=compile, runs_dir=tmp_path)
        resume = fit(trainer, steps=steps, callbacks=[edit], resume=resume).path
    assert_same(model, expected)


def test_predict_joins_what_a_dataclass_adds_after_its_fields():
    @dataclasses.dataclass
    class Output:
        logits: mx.array

        def __post_init__(self):
            self.doubled = self.logits * 2

    trainer = trainer_for(nn.Sequential(network(), Output), loss="cross_entropy")
    fit(trainer, y=LABELS)
    output = trainer.predict(X, batch_size=8)
    np.testing.assert_allclose(output.doubled, 2 * output.logits)
    labels = np.where(np.arange(20) < 7, -100, LABELS)
    expected = nn.losses.cross_entropy(mx.array(output.logits[7:]), mx.array(LABELS[7:])).mean()
    assert trainer.evaluate(X, labels, batch_size=8)["loss"] == pytest.approx(expected.item(), 1e-5)


def test_each_of_several_outputs_leaves_out_its_own_labels():
    trainer = trainer_for(nn.Sequential(network(), lambda x: (x, -x)), loss="cross_entropy")
    first, second = (np.where(np.arange(20) < count, -100, LABELS) for count in (3, 11))
    logits, labels = mx.array(trainer.predict(X)[0]), mx.array(LABELS)
    expected = sum(
        nn.losses.cross_entropy(sign * logits[count:], labels[count:]).mean().item()
        for sign, count in ((1, 3), (-1, 11))
    )
    assert trainer.evaluate(X, (first, second))["loss"] == pytest.approx(expected, 1e-5)
    with pytest.raises(wb.DataError, match="label -1 "):
        trainer.evaluate(X, (first, LABELS - 1))
