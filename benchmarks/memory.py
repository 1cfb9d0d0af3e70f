"""GPU kernels and peak memory beside a hand-written loop, estimates, and training under a limit.

    python -m benchmarks.memory [kernels peaks estimates limits] [--models wide lora]
    python -m tests.hostgpu -m benchmarks.memory    # on the host-computed GPU

Only the host-computed GPU can count kernels. It exits with 1 if a target is missed.
"""

import argparse
import gc
import logging
import platform
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
from mlx.utils import tree_flatten, tree_map

import workbench as wb
from benchmarks.memory_models import MODELS
from benchmarks.models import WORKLOADS
from tests import hostgpu
from workbench.engine.backend.footprint import VIEWS

STEPS, TIMED_STEPS, TURNS = 4, 16, 3
SHARE_OF_THE_PEAK = 0.4
# A row of a table, and whether it meets its target.
Row = tuple[list[str], bool]


def fresh(name: str) -> tuple[nn.Module, tuple[np.ndarray, ...]]:
    mx.random.seed(0)
    mx.eval((model := MODELS[name].build()).parameters())
    return model, MODELS[name].batch(np.random.default_rng(0))


def trainer_of(name: str, model: nn.Module, optimizer: Any = None, **options: Any) -> wb.Trainer:
    optimizer, objective = optimizer or optim.Adam(1e-4), MODELS[name].objective
    return wb.Trainer(model, optimizer, objective=objective, seed=0, runs_dir=None, **options)


def in_the_workbench(
    name: str, after_step: Callable[[], object] | None = None, **options: Any
) -> None:
    model, batch = fresh(name)
    callbacks = (
        [lambda event: isinstance(event, wb.StepFinished) and after_step()] if after_step else []
    )
    batches = [batch] * STEPS * options.get("accumulate", 1)
    trainer_of(name, model, **options).fit(batches, callbacks=callbacks, verbose=False)


def by_hand(name: str, after_step: Callable[[], object] = lambda: None) -> None:
    (model, batch), optimizer = fresh(name), optim.Adam(1e-4)
    optimizer.init(model.trainable_parameters())
    state = [model.state, optimizer.state, mx.random.state]

    def step(*batch: mx.array) -> mx.array:
        loss, gradients = nn.value_and_grad(model, MODELS[name].objective)(model, *batch)
        optimizer.update(model, gradients)
        return loss

    compiled = mx.compile(step, inputs=state, outputs=state)
    for _ in range(STEPS):
        mx.eval(compiled(*map(mx.array, batch)), state)
        after_step()


def peak_of(train: Callable[[], object]) -> int:
    gc.collect()
    mx.synchronize()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    train()
    return mx.get_peak_memory() - before


def kernels_launched() -> int:
    views = {*VIEWS, "Synchronize"}
    return sum(count for name, count in hostgpu.launches().items() if name not in views)


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.1f}" if size < 1e7 else f"{size / 1e6:,.0f}"


def kernels(name: str) -> Iterator[Row]:
    """| Model | Kernels in a step | In the loop | Allowed |"""
    counts: dict[Any, list[int]] = {in_the_workbench: [], by_hand: []}
    for train, seen in counts.items():
        train(name, lambda seen=seen: seen.append(kernels_launched()))
    ours, theirs = (seen[-1] for seen in counts.values())
    allowed = theirs + len(tree_flatten(fresh(name)[0].trainable_parameters())) + 6
    yield [str(ours), str(theirs), str(allowed)], ours <= allowed


def peaks(name: str) -> Iterator[Row]:
    """| Model | `accumulate` | Peak, MB | The loop's, MB | / Loop | Allowed, MB |"""
    gradients = sum(a.nbytes for _, a in tree_flatten(fresh(name)[0].trainable_parameters()))
    theirs = peak_of(lambda: by_hand(name))
    for accumulate in (1, 2):
        ours = peak_of(
            lambda n=accumulate: in_the_workbench(name, accumulate=n, cpu_kernels="stock")
        )
        allowed = theirs + gradients * (accumulate - 1)
        cells = [str(accumulate), megabytes(ours), megabytes(theirs), f"{ours / theirs:.2f}"]
        # LoRA's peak is in its activations, and varies with how far MLX runs ahead.
        yield [*cells, megabytes(allowed)], ours <= allowed * (1.05 if name == "lora" else 1)


