"""How `plan()` and the search for a refusal grow from 100 to 1,000 layers, on the stand-in.

Run `python -m benchmarks.depth`. It exits with 1 if one takes over 15 times as long.
"""

import logging
import statistics
import sys
import time

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np

import workbench as wb

DEPTHS, ROUNDS, LIMIT = (100, 1000), 3, 15
X = np.ones((4, 4), np.float32)


class Deep(nn.Module):
    def __init__(self, depth: int) -> None:
        super().__init__()
        self.blocks = [nn.Linear(4, 4) for _ in range(depth)]

    def __call__(self, x: mx.array) -> mx.array:
        for block in self.blocks:
            x = x + 0.01 * nn.relu(block(x))
        return mx.tanh(x)


def refuse(*arrays):
    raise ValueError("[scatter] GPU scatter does not yet support int64")


class RefusesAGradient(wb.SimulatedGPU):
    def build(self, call):
        result = super().build(call)
        if call.op != "tanh":
            return result
        identity = mx.custom_function(lambda x: x)
        identity.vjp(refuse)
        return identity(result)


CASES = {
    "plan()": wb.SimulatedGPU,
    "A first step with one op refused": lambda: wb.SimulatedGPU(refuse={"tanh": "eval"}),
    "The same with an op of each layer": lambda: wb.SimulatedGPU(refuse={"maximum": "eval"}),
    "The same with one gradient": RefusesAGradient,
}


def seconds(case: str, depth: int) -> float:
    options = {"gpu": CASES[case](), "compile": False, "runs_dir": None}
    trainer = wb.Trainer(Deep(depth), optim.SGD(1e-3), "mse", **options)
    began = time.perf_counter()
    trainer.plan(X, X) if case == "plan()" else trainer.fit(X, X, verbose=False)
    return time.perf_counter() - began


def main() -> int:
    logging.getLogger("workbench").setLevel(logging.ERROR)
    ratios = []
    for case in CASES:
        seconds(case, 5)
        rounds = [[seconds(case, depth) for depth in DEPTHS] for _ in range(ROUNDS)]
        few, many = map(statistics.median, zip(*rounds, strict=True))
        ratios.append(many / few)
        print(f"{case}: {few:.2f} s, then {many:.2f} s, {many / few:.1f} times (limit {LIMIT})")
    return int(max(ratios) > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
