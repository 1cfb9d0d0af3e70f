"""The speed benchmark runs, and compares like with like. No time is asserted."""

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten

from benchmarks import speed
from benchmarks.models import WORKLOADS


def test_prints_a_row_for_each_system(monkeypatch, capsys):
    arguments = "speed --models mlp --systems workbench mlx --devices cpu --seconds 0"
    monkeypatch.setattr("sys.argv", arguments.split())
    monkeypatch.setattr(speed, "TURN_SECONDS", 0)
    speed.main()
    lines = capsys.readouterr().out.splitlines()
    first, second = (line.split(" | ") for line in [t for t in lines if t.startswith("|")][2:])
    assert (first[:2], second[1], second[4]) == (["| MLP", "Workbench"], "MLX loop", "1.00")
    assert float(first[4]) == pytest.approx(float(first[2]) / float(second[2]), rel=0.05)


@pytest.mark.parametrize("name", WORKLOADS)
def test_pytorch_computes_the_same_loss(name):
    torch = pytest.importorskip("torch")
    from benchmarks import torch_models

    workload = WORKLOADS[name]
    model = workload.build(dropout=False)
    weights = {path: np.array(value) for path, value in tree_flatten(model.parameters())}
    batch = [a if name == "heat" else a[:2] for a in workload.batch(np.random.default_rng(0))]
    peer = torch_models.build(name, weights, dropout=False)
    expected = torch_models.MODELS[name][1](peer, *map(torch.from_numpy, batch)).item()
    assert workload.objective(model, *map(mx.array, batch)).item() == pytest.approx(expected, 1e-3)
