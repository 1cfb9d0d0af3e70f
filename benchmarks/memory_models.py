"""The models of the memory benchmark, beside those of `models.py`."""

import tempfile

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from benchmarks.models import WORKLOADS, Workload, cross_entropy, labelled

VOCABULARY, CONTEXT = 256, 128


class DeepTransformer(nn.Module):
    def __init__(self, dropout: bool = False, width: int = 128):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.encoder = nn.TransformerEncoder(12, width, 4, dropout=0.1 * dropout)
        self.head = nn.Linear(width, VOCABULARY)

    def __call__(self, tokens: mx.array) -> mx.array:
        return self.head(self.encoder(self.tokens(tokens), "causal"))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int):
        super().__init__()
        stride = outputs // inputs
        self.first = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.second = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.norms = [nn.BatchNorm(outputs), nn.BatchNorm(outputs)]
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def __call__(self, x: mx.array) -> mx.array:
        y = nn.relu(self.norms[0](self.first(x)))
        return nn.relu(self.norms[1](self.second(y)) + self.shortcut(x))


class ResNet(nn.Module):
    """The 32-layer network for CIFAR-10 of He and others (2016)."""

    def __init__(self):
        super().__init__()
        widths = [16] * 6 + [32] * 5 + [64] * 5
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 1, 1), nn.BatchNorm(16), nn.ReLU())
        self.blocks = nn.Sequential(*map(Residual, widths, widths[1:]))
        self.head = nn.Linear(64, 10)

    def __call__(self, x: mx.array) -> mx.array:
        return self.head(self.blocks(self.stem(x)).mean(axis=(1, 2)))


def wide(width: int, layers: int) -> Workload:
    def build() -> nn.Module:
        model = nn.Sequential(
            *(f for _ in range(layers) for f in (nn.Linear(width, width), nn.Tanh()))
        )
        # From MLX's own start, the signal would vanish in so many layers.
        start = nn.init.glorot_uniform()
        return model.apply(lambda weight: start(weight) if weight.ndim == 2 else weight)

    title = f"{layers} layers, {layers * width * (width + 1) / 1e6:.0f}M parameters"
    return Workload(title, build, cross_entropy, labelled(16, width, classes=width))


def adapted_llama() -> nn.Module:
    import mlx_lm

    from workbench.recipes import lora

    with tempfile.TemporaryDirectory() as folder:
        model, _ = mlx_lm.load(lora.write_miniature(folder, width=256, blocks=8))
    model.set_dtype(mx.float32)
    lora.add_adapters(model, layers=8)
    return model


def lora_loss(model: nn.Module, tokens: mx.array, spans: mx.array) -> mx.array:
    from workbench.recipes import lora

    return lora.objective(model, tokens, spans)


def sequences(random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    tokens = random.integers(VOCABULARY, size=(16, CONTEXT + 1), dtype=np.int32)
    return tokens[:, :-1].copy(), tokens[:, 1:].copy()


def answers(random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    ends = random.integers(CONTEXT // 2, CONTEXT, size=4, dtype=np.int32)
    tokens = random.integers(VOCABULARY, size=(4, CONTEXT + 1), dtype=np.int32)
    return tokens, np.stack([ends // 4, ends], axis=1)


MODELS = WORKLOADS | {
    "wide": wide(1024, 13),
    "narrow": wide(256, 13),
    "100m": wide(2048, 24),
    "lora": Workload("LoRA", adapted_llama, lora_loss, answers),
    "deep": Workload("12-block transformer", DeepTransformer, cross_entropy, sequences),
    "dropout": Workload(
        "The same with dropout", lambda: DeepTransformer(True), cross_entropy, sequences
    ),
    "resnet": Workload("ResNet", ResNet, cross_entropy, labelled(64, 32, 32, 3, classes=10)),
}
