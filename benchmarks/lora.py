"""A LoRA step in the workbench and in mlx-lm's own trainer: time and peak memory.

    python -m benchmarks.lora [--model NAME_OR_FOLDER] [--dtype float32] [--bits 4] [--steps 8]

Each trainer has its own process, with the same BLAS, adapters and batches. They take turns step by
step, so that a busy moment falls on all of them, and their losses must agree. It exits with 1 if
the workbench misses its target on the same kernels as mlx-lm.
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import mlx_lm
import numpy as np
from mlx_lm.tuner import trainer as theirs

import workbench as wb  # This gives mlx-lm's process the same BLAS.
from workbench.recipes import lora

SYSTEMS = {
    "mlx-lm": "mlx-lm",
    "stock": 'Workbench, `cpu_kernels="stock"`',
    "auto": 'Workbench, `cpu_kernels="auto"`',
}
TARGET = 1.05
WARM_UP_STEPS = 1
# Tuned kernels round differently, and bfloat16 keeps only two or three digits.
LOSS_TOLERANCE = {"stock": 1e-3, "auto": 0.1}


class Step(NamedTuple):
    loss: float
    seconds: float
    mlx_peak: int
    process_peak: int


class Turns:
    """Holds a training loop after each step, until the parent asks for the next."""

    def __init__(self, parent: Connection):
        self._parent = parent
        mx.reset_peak_memory()
        self._answer_and_wait(None)

    def step_done(self, loss: float) -> None:
        seconds = time.perf_counter() - self._began
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        resident *= 1 if sys.platform == "darwin" else 1024
        self._answer_and_wait(Step(loss, seconds, mx.get_peak_memory(), resident))

    def _answer_and_wait(self, answer: Step | None) -> None:
        self._parent.send(answer)
        self._parent.recv()
        self._began = time.perf_counter()


def train(system: str, options: argparse.Namespace, folder: str, parent: Connection) -> None:
    """Train in this process, a step at a time."""
    model, tokenizer = mlx_lm.load(options.model)
    if options.dtype:
        model.set_dtype(getattr(mx, options.dtype))
    if options.bits:
        nn.quantize(model, bits=options.bits)
    mx.random.seed(0)
    lora.add_adapters(model, options.layers)
    mx.eval(model.parameters())
    mx.clear_cache()
    text = " ".join(text for row in lora.placement_requests() for text in row.values())
    steps = WARM_UP_STEPS + options.steps
    shape = (steps, options.batch_size, options.tokens + 1)
    spans = mx.array([[0, options.tokens]] * options.batch_size)
    batches = [(mx.array(rows), spans) for rows in np.resize(tokenizer.encode(text), shape)]
    optimizer = optim.Adam(1e-5)

    turns = Turns(parent)
    if system == "mlx-lm":
        callback = theirs.TrainingCallback()
        callback.on_train_loss_report = lambda report: turns.step_done(report["train_loss"])
        adapter = f"{folder}/adapters.safetensors"
        args = theirs.TrainingArgs(iters=steps, steps_per_report=1, adapter_file=adapter)
        theirs.train(
            model,
            optimizer,
            None,
            args=args,
            iterate_batches=lambda **_: batches,
            training_callback=callback,
        )
        return

    def hold(event):
        if isinstance(event, wb.StepFinished):
            turns.step_done(event.values["loss"])

    trainer = wb.Trainer(
        model, optimizer, objective=lora.objective, cpu_kernels=system, runs_dir=folder
    )
    trainer.fit(lambda: iter(batches), callbacks=[hold], verbose=False)


def train_silently(*arguments) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # mlx-lm prints a table of its own.
    train(*arguments)


def measure(options: argparse.Namespace) -> dict[str, list[Step]]:
    """Each system's steps, the warm-up included."""
    spawn = multiprocessing.get_context("spawn")
    pipes, processes = {}, []
    steps = {system: [] for system in SYSTEMS}
    with tempfile.TemporaryDirectory() as folder:
        try:
            for system in SYSTEMS:
                pipes[system], far_end = spawn.Pipe()
                job = (system, options, folder, far_end)
                processes.append(spawn.Process(target=train_silently, args=job))
                processes[-1].start()
                far_end.close()
            for pipe in pipes.values():
                pipe.recv()
            for turn in range(WARM_UP_STEPS + options.steps):
                for system in list(SYSTEMS)[:: -1 if turn % 2 else 1]:
                    time.sleep(0.1)  # BLAS's threads spin for a while after their last job.
                    pipes[system].send("step")
                    steps[system].append(pipes[system].recv())
        except (EOFError, ConnectionError):
            sys.exit("A trainer stopped early. Its error is above.")
        finally:
            for process in processes:
                process.terminate()
                process.join()
    return steps


def report(steps: dict[str, list[Step]]) -> bool:
    """Print the table. Returns whether the target was met."""
    reference, met = steps["mlx-lm"], True
    print("| Trainer | Step | MLX's peak memory | The process's peak | Losses differ by |")
    print("|---|---|---|---|---|")
    for system, ours in steps.items():
        pairs = list(zip(ours, reference, strict=True))
        difference = max(abs(a.loss / b.loss - 1) for a, b in pairs)
        if not difference <= LOSS_TOLERANCE.get(system, 0):
            sys.exit(f"The losses of {SYSTEMS[system]} differ from mlx-lm's by {difference:.1%}.")
        timed, last = pairs[WARM_UP_STEPS:], ours[-1]
        seconds = statistics.median(a.seconds for a, _ in timed)
        time_ratio = statistics.median(a.seconds / b.seconds for a, b in timed)
        mlx_ratio = last.mlx_peak / reference[-1].mlx_peak
        process_ratio = last.process_peak / reference[-1].process_peak
        print(
            f"| {SYSTEMS[system]} | {seconds * 1e3:,.0f} ms ({time_ratio:.2f}) "
            f"| {last.mlx_peak / 1e6:,.0f} MB ({mlx_ratio:.2f}) "
            f"| {last.process_peak / 1e6:,.0f} MB ({process_ratio:.2f}) | {difference:.2%} |"
        )
        if system == "stock":
            met = max(time_ratio, mlx_ratio, process_ratio) <= TARGET
    print(f"\nIn brackets: over mlx-lm. The target on the same kernels is {TARGET}.")
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=lora.MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="by default, as stored")
    parser.add_argument("--bits", type=int, choices=[4, 8], help="quantise the frozen weights")
    parser.add_argument("--layers", type=int, default=4, help="blocks that get adapters")
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=32, help="in each row of a batch")
    parser.add_argument("--steps", type=int, default=8, help="timed steps")
    return int(not report(measure(parser.parse_args())))


if __name__ == "__main__":
    sys.exit(main())
