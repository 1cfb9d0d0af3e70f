"""How true the profiler's rows are, and what a profile costs.

    python -m benchmarks.profiler [--models digits transformer] [--kernels auto stock]
                                  [--parts rows scaling idle] [--repeats 3] [--cpu-time]

Every figure is a ratio of timings taken in turns. The exit status is 1 if a target is missed.
"""

import argparse
import os
import platform
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np

import workbench as wb
from benchmarks.models import WORKLOADS, Workload, cross_entropy, labelled
from workbench.engine.tracing.tracer import Observer, Tracer
from workbench.engine.training.front import log_of
from workbench.profiler import profiling, stopwatch, timing
from workbench.profiler.memory import buffers_kept

HEAVY_SHARE = 0.04
# What is measured, its value, and the least and the most that it may be.
Figure = tuple[str, float, float, float]


def trainer_of(workload: Workload, **options: object) -> wb.Trainer:
    mx.random.seed(0)
    optimizer = optim.Adam(workload.learning_rate)
    return wb.Trainer(
        workload.build(), optimizer, objective=workload.objective, runs_dir=None, **options
    )


def fit_ms(trainer: wb.Trainer, batch: tuple[np.ndarray, ...], steps: int = 4) -> float:
    """The median step of a real run, by the times of its callbacks."""
    ticks: list[float] = []

    def tick(event: object) -> None:
        if isinstance(event, wb.StepFinished):
            ticks.append(time.perf_counter())

    trainer.fit([batch] * (steps + 1), callbacks=[tick], verbose=False)
    return 1000 * float(np.median(np.diff(ticks)))


def evaluation_ms(build: Callable[[], object], repeats: int = 3) -> float:
    """The median time to evaluate a fresh graph, after one to warm up."""
    times = []
    for _ in range(repeats + 1):
        graph = build()
        began = time.perf_counter()
        mx.eval(graph)
        times.append(time.perf_counter() - began)
        del graph
    return 1000 * statistics.median(times[1:])


def uncompiled_step_ms(workload: Workload, kernels: str, batch: tuple[np.ndarray, ...]) -> float:
    """Evaluating the step of a plain MLX loop, built with the same kernels."""
    trainer, arrays = trainer_of(workload, cpu_kernels=kernels), list(map(mx.array, batch))
    model, optimizer = trainer.model, trainer.optimizer

    def step(_: Tracer) -> object:
        loss, gradients = nn.value_and_grad(model, workload.objective)(model, *arrays)
        optimizer.update(model, gradients)
        return loss, model.parameters(), optimizer.state

    with buffers_kept(kernels):
        return evaluation_ms(lambda: Tracer(log_of(trainer).placed.routing).run(step, (), ()))


class Inputs(Observer):
    """Keeps what each layer is called with."""

    def __init__(self, trainer: wb.Trainer, batch: tuple[np.ndarray, ...]) -> None:
        super().__init__(Tracer(log_of(trainer).placed.routing))
        self.tracer.attach(lambda _: self)
        self.of: dict[str, mx.array] = {}
        self.batch = mx.array(batch[0])
        self.tracer.run(lambda _: trainer.model(self.batch), (), ())
        mx.eval(self.of)

    def call_layer(self, proceed, call):
        self.of[call.path] = call.args[0]
        return proceed(call)


def alone_ms(trainer: wb.Trainer, inputs: Inputs, path: str) -> float:
    """One layer's forward and backward passes as one graph, with the trainer's kernels."""
    layer, x = dict(trainer.model.named_modules())[path], inputs.of[path]
    weights = layer.trainable_parameters()
    cotangent = mx.random.normal(layer(x).shape)
    mx.eval(cotangent)

    def forward(x: mx.array, *values: mx.array) -> mx.array:
        layer.update(dict(zip(weights, values, strict=True)))
        return layer(x)

    def both_passes(_: Tracer) -> object:
        output, gradients = mx.vjp(forward, [x, *weights.values()], [cotangent])
        layer.update(weights)
        return output, gradients[1:] if x is inputs.batch else gradients

    with buffers_kept(log_of(trainer).placed.routing.cpu_kernels):
        return evaluation_ms(
            lambda: Tracer(log_of(trainer).placed.routing).run(both_passes, (), ())
        )


