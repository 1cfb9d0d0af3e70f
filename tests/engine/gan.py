"""A small GAN, and the hand-written alternating loop that phases are compared with."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

from tests.engine.plain import X, trainer_for


class Gan(nn.Module):
    def __init__(self):
        super().__init__()
        mx.random.seed(1)
        self.generator = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 4))
        self.critic = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.2), nn.ReLU(), nn.Linear(4, 1))

    def fakes(self, count):
        return self.generator(mx.random.normal((count, 2)))


def critic(model, real):
    scores = model.critic(real)
    terms = {
        "real": nn.softplus(-scores),
        "fake": nn.softplus(model.critic(model.fakes(len(real)))),
    }
    return terms, {"score": scores}


def generator(model, real):
    return nn.softplus(-model.critic(model.fakes(len(real)))).mean()


OBJECTIVES = {"critic": critic, "generator": generator}


def optimizers():
    decay = optim.linear_schedule(0.1, 0.01, 10)
    return {"critic": optim.Adam(0.02), "generator": optim.SGD(decay, momentum=0.5)}


def gan_trainer(model=None, **options):
    options = {"objective": OBJECTIVES} | options
    return trainer_for(model or Gan(), options.pop("optimizer", None) or optimizers(), **options)


def total(result):
    terms = result[0] if isinstance(result, tuple) else {"": result}
    return sum(term.mean() for term in terms.values())


def alternating_loop(order=tuple(OBJECTIVES), epochs=1, accumulate=1, clip_norm=None):
    """Gives the model, and the losses of each phase."""
    model, own, losses = Gan(), optimizers(), {name: [] for name in order}
    mx.random.seed(7)
    batches = [mx.array(X[start : start + 8]) for start in range(0, len(X), 8)]
    groups = [batches[n : n + accumulate] for n in range(0, len(batches), accumulate)]
    with mx.stream(mx.cpu):
        for group in groups * epochs:
            for name in order:

                def loss_of(name=name, group=group):
                    each = (len(real) * total(OBJECTIVES[name](model, real)) for real in group)
                    return sum(each) / sum(map(len, group))

                loss, gradients = nn.value_and_grad(model[name], loss_of)()
                if clip_norm:
                    gradients = optim.clip_grad_norm(gradients, clip_norm)[0]
                own[name].update(model[name], gradients)
                losses[name].append(loss.item())
            mx.eval(model.parameters())
    return model, losses
