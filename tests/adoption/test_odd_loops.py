"""Loops in which it is easy to credit a loss, a stop or a toggle to the wrong thing."""

import pickle

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest

from tests.adoption import scripts
from tests.adoption.scripts import Net, batches, loss_of, sgd, step_of, train, weights
from workbench.engine.backend.lookout import lookout
from workbench.records.job.orders import Orders, Position, Window
from workbench.records.run import record_of


def impure():
    """Compiled, it keeps its first `scale` and its first mask."""
    model, optimizer, scale = Net(), sgd(), [1.0]
    step = step_of(model, optimizer, lambda *args: scale[0] * loss_of(*args))
    step = mx.compile(step, state := [model.state, optimizer.state], state)
    return train(model, step, lambda _: scale.insert(0, scale[0] / 2))


@pytest.mark.parametrize("form", [scripts.eager, scripts.compiled, scripts.compiled_twice, impure])
def test_a_search_for_a_crash_changes_nothing(form, adopted, monkeypatch):
    expected = form()
    mx.random.seed(0)
    monkeypatch.setattr(lookout, "orders", Orders(window=Window(Position(), 2)))
    with adopted:
        assert form() == expected


def test_two_models_that_are_updated_as_trees(adopted, stored):
    pairs, losses = [(Net(), optim.SGD(rate)) for rate in (0.25, 0.125)], []
    with adopted:
        for batch in batches():
            taken = [nn.value_and_grad(model, loss_of)(model, *batch) for model, _ in pairs]
            for (model, optimizer), (loss, gradients) in zip(pairs, taken, strict=True):
                model.update(optimizer.apply_gradients(gradients, model.trainable_parameters()))
                losses.append(loss.item())
    assert [run.steps["loss"].tolist() for run in stored()] == [losses[::2], losses[1::2]]
    assert [run.steps["learning_rate"][0] for run in stored()] == [0.25, 0.125]


@pytest.mark.parametrize(("factor", "clips"), [(3.0, False), (float("nan"), True)])
def test_a_gradient_that_is_thrown_away(factor, clips, adopted, stored):
    model, optimizer, losses = Net(), sgd(), []
    with adopted:
        for x, y in batches():
            nn.value_and_grad(model, loss_of)(model, x, y * factor)
            loss, gradients = nn.value_and_grad(model, loss_of)(model, x, y)
            optimizer.update(model, optim.clip_grad_norm(gradients, 1)[0] if clips else gradients)
            losses.append(loss.item())
    (run,) = stored()
    assert run.steps["loss"].tolist() == losses and not run.findings


def test_a_wrapper_that_is_made_anew_at_each_step(adopted, stored):
    model, optimizer = Net(), sgd()
    with adopted:
        train(model, lambda *batch: step_of(nn.Sequential(model), optimizer)(*batch))
    assert [run.step for run in stored()] == [scripts.STEPS]


def test_curves_that_lack_or_mix_losses_say_so(adopted, stored):
    model, other = Net(), Net()
    with adopted:
        steps = [step_of(model, sgd()), step_of(model, sgd())]
        train(model, lambda *batch: sum(step(*batch) for step in steps))
        sgd().update(other, other.parameters())
    assert [[f.code for f in run.findings] for run in stored()] == [["mixed-curves"], ["no-loss"]]


def test_stop_waits_while_other_weights_are_swapped_in(adopted, stored):
    def validate(step):
        if step == 2:
            stored()[0].stop()
        kept[:] = model.parameters(), weights(model)
        model.update(Net().parameters())
        mx.compile(lambda x: x + 1)(mx.array(0))
        model.update(kept[0])

    model, kept = Net(), []
    with pytest.raises(SystemExit), adopted:
        train(model, step_of(model, sgd()), validate)
    assert weights(Net().load_weights(str(stored()[0].path / "weights.safetensors"))) == kept[1]


def test_a_rule_covers_a_bound_method_and_a_layer_that_is_replaced(host_gpu, adopted, stored):
    class WithLoss(Net):
        def loss(self, x, y):
            return mx.sin(loss_of(self, x, y))

    model, optimizer = WithLoss(), sgd()
    with adopted:
        gradient = nn.value_and_grad(model, model.loss)
        for step, batch in enumerate(batches()):
            if step == 1:
                stored()[0].place("", "cpu"), stored()[0].place("last", "gpu")
            if step == 3:
                mx.eval((layer := nn.Linear(8, 1)).parameters())
                model.last = layer
            host_gpu.launches()
            optimizer.update(model, gradient(*batch)[1])
            mx.eval(model.parameters())
        launches = host_gpu.launches()
    assert (launches["AddMM"], launches["Cos"]) == (1, 0)
    assert record_of(stored()[0]).step == scripts.STEPS


def test_what_mlx_cannot_pickle_still_cannot_be(adopted):
    with adopted:
        for transform in mx.compile, mx.vmap, mx.grad:
            with pytest.raises(TypeError, match="cannot pickle"):
                pickle.dumps(transform(mx.sin))
