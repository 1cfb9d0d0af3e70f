"""Small models with one fault each, and the layer that the diagnosis must name."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np

import workbench as wb

CODES = (
    *("exploding", "vanishing", "dead-relu", "saturated"),
    *("large-updates", "small-updates", "unscaled-input", "near-overflow"),
)
CLASSES, ROWS, WIDTH, LATER = 4, 256, 32, 20
RATES = {"adam": 1e-3, "sgd": 0.05}
ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "sigmoid": nn.Sigmoid}


class FunctionalCNN(nn.Module):
    """Its activation is a function, and so is in no layer."""

    def __init__(self, activation: str, has_norms: bool):
        super().__init__()
        self.activation = getattr(nn, activation)
        self.convs = [nn.Conv2d(inputs, 8, 3, padding=1) for inputs in (1, 8, 8)]
        self.norms = [nn.BatchNorm(8) for _ in self.convs if has_norms]
        self.head = nn.Linear(8 * 36, CLASSES)

    def __call__(self, x: mx.array) -> mx.array:
        for n, conv in enumerate(self.convs):
            x = self.activation(self.norms[n](conv(x)) if self.norms else conv(x))
        return self.head(x.flatten(1))


class Block(nn.Module):
    def __init__(self, activation: str):
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.activation = ACTIVATIONS[activation]()

    def __call__(self, x: mx.array) -> mx.array:
        q, k, v = mx.split(self.qkv(self.norm1(x)), 3, axis=-1)
        mask = nn.MultiHeadAttention.create_additive_causal_mask(x.shape[1], x.dtype)
        x = x + self.out(mx.softmax(q @ k.swapaxes(1, 2) / WIDTH**0.5 + mask, axis=-1) @ v)
        return x + self.down(self.activation(self.up(self.norm2(x))))


class Transformer(nn.Module):
    def __init__(self, activation: str = "relu", by_hand: bool = False):
        super().__init__()
        self.tokens, self.by_hand = nn.Embedding(16, WIDTH), by_hand
        if by_hand:
            self.body = nn.Sequential(*(Block(activation) for _ in range(3)), nn.RMSNorm(WIDTH))
        else:
            self.body = nn.TransformerEncoder(3, WIDTH, 2, 64, activation=getattr(nn, activation))
        self.head = nn.Linear(WIDTH, 16)

    def __call__(self, tokens: mx.array) -> mx.array:
        x = self.tokens(tokens)
        return self.head(self.body(x) if self.by_hand else self.body(x, "causal"))


def mlp(*widths: int, activation: Callable[[], nn.Module] = nn.ReLU) -> nn.Module:
    pairs = itertools.pairwise(widths)
    return nn.Sequential(*[f for pair in pairs for f in (nn.Linear(*pair), activation())][:-1])


def build(name: str, activation: str = "relu") -> nn.Module:
    layer = ACTIVATIONS[activation]
    if name == "mlp":
        return mlp(8, WIDTH, WIDTH, WIDTH, CLASSES, activation=layer)
    if name == "deep":
        return mlp(8, *[2 * WIDTH] * 30, CLASSES)
    if name == "cnn":
        convs = [f for n in (1, 8, 8) for f in (nn.Conv2d(n, 8, 3, padding=1), layer())]
        return nn.Sequential(*convs, lambda x: x.flatten(1), nn.Linear(8 * 36, CLASSES))
    if name in ("functional", "batchnorm"):
        return FunctionalCNN(activation, has_norms=name == "batchnorm")
    return Transformer(activation, by_hand=name == "blocks")


# The first, the middle and the last of the layers that feed an activation.
HIDDEN = {
    "mlp": ["layers.0", "layers.2", "layers.4"],
    "cnn": ["layers.0", "layers.2", "layers.4"],
    "functional": [f"convs.{n}" for n in range(3)],
    "batchnorm": [f"convs.{n}" for n in range(3)],
    "encoder": [f"body.layers.{n}.linear1" for n in range(3)],
    "blocks": [f"body.layers.{n}.up" for n in range(3)],
}
HEADS = dict.fromkeys(HIDDEN, "head") | {"mlp": "layers.6", "cnn": "layers.7"}
TRANSFORMERS = ("encoder", "blocks")


def data_for(name: str) -> tuple[np.ndarray, np.ndarray]:
    """Data that can be learned: tokens that count up, or a noisy pattern for each class."""
    random = np.random.default_rng(0)
    if name in TRANSFORMERS:
        tokens = (random.integers(16, size=(ROWS, 1)) + np.arange(9)) % 16
        return tokens[:, :-1], tokens[:, 1:]
    labels = random.integers(CLASSES, size=ROWS)
    if name in ("mlp", "deep"):
        x = 0.7 * (random.normal(size=(CLASSES, 8))[labels] + random.normal(size=(ROWS, 8)))
    else:
        x = (random.random((CLASSES, 6, 6, 1))[labels] + random.random((ROWS, 6, 6, 1))) / 2
    return x.astype(np.float32), labels


def layer_at(model: nn.Module, path: str) -> Any:
    return dict(model.named_modules())[path]


def scale_weights(factor: float) -> Callable[[nn.Module], None]:
    def change(layer: nn.Module) -> None:
        for part in layer.modules():
            if "weight" in part:
                part.weight = (part.weight.astype(mx.float32) * factor).astype(part.weight.dtype)

    return change


def scale_output(factor: float) -> Callable[[nn.Module], None]:
    def change(layer: nn.Module) -> None:
        kind: Any = type(layer)
        members = {"__call__": lambda self, x: kind.__call__(self, x) * factor}
        layer.__class__ = type(kind.__name__, (kind,), members)

    return change


def set_bias(value: float) -> Callable[[nn.Module], None]:
    return lambda layer: layer.update({"bias": mx.full(layer.bias.shape, float(value))})


@dataclass(frozen=True)
class Case:
    """A model, what is done to it, and the finding that this must give.

    Attributes:
        change: It is given the layer at `target`, which is by default the one to be named.
        after: The step after which the change or the rate comes.
        rate: Of the whole model, or of the layer to be named if `is_own_rate`.
    """

    title: str
    model: str
    code: str = ""
    layer: str = ""
    change: Callable[[nn.Module], None] | None = None
    target: str | None = None
    after: int = 0
    rate: float | None = None
    is_own_rate: bool = False
    inputs: Callable[[np.ndarray], np.ndarray] = np.asarray
    activation: str = "relu"
    optimizer: str = "adam"
    loss: str = "cross_entropy"
    is_half: bool = False
    steps: int = 20

    def __str__(self) -> str:
        return f"{self.title} in {self.model} at {self.layer}, {self.optimizer}"

    def trainer(self, seed: int = 0, **options: Any) -> wb.Trainer:
        mx.random.seed(seed)
        kind = {"adam": optim.Adam, "sgd": optim.SGD}[self.optimizer]
        optimizer = kind(RATES[self.optimizer])
        if self.is_own_rate:
            outside = [lambda path, _: not path.startswith(f"{self.layer}.")]
            optimizer = optim.MultiOptimizer([optimizer, kind(self.rate)], outside)
        options = {"runs_dir": None} | options
        model = build(self.model, self.activation)
        if self.is_half:  # Adam's usual epsilon would be rounded to zero.
            model.set_dtype(mx.float16)
            optimizer = optim.SGD(1e-5)
        return wb.Trainer(model, optimizer, self.loss, seed=seed, **options)

    def plant(self, trainer: wb.Trainer) -> None:
        if self.change:
            self.change(layer_at(trainer.model, self.layer if self.target is None else self.target))
        if self.rate is not None and not self.is_own_rate:
            trainer.optimizer.learning_rate = self.rate

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        x, y = data_for(self.model)
        x = x.astype(np.float16) if self.is_half and x.dtype == np.float32 else x
        return self.inputs(x), np.eye(y.max() + 1, dtype=np.float32)[y] if self.loss == "mse" else y

    def fit(self, trainer: wb.Trainer, events: dict[int, Callable[..., None]]) -> wb.Run:
        """Train, and give the trainer to each of `events` after its step."""

        def act(event: object) -> None:
            if isinstance(event, wb.StepFinished) and event.step in events:
                events[event.step](trainer)

        if 0 in events:
            events[0](trainer)
        options = {"callbacks": [act] * any(events), "batch_size": 16, "verbose": False}
        with suppress(wb.NonFiniteError):
            trainer.fit(*self.data(), steps=self.after + self.steps, **options)
        return trainer.run

    def run(self, **options: Any) -> wb.Run:
        return self.fit(self.trainer(**options), {self.after: self.plant})


def alarms(run: wb.Run) -> list[tuple[str, str]]:
    return [(finding.code, finding.layer) for finding in run.findings if finding.code in CODES]


def _of_weights(model: str) -> Iterator[Case]:
    hidden, is_text = HIDDEN[model], model in TRANSFORMERS
    first = "tokens" if is_text else hidden[0]
    for layer, factor in zip([*hidden, HEADS[model]], (100, 30, 1000, 300), strict=True):
        yield Case(f"weights x{factor}", model, "exploding", layer, scale_weights(factor))
    middle = Case("", model, "exploding", hidden[1])
    yield replace(middle, title="output x300", change=scale_output(300))
    yield replace(middle, title="output x300, mse", change=scale_output(300), loss="mse")
    yield replace(middle, title="weights x300, mse", change=scale_weights(300), loss="mse")
    yield replace(middle, title="weights x300 later", change=scale_weights(300), after=LATER)
    yield replace(
        middle, title="weights x300 later, mse", change=scale_weights(300), after=LATER, loss="mse"
    )
    for layer, factor in zip(hidden, (1e-3, 1e-4, 1e-3), strict=True):
        yield Case(f"weights x{factor}", model, "vanishing", layer, scale_weights(factor))
    if is_text:
        yield Case("tiny embedding", model, "vanishing", first, scale_weights(1e-6))
        yield Case("huge embedding", model, "exploding", first, scale_weights(1000))
    elif model != "batchnorm":
        yield Case("all weights x0.01", model, "vanishing", first, scale_weights(0.01), "")
        yield Case("all weights x20", model, "exploding", first, scale_weights(20), "")
    half = replace(middle, title="float16", code="near-overflow", is_half=True)
    yield replace(
        half, change=scale_weights({"mlp": 5e4, "cnn": 2e5, "functional": 2e5}.get(model, 2e4))
    )


def _of_activations(model: str) -> Iterator[Case]:
    feeders = [path.replace("convs", "norms") for path in HIDDEN[model]]
    feeders = feeders if model == "batchnorm" else HIDDEN[model]
    for layer, bias in zip(feeders, (-100, -5, -20), strict=True):
        yield Case(f"bias {bias}", model, "dead-relu", layer, set_bias(bias))
    yield Case("bias -100 later", model, "dead-relu", feeders[1], set_bias(-100), after=LATER)
    for layer, activation in zip(feeders, ("tanh", "sigmoid", "tanh"), strict=True):
        case = Case(f"{activation} x100", model, "saturated", layer, scale_weights(100))
        yield replace(case, activation=activation)
    case = Case("tanh, bias 10", model, "saturated", feeders[1], set_bias(10))
    yield replace(case, activation="tanh")


def _of_rates(model: str, optimizer: str) -> Iterator[Case]:
    """A rate for the whole model may be put down to any layer."""
    large = Case("", model, "large-updates")
    for rate in {"adam": (1.0, 10.0), "sgd": (100.0,)}[optimizer]:
        yield replace(large, title=f"rate {rate:g}", rate=rate)
    yield replace(large, title="rate raised", rate=rate, after=LATER)
    small = Case("", model, "small-updates", steps=30)
    for low in {"adam": (1e-7, 1e-10), "sgd": (1e-6, 1e-7)}[optimizer]:
        yield replace(small, title=f"rate {low:g}", rate=low)
    if model not in ("mlp", "cnn"):  # MultiOptimizer cannot split a list that has activations.
        own = {"layer": HIDDEN[model][1], "is_own_rate": True}
        yield replace(large, title="own rate large", rate={"adam": 1, "sgd": 1e3}[optimizer], **own)
        yield replace(small, title="own rate 1e-8", rate=1e-8, **own)


def _of_inputs(model: str) -> Iterator[Case]:
    case = Case("", model, "unscaled-input", HIDDEN[model][0])
    if model == "mlp":
        column = np.float32([1, 1, 5e4, 1, 1, 1, 1, 1])
        yield replace(case, title="one huge column", inputs=lambda x: x * column)
        yield replace(
            case, title="bytes", inputs=lambda x: (40 * x + 128).clip(0, 255).astype("u1")
        )
    elif model in ("cnn", "functional"):  # A BatchNorm takes any scale.
        yield replace(case, title="pixels to 255", inputs=lambda x: x * 255)


def cases() -> Iterator[Case]:
    yield Case("all weights x3", "deep", "exploding", "", scale_weights(3), steps=10)
    yield Case("thirty layers", "deep", "vanishing", steps=10)
    for model, optimizer in [
        *(("mlp", "adam"), ("mlp", "sgd"), ("cnn", "adam"), ("functional", "sgd")),
        *(("batchnorm", "adam"), ("encoder", "adam"), ("blocks", "sgd")),
    ]:
        groups = _of_weights(model), _of_activations(model), _of_inputs(model)
        for case in itertools.chain(*groups, _of_rates(model, optimizer)):
            yield replace(case, optimizer=optimizer)
