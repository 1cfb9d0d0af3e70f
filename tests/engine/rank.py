"""One rank of a distributed test: `rank.py SCENARIO FOLDER`. It stores how its run ended."""

import json
import os
import sys
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np

import workbench as wb
from tests.engine.plain import X, Y, arrays, fit, masked, mse, network, trainer_for

RANK = int(os.environ.get("MLX_RANK", 0))


def train(scenario, folder):
    def on_rank_1(event):
        if RANK == 1 and getattr(event, "step", 0) == 2:
            if scenario == "stop":
                raise wb.StopTraining
            if scenario == "raise":
                raise KeyError("mine")
            if scenario == "freeze":
                model.layers[0].freeze()
            if scenario == "die":
                os._exit(9)

    model, x = network(nn.Tanh()), X.copy()
    model.layers[0].bias += RANK
    if scenario == "nan":
        x[9] = np.nan
    gpu = wb.SimulatedGPU(refuse={"tanh": "eval"} if RANK == 1 else {})
    options = {"objective": masked, "accumulate": 2} if scenario == "count" else {}
    if scenario == "phases":
        options = {
            "objective": {"layers.2": masked, "layers.0": mse},
            "epoch_metrics": {"median": lambda outputs, y: np.median(abs(outputs - y))},
            "ema": 0.5,
        }
    trainer = trainer_for(model, gpu=gpu, runs_dir=folder / "runs", metrics=["rmse"], **options)
    # 17 rows in eights leave one, so one rank has no share of the last batch.
    options = {"epochs": 2, "shuffle": scenario == "train", "validation_data": (X[:9], Y[:9])}
    try:
        run = fit(trainer, x[:17], Y[:17], callbacks=[on_rank_1], **options)
        if scenario == "train":
            stored = run.path or "only rank 0 has it"
            run = fit(trainer, x[:17], Y[:17], resume=stored, **options | {"epochs": 3})
        error = ""
    except Exception as caught:
        run, error = trainer.run, f"{type(caught).__name__}: {caught}"
    weights = {path: array.tolist() for path, array in arrays(model).items()}
    return {
        "status": run.status,
        "step": run.step,
        "error": error,
        "history": run.history,
        "weights": weights,
    }


if __name__ == "__main__":
    folder = Path(sys.argv[2])
    results = {scenario: train(scenario, folder / scenario) for scenario in sys.argv[1].split(",")}
    (folder / f"{RANK}.json").write_text(json.dumps(results))
    mx.synchronize()