def rows(name: str, kernels: str, repeats: int) -> Iterator[Figure]:
    workload = WORKLOADS[name]
    batch = workload.batch(np.random.default_rng(0))
    trainer = trainer_of(workload, cpu_kernels=kernels)
    fit_ms(trainer, batch, 1)  # MLX builds its fused kernels once for each machine.
    inputs = Inputs(trainer, batch)
    ratios: defaultdict[str, list[float]] = defaultdict(list)
    heavy: list[str] = []
    for _ in range(repeats):
        began = time.perf_counter()
        profile = wb.profile(trainer, *batch)
        ratios["cost"].append(1000 * (time.perf_counter() - began) / fit_ms(trainer, batch))
        ratios["sum"].append(profile.rows_ms / uncompiled_step_ms(workload, kernels, batch))
        layers = {row.layer: row for row in profile.layers}
        leaves = set(inputs.of) - {row.parent for row in profile.layers}
        heavy = heavy or [
            path
            for path, row in layers.items()
            if path in leaves and row.self_ms >= HEAVY_SHARE * profile.rows_ms
        ]
        for path in heavy:
            ratios[path].append(layers[path].self_ms / alone_ms(trainer, inputs, path))

    title = f"{workload.title}, {kernels} kernels"
    yield (
        f"{title}: rows / evaluating the uncompiled step",
        statistics.median(ratios["sum"]),
        0.8,
        1.2,
    )
    for path in heavy:
        what = f"{title}: {path} ({layers[path].type}) / timed alone"
        yield what, statistics.median(ratios[path]), 0.75, 1.25
    yield f"{title}: a profile, in steps", statistics.median(ratios["cost"]), 0, 30


def stack(layers: int) -> Workload:
    def build() -> nn.Module:
        pairs = ((nn.Linear(256, 256), nn.ReLU()) for _ in range(layers // 2))
        return nn.Sequential(*(layer for pair in pairs for layer in pair))

    return Workload(f"{layers} layers", build, cross_entropy, labelled(256, 256, classes=256))


def scaling(repeats: int) -> Iterator[Figure]:
    batch = stack(2).batch(np.random.default_rng(0))
    trainers = {layers: trainer_of(stack(layers)) for layers in (20, 200)}
    seconds = defaultdict(list)
    for _ in range(repeats + 1):
        for layers, trainer in trainers.items():
            began = time.perf_counter()
            wb.profile(trainer, *batch)
            seconds[layers].append(time.perf_counter() - began)
    growth = statistics.median(np.divide(seconds[200], seconds[20])[1:])
    yield "A profile of 200 layers / of 20 (linear is 10)", growth, 0, 12.5


def idle(repeats: int) -> Iterator[Figure]:
    """On the smallest model, where any leftover would show the most."""
    workload = WORKLOADS["mlp"]
    batch = workload.batch(np.random.default_rng(0))
    profiled, untouched = trainer_of(workload), trainer_of(workload)
    ratios = []
    for _ in range(5 * repeats):
        wb.profile(profiled, *batch)
        first, *middle, last = (
            fit_ms(trainer, batch, 30) for trainer in (profiled, untouched, untouched, profiled)
        )
        ratios.append((first + last) / sum(middle))
    yield "MLP: a step after a profile / never profiled", statistics.median(ratios), 0, 1.05

    calls: list[str] = []
    sys.setprofile(lambda frame, event, _: calls.append(frame.f_globals.get("__name__", "")))
    try:
        fit_ms(profiled, batch, 20)
    finally:
        sys.setprofile(None)
    yield "Calls into the profiler in a run", sum("workbench.profiler" in c for c in calls), 0, 0


def count_cpu_time_only() -> None:
    """For a busy Linux machine: on one core, the process's CPU time stands in for the clock."""
    core = max(os.sched_getaffinity(0))
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), {core})
    for module in (time, profiling, stopwatch, timing):
        module.perf_counter = time.process_time


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parts = ["rows", "scaling", "idle"]
    parser.add_argument("--models", nargs="+", default=["digits", "transformer"], choices=WORKLOADS)
    parser.add_argument("--kernels", nargs="+", default=["auto"], choices=["auto", "stock"])
    parser.add_argument("--parts", nargs="+", default=parts, choices=parts)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help=count_cpu_time_only.__doc__)
    options = parser.parse_args()
    if options.cpu_time:
        count_cpu_time_only()
    repeats = options.repeats
    measurements = {
        "rows": [rows(name, k, repeats) for name in options.models for k in options.kernels],
        "scaling": [scaling(repeats)],
        "idle": [idle(repeats)],
    }
    device = mx.device_info(mx.default_device())["device_name"]
    print(f"{device}, {platform.system()}, MLX {mx.__version__}\n")
    print("| Figure | Measured | Target | |\n|---|---|---|---|")
    missed = False
    for figures in (figures for part in options.parts for figures in measurements[part]):
        for what, value, least, most in figures:
            met = least <= value <= most
            missed |= not met
            target = f"{least} to {most}" if least else f"at most {most}"
            print(f"| {what} | {value:.3g} | {target} | {'met' if met else 'MISSED'} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
