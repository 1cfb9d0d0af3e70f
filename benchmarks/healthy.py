"""Models that train as they should, however odd they look. None may raise an alarm."""

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np

import workbench as wb
from benchmarks.planted import (
    CLASSES,
    ROWS,
    Transformer,
    alarms,
    build,
    data_for,
    mlp,
    scale_weights,
)

TABLE, LABELS = data_for("mlp")
IMAGES, TEXT = data_for("cnn"), data_for("encoder")
PIXELS = 255 * IMAGES[0].reshape(ROWS, -1)
CENTRED = (PIXELS - PIXELS.mean(0)) / PIXELS.std(0)
PRICES = 2e5 + 5e4 * TABLE[:, :1]
_random = np.random.default_rng(0)
POINTS = _random.uniform(-1, 1, (ROWS, 2)).astype(np.float32)
WAVES = np.sin(np.arange(12) / 2 + 6 * _random.random((ROWS, 1)), dtype=np.float32)[..., None]


def train(
    model: nn.Module,
    data: tuple[Any, ...] = (TABLE, LABELS),
    optimizer: optim.Optimizer | None = None,
    *,
    steps: int,
    batch_size: int = 16,
    again: int = 0,
    **options: Any,
) -> wb.Run:
    """Gives the run, or if that is silent and `again` is not 0, a second one of so many steps."""
    options = ({} if "objective" in options else {"loss": "cross_entropy"}) | options
    trainer = wb.Trainer(model, optimizer or optim.Adam(1e-3), runs_dir=None, seed=0, **options)
    fit = functools.partial(trainer.fit, *data, batch_size=batch_size, verbose=False)
    run = fit(steps=steps)
    return fit(steps=again) if again and not alarms(run) else run


def initialised(model: nn.Module, std: float) -> nn.Module:
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Embedding | nn.Conv2d):
            layer.weight = std * mx.random.normal(layer.weight.shape)
            if "bias" in layer:
                layer.bias = mx.zeros_like(layer.bias)
    return model


class Autoencoder(nn.Module):
    """Takes and gives pixels from 0 to 255."""

    def __init__(self):
        super().__init__()
        self.body = mlp(36, 32, 4, 32, 36)

    def __call__(self, pixels: mx.array) -> mx.array:
        return 255 * mx.sigmoid(self.body(pixels / 255))


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = mlp(36, 32, 8), mlp(4, 32, 36)

    def loss(self, pixels: mx.array) -> mx.array:
        mean, log_variance = mx.split(self.encoder(pixels), 2, axis=1)
        codes = mean + mx.exp(log_variance / 2) * mx.random.normal(mean.shape)
        misfit = nn.losses.binary_cross_entropy(self.decoder(codes), pixels) * 36
        return misfit + (mean.square() + mx.exp(log_variance) - log_variance - 1).sum(1).mean() / 2


class SummedLoss(nn.Module):
    """It gives its own loss, as a sum over the batch and the pixels."""

    def __init__(self):
        super().__init__()
        self.body = mlp(36, 32, 36)

    def __call__(self, pixels: mx.array) -> mx.array:
        return nn.losses.binary_cross_entropy(self.body(pixels), pixels, reduction="sum")


class Contrastive(nn.Module):
    """Gives a hundred times the cosines between two views of each row, as CLIP does."""

    def __init__(self):
        super().__init__()
        self.tower = nn.Sequential(mlp(8, 64, 256), Unit())

    def __call__(self, x: mx.array) -> mx.array:
        return 100 * self.tower(x) @ self.tower(x + 0.1 * mx.random.normal(x.shape)).T

    def loss(self, x: mx.array) -> mx.array:
        return nn.losses.cross_entropy(self(x), mx.arange(len(x)), reduction="mean")


class Unit(nn.Module):
    def __call__(self, x: mx.array) -> mx.array:
        return x / mx.linalg.norm(x, axis=-1, keepdims=True)


class Recurrent(nn.Module):
    def __init__(self, kind: Callable[..., nn.Module]):
        super().__init__()
        self.cell, self.head = kind(1, 16), nn.Linear(16, 1)

    def __call__(self, x: mx.array) -> mx.array:
        states = self.cell(x)
        return self.head(states[0] if isinstance(states, tuple) else states)


