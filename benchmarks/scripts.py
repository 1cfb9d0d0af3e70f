"""What `workbench run` adds to a plain script's step.

Run `python -m benchmarks.scripts`. It exits with 1 if a compiled step misses its target.

The same loop takes turns in two processes, one under `python` and one under `workbench run`. With
the "tuned" BLAS both import the workbench, which on Linux makes a step short and our share large.
"""

import itertools
import statistics
import subprocess
import sys
import tempfile
from time import perf_counter

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

TARGET, TURNS, TURN_SECONDS = 1.05, 41, 0.3
CASES = [
    ("784-128-10", "stock", "compiled"),
    ("784-512-512-10", "tuned", "compiled"),
    ("784-128-10", "tuned", "compiled"),
    ("784-128-10", "stock", "uncompiled"),
    ("784-128-10", "tuned", "uncompiled"),
]


def loop(name: str, blas: str, form: str) -> None:
    """For each line of input, trains for a turn and prints the seconds of a step."""
    if blas == "tuned":
        import workbench  # noqa: F401
    widths = list(map(int, name.split("-")))
    pairs = itertools.pairwise(widths)
    model = nn.Sequential(*[layer for p in pairs for layer in (nn.Linear(*p), nn.ReLU())][:-1])
    optimizer = optim.Adam(1e-4)
    x, y = mx.random.normal((2**15, widths[0])), mx.random.randint(0, 10, (2**15,))
    gradient = nn.value_and_grad(
        model, lambda x, y: nn.losses.cross_entropy(model(x), y, reduction="mean")
    )

    def step(x, y):
        loss, gradients = gradient(x, y)
        optimizer.update(model, gradients)
        return loss

    state = [model.state, optimizer.state]
    if form == "compiled":
        step = mx.compile(step, state, state)
    for _ in sys.stdin:
        began, steps = perf_counter(), 0
        while (seconds := perf_counter() - began) < TURN_SECONDS:
            start = steps * 128 % len(x)
            mx.eval(step(x[start : start + 128], y[start : start + 128]), state)
            steps += 1
        print(seconds / steps, flush=True)


def compare(*case: str) -> tuple[float, float]:
    """The plain step's milliseconds, and the median of ours over it."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    words = [__file__, *case]

    def turn(process: subprocess.Popen) -> float:
        print(file=process.stdin, flush=True)
        return float(process.stdout.readline())

    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen([sys.executable, "-P", *words], **pipes) as plain,
        subprocess.Popen(
            [sys.executable, "-m", "workbench", "run", *words], cwd=folder, **pipes
        ) as ours,
    ):
        turns = [(turn(plain), turn(ours)) for _ in range(TURNS + 2)][2:]
    return 1e3 * statistics.median(p for p, _ in turns), statistics.median(o / p for p, o in turns)


def main() -> int:
    missed, lines = False, ["| MLP | BLAS | Step | Plain, ms | Ratio |", "|---|---|---|---|---|"]
    for case in CASES:
        milliseconds, ratio = compare(*case)
        missed |= case[-1] == "compiled" and ratio > TARGET
        lines.append(f"| {' | '.join(case)} | {milliseconds:.1f} | {ratio:.2f} |")
    print("\n".join(lines))
    return int(missed)


if __name__ == "__main__":
    sys.exit(loop(*sys.argv[1:]) if sys.argv[1:] else main())