def estimates(name: str) -> Iterator[Row]:
    """| Model | Estimate, MB | Measured, MB | / Measured |"""
    model, batch = fresh(name)
    estimate = wb.estimate_memory(trainer_of(name, model), [batch]).peak
    del model
    measured = peak_of(lambda: in_the_workbench(name))
    cells = [megabytes(estimate), megabytes(measured), f"{estimate / measured:.2f}"]
    yield cells, abs(estimate / measured - 1) <= 0.15


def limits(name: str) -> Iterator[Row]:
    """| Model | Plain, MB | Under 40%, MB | Cure | Step / plain | Run / plain | Weights' gap |"""
    batch, trainers, seconds, highest = fresh(name)[1], {}, {}, {}

    def train(limit: int | None) -> None:
        times = [time.perf_counter()]
        trainers[limit] = trainer_of(name, fresh(name)[0], optim.SGD(0.01), memory_limit=limit)
        callbacks = [lambda event: times.append(time.perf_counter())]
        trainers[limit].fit([batch] * TIMED_STEPS, callbacks=callbacks, verbose=False)
        # A run's first four steps and last two trace its Python, and the first finds the cure.
        steady = statistics.median(np.diff(times[: TIMED_STEPS + 1])[4:-2])
        seconds.setdefault(limit, []).append((steady, times[-1] - times[0]))

    for _ in range(TURNS):  # They take turns, so that a busy moment falls on both.
        trainers.clear()
        highest.setdefault(None, peak_of(lambda: train(None)))
        limit = int(highest[None] * SHARE_OF_THE_PEAK)
        highest[limit] = max(peak_of(lambda limit=limit: train(limit)), highest.get(limit, 0))
    step, run = np.median(seconds[limit], axis=0) / np.median(seconds[None], axis=0)
    weights = (trainer.model.parameters() for trainer in trainers.values())
    gaps = tree_flatten(tree_map(lambda a, b: mx.abs(a - b).max().item(), *weights))
    cures = sorted(row.op for row in trainers[limit].fallbacks if row.kind == "memory")
    cells = [megabytes(highest[None]), megabytes(highest[limit]), " and ".join(cures)]
    gap = max(gap for _, gap in gaps)
    meets = highest[limit] <= limit and step <= (1.2 if cures == ["split"] else 1.8)
    yield [*cells, f"{step:.2f}", f"{run:.2f}", f"{gap:.0e}"], meets


TABLES = {
    kernels: ["mlp", "transformer", "narrow"],
    peaks: ["wide", "100m", "lora"],
    estimates: [*WORKLOADS, "lora"],
    limits: ["deep", "dropout", "resnet"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="*", help=", ".join(table.__name__ for table in TABLES))
    parser.add_argument("--models", nargs="+", choices=MODELS)
    options, missed = parser.parse_args(), 0
    logging.getLogger("workbench").setLevel(logging.ERROR)
    device = "the host-computed GPU" if hostgpu.is_installed() else mx.default_device().type.name
    print(f"{platform.platform()}, MLX {mx.__version__}, on {device}")
    for table, models in TABLES.items():
        if options.tables and table.__name__ not in options.tables:
            continue
        if table is kernels and not hostgpu.is_installed():
            continue
        print(f"\n{table.__doc__}\n|---|" + "--:|" * (table.__doc__.count("|") - 2))
        for name in options.models or models:
            for cells, meets in table(name):
                print(
                    f"| {' | '.join([MODELS[name].title, *cells])} |" + " missed" * (not meets),
                    flush=True,
                )
                missed += not meets
    sys.exit(missed > 0)


if __name__ == "__main__":
    main()