class Denoiser(nn.Module):
    """Takes a time from 0 to 1,000, and its last layer starts at zero."""

    def __init__(self):
        super().__init__()
        self.time = nn.Sequential(nn.SinusoidalPositionalEncoding(16), mlp(16, 32, 32))
        self.first, self.body = nn.Linear(2, 32), mlp(32, 32, 2, activation=nn.SiLU)
        scale_weights(0)(self.body.layers[-1])

    def __call__(self, x: mx.array, time: mx.array) -> mx.array:
        return self.body(self.first(x) + self.time(time))

    def loss(self, x: mx.array) -> mx.array:
        time, noise = mx.random.uniform(0, 1000, (len(x),)), mx.random.normal(x.shape)
        angle = time[:, None] * (math.pi / 2000)
        return nn.losses.mse_loss(self(x * mx.cos(angle) + noise * mx.sin(angle), time), noise)


def siren() -> nn.Module:
    model = mlp(2, 64, 64, 64, 1, activation=lambda: lambda x: mx.sin(30 * x))
    for n, layer in enumerate(model.layers[::2]):
        bound = math.sqrt(6 / 64) / 30 if n else 1 / 2
        layer.weight = mx.random.uniform(-bound, bound, layer.weight.shape)
    return model


class Branch(nn.Module):
    """A residual block whose branch starts at `start` of its size, by a vector or its weights."""

    def __init__(self, start: float, is_vector: bool):
        super().__init__()
        self.norm, self.body = nn.LayerNorm(32), mlp(32, 64, 32)
        self.scale = mx.full((32,), start if is_vector else 1.0)
        scale_weights(1 if is_vector else start)(self.body.layers[-1])

    def __call__(self, x: mx.array) -> mx.array:
        return x + self.scale * self.body(self.norm(x))


def residual(start: float, is_vector: bool) -> nn.Module:
    blocks = (Branch(start, is_vector) for _ in range(3))
    return nn.Sequential(nn.Linear(8, 32), *blocks, nn.Linear(32, CLASSES))


