"""The five benchmark models as a PyTorch user would write them, loaded with MLX's weights."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self, width: int, dropout: float):
        super().__init__()
        self.attention = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(4))
        self.ln1, self.ln2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.linear1, self.linear2 = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        *inputs, output = self.attention
        y = self.ln1(x)
        q, k, v = (project(y).unflatten(-1, (4, -1)).transpose(1, 2) for project in inputs)
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.dropout(output(y.transpose(1, 2).flatten(2)))
        return x + self.linear2(self.dropout(functional.gelu(self.linear1(self.ln2(x)))))


class Transformer(nn.Module):
    def __init__(self, dropout: bool):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, 128), nn.Embedding(64, 128)
        self.encoder = nn.Sequential(*(Block(128, 0.1 * dropout) for _ in range(2)))
        self.ln, self.head = nn.LayerNorm(128), nn.Linear(128, 256)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.tokens(tokens) + self.positions.weight
        return self.head(self.ln(self.encoder(x)))


class Permute(nn.Module):
    """Images stay channels-last in memory, as in MLX. That is PyTorch's faster layout on a CPU."""

    def __init__(self, *order: int):
        super().__init__()
        self.order = order

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.permute(self.order)


def mlp(dropout: bool) -> nn.Module:
    return nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


def digit_cnn(dropout: bool) -> nn.Module:
    return nn.Sequential(
        *(Permute(0, 3, 1, 2), nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Dropout(0.25 * dropout), Permute(0, 2, 3, 1), nn.Flatten()),
        *(nn.Linear(12 * 12 * 64, 128), nn.ReLU(), nn.Dropout(0.5 * dropout), nn.Linear(128, 10)),
    )


def keyword_cnn(dropout: bool) -> nn.Module:
    return nn.Sequential(
        Permute(0, 3, 1, 2),
        *(nn.Conv2d(1, 64, (20, 8), padding="same"), nn.ReLU(), nn.Dropout(0.5 * dropout)),
        nn.MaxPool2d(2),
        *(nn.Conv2d(64, 64, (10, 4), padding="same"), nn.ReLU(), nn.Dropout(0.5 * dropout)),
        *(Permute(0, 2, 3, 1), nn.Flatten(), nn.Linear(49 * 20 * 64, 12)),
    )


def heat_network(dropout: bool) -> nn.Module:
    hidden = [layer for width in [3] + [200] * 8 for layer in (nn.Linear(width, 200), nn.Tanh())]
    return nn.Sequential(*hidden, nn.Linear(200, 1))


def cross_entropy(model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(model(x).flatten(0, -2), y.flatten().long())


def heat_loss(model: nn.Module, points: torch.Tensor) -> torch.Tensor:
    interior, walls, start = points.split([1000, 400, 100])
    interior = interior.clone().requires_grad_()

    def derivative(values: torch.Tensor) -> torch.Tensor:
        return torch.autograd.grad(values.sum(), interior, create_graph=True)[0]

    slope = derivative(model(interior))
    residual = slope[:, 2] - derivative(slope[:, 0])[:, 0] - derivative(slope[:, 1])[:, 1]
    bump = torch.sin(math.pi * start[:, 0]) * torch.sin(math.pi * start[:, 1])
    errors = (residual, model(walls), model(start)[:, 0] - bump)
    return sum(error.square().mean() for error in errors)


MODELS = {
    "mlp": (mlp, cross_entropy),
    "digits": (digit_cnn, cross_entropy),
    "keywords": (keyword_cnn, cross_entropy),
    "heat": (heat_network, heat_loss),
    "transformer": (Transformer, cross_entropy),
}


def build(name: str, weights: Mapping[str, np.ndarray], dropout: bool) -> nn.Module:
    """The model `name`, with `weights` in the order that MLX's layers make them."""
    model = MODELS[name][0](dropout)
    for parameter, values in zip(model.parameters(), weights.values(), strict=True):
        tensor = torch.tensor(values)
        tensor = tensor.permute(0, 3, 1, 2) if tensor.ndim == 4 else tensor
        parameter.data = tensor.reshape(parameter.shape)
    return model.to(memory_format=torch.channels_last)
