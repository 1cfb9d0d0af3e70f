"""Training loops as people write them. Nothing here knows of the workbench."""

from functools import partial

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
from mlx.utils import tree_flatten, tree_map

STEPS = 5


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.drop, self.last = nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1)

    def __call__(self, x):
        return self.last(self.drop(mx.tanh(self.first(x))))


def batches(count=STEPS):
    rows = np.random.default_rng(0).normal(size=(count, 6, 5)).astype(np.float32)
    return [(mx.array(batch[:, :4]), mx.array(batch[:, 4:])) for batch in rows]


def loss_of(model, x, y):
    return nn.losses.mse_loss(model(x), y)


def weights(model):
    return [array.tolist() for _, array in tree_flatten(model.parameters())]


def sgd():
    return optim.SGD(optim.exponential_decay(0.1, 0.5))


def step_of(model, optimizer, loss=loss_of, *, compiled=False):
    def step(x, y):
        value, gradients = nn.value_and_grad(model, loss)(model, x, y)
        optimizer.update(model, gradients)
        return value

    state = [model.state, optimizer.state, mx.random.state]
    return mx.compile(step, inputs=state, outputs=state) if compiled else step


def train(model, step, after=lambda number: None):
    losses = []
    for number, batch in enumerate(batches(), 1):
        loss = step(*batch)
        mx.eval(model.state)
        losses.append(loss.item())
        after(number)
    return weights(model), losses


# Each form gives the weights, and the loss of each step.


def eager():
    return train(model := Net(), step_of(model, sgd()))


def compiled():
    return train(model := Net(), step_of(model, sgd(), compiled=True))


def compiled_twice():
    model, optimizer = Net(), sgd()
    state = [model.state, optimizer.state, mx.random.state]
    return train(model, mx.compile(step_of(model, optimizer, compiled=True), state, state))


def loss_never_returned():
    expected = eager()[1]
    mx.random.seed(0)
    model, optimizer = Net(), sgd()
    state, step = [model.state, optimizer.state, mx.random.state], step_of(model, optimizer)

    @partial(mx.compile, inputs=state, outputs=state)
    def silent(x, y):
        step(x, y)

    for batch in batches():
        assert silent(*batch) is None
        mx.async_eval(state)
    return weights(model), expected


def summed_in_place():
    model, total, losses = Net(), None, []
    step = step_of(model, sgd())
    for batch in batches():
        loss = step(*batch)
        losses.append(loss * 1)
        if total is None:
            total = loss
        else:
            total += loss
    return weights(model), [loss.item() for loss in losses]


def by_hand():
    model, optimizer = Net(), sgd()

    def loss(parameters, x, y):
        model.update(parameters)
        return loss_of(model, x, y), x

    def step(x, y):
        (value, _), gradients = mx.value_and_grad(loss)(model.parameters(), x, y)
        optimizer.update(model=model, gradients=gradients)
        return value

    return train(model, step)


def applied_to_a_tree():
    model, optimizer = Net(), sgd()

    def step(x, y):
        value, gradients = nn.value_and_grad(model, loss_of)(model, x, y)
        model.update(optimizer.apply_gradients(gradients, model.parameters()))
        return value

    return train(model, step)


def accumulated():
    model, optimizer = Net(), sgd()
    state = [model.state, mx.random.state]
    gradient = mx.compile(partial(nn.value_and_grad(model, loss_of), model), state, state)

    def step(x, y):
        (first, some), (second, more) = gradient(x[:3], y[:3]), gradient(x[3:], y[3:])
        optimizer.update(model, tree_map(mx.add, some, more))
        return (first + second) / 2

    return train(model, step)


def in_groups():
    optimizer = optim.MultiOptimizer([sgd(), optim.Adam(0.01)], [lambda path, _: "first" in path])
    return train(model := Net(), step_of(model, optimizer))


def an_optimizer_for_each_layer():
    model, optimizers = Net(), {"first": sgd(), "last": optim.Adam(0.01)}

    def step(x, y):
        value, gradients = nn.value_and_grad(model, loss_of)(model, x, y)
        for name, optimizer in optimizers.items():
            optimizer.update(model[name], gradients[name])
        return value

    return train(model, step)


def with_inner_gradients():
    def loss(model, x, y):
        slopes = mx.vmap(mx.value_and_grad(lambda row: mx.tanh(row).sum()))(x)[1]
        inner = nn.value_and_grad(model, loss_of)(model, x, y)[0]
        return inner + loss_of(model, slopes, y)

    return train(model := Net(), step_of(model, sgd(), loss))


def validated_between_steps():
    def validate(_):
        model.eval()
        model(mx.ones((9, 4))).sum().item()
        nn.value_and_grad(model, loss_of)(model, mx.ones((9, 4)), mx.ones((9, 1)))[0].item()
        model.train()

    return train(model := Net(), step_of(model, sgd()), validate)


def with_functions_on_its_class():
    class Bound(Net):
        squash, double = mx.tanh, mx.compile(lambda x: x + x)
        slope = mx.grad(lambda x: mx.sum(x * x))

        def __call__(self, x):
            return super().__call__(self.slope(self.double(self.squash(x))))

    return train(model := Bound(), step_of(model, sgd()))


FORMS = [
    *(eager, compiled, compiled_twice, loss_never_returned, summed_in_place, by_hand),
    *(applied_to_a_tree, accumulated, in_groups, an_optimizer_for_each_layer),
    *(with_inner_gradients, validated_between_steps, with_functions_on_its_class),
]