class Excited(nn.Module):
    """Squeeze and excitation, whose pooled input hardly differs between samples."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm(16)
        self.gate, self.head = mlp(16, 2, 16), nn.Linear(16, CLASSES)

    def __call__(self, x: mx.array) -> mx.array:
        x = nn.relu(self.norm(self.conv(x)))
        return self.head((x * mx.sigmoid(self.gate(x.mean((1, 2), keepdims=True)))).mean((1, 2)))


class Pixels(nn.Module):
    """It scales its own input, and has weights beside those of its layers."""

    def __init__(self):
        super().__init__()
        self.first, self.positions = mx.random.normal((36, 32)) / 6, mx.zeros((1, 32))
        self.rest = mlp(32, 32, CLASSES)

    def __call__(self, pixels: mx.array) -> mx.array:
        return self.rest(nn.relu((pixels / 255) @ self.first + self.positions))


class Cosines(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = mx.random.normal((CLASSES, 400))

    def __call__(self, x: mx.array) -> mx.array:
        return 64 * (Unit()(x) @ Unit()(self.weight).T)


class Fourier(nn.Module):
    def __init__(self):
        super().__init__()
        self.waves, self.rest = initialised(nn.Linear(2, 16), 20).freeze(), mlp(32, 32, 1)

    def __call__(self, x: mx.array) -> mx.array:
        angles = self.waves(x)
        return self.rest(mx.concatenate([mx.sin(angles), mx.cos(angles)], axis=1))


def grid() -> nn.Module:
    """A table that starts at 1e-4, as the hash grids of Instant NGP do."""
    cell = nn.Sequential(lambda x: (16 * x[:, 0] + 16).astype(mx.int32), nn.Embedding(32, 8))
    return nn.Sequential(initialised(cell, 6e-5), mlp(8, 32, 32, 1))


def masked() -> nn.Module:
    """Four fifths of its answers are ruled out."""
    return nn.Sequential(mlp(8, 32, 20), lambda x: mx.where(mx.arange(20) < CLASSES, x, -1e9))


def hollow() -> nn.Module:
    model = build("mlp", "tanh")
    scale_weights(0)(model.layers[2])
    return model


def switches() -> nn.Module:
    """It has been trained until most of its tanh units are saturated."""
    model = mlp(36, 32, CLASSES, activation=nn.Tanh)
    train(model, (CENTRED, IMAGES[1]), optim.Adam(0.15), steps=40, compile=False, stats_every=0)
    return model


def normalised() -> nn.Module:
    """Nothing holds back the growth of weights that a BatchNorm follows."""
    blocks = [f for n in (8, 32, 32) for f in (nn.Linear(n, 32), nn.BatchNorm(32), nn.ReLU())]
    return nn.Sequential(*blocks, nn.Linear(32, CLASSES))


def halved() -> nn.Module:
    model = build("blocks")
    model.set_dtype(mx.float16)
    return model


def hinge(model: nn.Module, x: mx.array, y: mx.array) -> mx.array:
    return nn.losses.hinge_loss(model(x)[:, 0], 2.0 * (y % 2) - 1, reduction="mean")


def oddities(steps: int) -> dict[str, Callable[..., wb.Run]]:
    """By name, a function that trains for `steps`. It passes its options to the trainer."""
    cases: dict[str, Callable[..., wb.Run]] = {}

    def add(name: str, make: Callable[[], nn.Module], *data: Any, **settings: Any) -> None:
        rate, kind = settings.pop("rate", 1e-3), settings.pop("kind", optim.Adam)

        def run(seed: int = 0, **options: Any) -> wb.Run:
            mx.random.seed(seed)
            arrays = data or (TABLE, LABELS)
            return train(make(), arrays, kind(rate), **({"steps": steps} | settings | options))

        cases[name] = run

    def plain() -> nn.Module:
        return build("mlp")

    for rate in (1e-2, 1e-1):
        add(
            f"large targets at {rate}",
            lambda: mlp(8, 32, 32, 1),
            TABLE,
            PRICES,
            loss="mse",
            rate=rate,
        )
    add("a linear model", lambda: mlp(8, 1), TABLE, PRICES, loss="mse", rate=0.1, kind=optim.SGD)
    add("an autoencoder of pixels", Autoencoder, PIXELS, PIXELS, loss="mse")
    raw = PIXELS.astype(np.uint8)
    add(
        "an autoencoder of bytes",
        Autoencoder,
        raw,
        objective=lambda m, x: (m(x) - x).square().mean(),
    )
    add(
        "an answer that is scaled to whole numbers",
        lambda: nn.Sequential(mlp(8, 32, 1), lambda x: 5e4 * x + 2e5),
        *(TABLE, PRICES.astype(np.int32)),
        loss="mse",
    )
    add("a model that scales its pixels", Pixels, PIXELS, LABELS)
    add("decibels before a BatchNorm", normalised, 20 * TABLE - 50, LABELS)
    add("cosines", lambda: nn.Sequential(mlp(8, 32, 400), Cosines()))
    add("a temperature", lambda: nn.Sequential(mlp(8, 32, CLASSES), Unit(), lambda x: 100 * x))
    add(
        "pixels that the loss scales back",
        *(Autoencoder, PIXELS, PIXELS / 255),
        loss=lambda answer, y: (answer / 255 - y).square().mean(),
    )
    add("Fourier features", Fourier, POINTS, np.sin(9 * POINTS[:, :1]), loss="mse")
    add("a hash grid", grid, POINTS, np.sin(9 * POINTS[:, :1]), loss="mse", rate=1e-2)
    add("masked actions", masked)
    add("a hidden layer that starts at zero", hollow, rate=0.01, kind=optim.SGD)
    add("a start at 0.01", lambda: initialised(mlp(8, 64, 64, 64, CLASSES), 0.01), rate=3e-3)
    add("trained switches", switches, CENTRED, IMAGES[1])
    add("a VAE", VAE, PIXELS / 255, objective=VAE.loss)
    for kind in (nn.RNN, nn.GRU, nn.LSTM):
        make = functools.partial(Recurrent, kind)
        add(f"an {kind.__name__}", make, WAVES[:, :-1], WAVES[:, 1:], loss="mse", rate=1e-2)
    add("a summed loss", SummedLoss, PIXELS / 255, objective=lambda model, x: model(x))
    add("contrastive", Contrastive, TABLE, objective=Contrastive.loss)
    add("diffusion", Denoiser, POINTS, objective=Denoiser.loss)
    add("SIREN", siren, POINTS, np.sin(9 * POINTS[:, :1]), loss="mse", rate=1e-4)
    add("LayerScale", lambda: residual(1e-6, is_vector=True))
    add("branches that start at zero", lambda: residual(0, is_vector=False))
    add("branches that start small", lambda: residual(1e-3, is_vector=False))
    add("squeeze and excitation", Excited, *IMAGES, rate=1e-2)
    add("GPT's start", lambda: initialised(Transformer("gelu"), 0.02), *TEXT)
    add("GPT's start in an MLP", lambda: initialised(mlp(8, 128, 128, 128, CLASSES), 0.02))
    add("DCGAN's start", lambda: initialised(build("batchnorm"), 0.02), *IMAGES)
    add("ten ReLU layers", lambda: mlp(8, *[32] * 9, CLASSES))
    add("four sigmoid layers", lambda: mlp(8, *[32] * 3, CLASSES, activation=nn.Sigmoid), rate=3e-3)
    add("batches of one", plain, batch_size=1, rate=1e-2)
    add("batches of one, SGD", plain, batch_size=1, rate=0.05, kind=optim.SGD)
    for name in ("mlp", "cnn", "batchnorm", "encoder"):
        for activation in ("relu", "tanh"):
            if (name, activation) == ("cnn", "relu"):
                continue  # This rate really kills its last ReLU, and its loss stays at chance.
            make = functools.partial(build, name, activation)
            x, y = data_for(name)
            add(
                f"{name} with {activation} at 0.01",
                make,
                4 * x - 2 if x.ndim == 4 else x,
                y,
                rate=1e-2,
            )
    add("a wide MLP at 0.01", lambda: mlp(8, 512, 512, CLASSES), rate=1e-2)
    add("labels that are noise", plain, TABLE, LABELS[::-1].copy(), rate=3e-3)
    add("long training at 0.03", normalised, rate=3e-2, steps=20 * steps)
    add("long training at 0.01", plain, rate=1e-2, steps=20 * steps)
    add("decay to zero", plain, rate=optim.cosine_decay(1e-2, steps * 3 // 4))
    add("a long warm-up", plain, rate=optim.linear_schedule(0, 1e-5, 10_000))
    add("fine-tuning at 1e-6", Transformer, *TEXT, rate=1e-6)
    add("a hinge loss", lambda: mlp(8, 32, 32, 1), objective=hinge, rate=1e-2)
    add("weight decay", plain, rate=1e-2, kind=functools.partial(optim.AdamW, weight_decay=1.0))
    add("momentum", plain, rate=0.1, kind=functools.partial(optim.SGD, momentum=0.9))
    for kind in (optim.Lion, optim.RMSprop, optim.Adagrad, optim.Muon):
        add(kind.__name__, plain, kind=kind)
    add("float16", halved, *TEXT, rate=0.05, kind=optim.SGD)
    add("bfloat16", lambda: build("encoder"), *TEXT, precision="bfloat16")
    return cases


_SIZES = {
    **dict.fromkeys(("hidden_size", "n_embd", "d_model"), 64),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "num_key_value_heads"), 2),
    **dict.fromkeys(("num_attention_heads", "n_head", "num_local_experts", "num_experts"), 4),
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size", "n_inner", "vocab_size"), 128),
    **dict.fromkeys(("max_position_embeddings", "n_ctx", "n_positions"), 64),
    **dict.fromkeys(("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon"), 1e-5),
    **{"head_dim": 16, "rope_theta": 1e4, "tie_word_embeddings": True, "num_experts_per_tok": 2},
}
ARCHITECTURES: dict[str, dict[str, Any]] = {
    **{name: {} for name in ("llama", "qwen2", "qwen3", "gemma", "gemma2", "phi")},
    **{name: {} for name in ("phi3", "starcoder2", "cohere", "olmo2", "gpt_bigcode")},
    "gemma3_text": {"sliding_window_pattern": 2},
    "mixtral": {},
    "gpt2": {"num_key_value_heads": 4},
    "gpt_neox": {"rotary_emb_base": 10_000, "rotary_pct": 0.25, "num_key_value_heads": 4},
    "stablelm": {"use_qkv_bias": False, "partial_rotary_factor": 0.25},
    "granite": {
        **{"logits_scaling": 8.0, "attention_multiplier": 0.02, "embedding_multiplier": 12.0},
        **{"residual_multiplier": 0.22, "attention_bias": False, "mlp_bias": False},
    },
    "mamba": {
        **{"state_size": 8, "conv_kernel": 4, "time_step_rank": 64},
        **{"use_bias": False, "use_conv_bias": True},
    },
}
TUNINGS = ("full", "lora", "dora", "quantised")


def language_model(name: str) -> nn.Module:
    module = importlib.import_module(f"mlx_lm.models.{name}")
    mx.random.seed(0)
    config = _SIZES | ARCHITECTURES[name] | {"model_type": name}
    return module.Model(module.ModelArgs.from_dict(config))


def tune(
    model: nn.Module, how: str, data: tuple[Any, ...] = TEXT, *, steps: int, **options: Any
) -> wb.Run:
    """Fine-tune a model of mlx-lm in one of the `TUNINGS`, with a warm-up from zero."""
    from mlx_lm.tuner.utils import linear_to_lora_layers

    if how == "quantised":
        nn.quantize(model, group_size=64, bits=4)
    if how != "full":
        model.freeze()
        has_experts = model.model_type == "mixtral"  # mlx-lm has no DoRA for those.
        adapters = {"rank": 8, "scale": 20.0, "dropout": 0.0}
        linear_to_lora_layers(model, 2, adapters, use_dora=how == "dora" and not has_experts)
    rate = optim.linear_schedule(0, 2e-5 if how == "full" else 2e-4, steps // 2)
    return train(model, data, optim.AdamW(rate), steps=steps, **({"batch_size": 4} | options))
