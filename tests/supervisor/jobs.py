"""What the tests have a supervisor run, and how they wait for it."""

import ctypes
import itertools
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import psutil
from mlx.utils import tree_flatten

import workbench as wb
from tests.engine.plain import X, Y, fit, mse, network, stateful, trainer_for

ROOT = Path(__file__).parents[2]


def environment(**more):
    paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | more


def run_script(text, *words, supervised=True, stdin=None, **variables):
    """`text` as train.py in the present folder, to its end."""
    Path("train.py").write_text(text)
    command = [sys.executable, *["-m", "workbench", "run"] * supervised, *(words or ["train.py"])]
    options = {"capture_output": True, "text": True, "env": environment(**variables)}
    return subprocess.run(command, stdin=stdin or subprocess.DEVNULL, **options)


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.02)
    return result


def ended(run):
    until(lambda: run.status not in ("running", "paused"))
    return run


def processes_in(folder, kind=""):
    """The supervisors, workers and guards that were started in `folder`."""
    return [
        process
        for process in psutil.process_iter(["cwd", "cmdline"])
        if process.info["cwd"] == str(folder) and process.pid != os.getpid()
        if f"workbench.supervisor.{kind}" in " ".join(process.info["cmdline"] or ()) or not kind
    ]


def once(name):
    """True the first time that any worker asks."""
    if is_first := not Path(f"{name}.done").exists():
        Path(f"{name}.done").touch()
    return is_first


def segfault():
    ctypes.string_at(0)


def weights(model):
    return [np.array(array).tolist() for _, array in tree_flatten(model.parameters())]


def squashed(gpu, **options):
    return trainer_for(stateful(mx.tanh), gpu=gpu, cpu_kernels="stock", **options)


def dying_at(step, die, runs_dir="runs"):
    def callback(event):
        if getattr(event, "step", None) == step:
            die()

    trainer = squashed(None, runs_dir=runs_dir)
    fit(trainer, epochs=4, callbacks=[callback])
    return trainer


def killed_once():
    trainer = dying_at(8, lambda: once("kill") and os.kill(os.getpid(), signal.SIGKILL))
    print(weights(trainer.model))


def endless(runs_dir="runs"):
    fit(squashed(None, runs_dir=runs_dir), steps=10**9)


class Plateau:
    """Halves the rate at every second epoch, by a count of its own."""

    def __init__(self, optimizer):
        self.optimizer, self.epochs = optimizer, 0

    def __call__(self, event):
        if isinstance(event, wb.EpochFinished):
            self.epochs += 1
            if self.epochs % 2 == 0:
                self.optimizer.learning_rate *= 0.5


def several_fits(crashes):
    """Each step is logged to a file. Gives all that the script could make of its runs."""
    seen, losses = [], []

    def maybe_crash(place):
        if place in crashes and once(place):
            segfault()

    def logging(name):
        def callback(event):
            if isinstance(event, wb.StepFinished):
                losses.append(event.values["loss"])
                with Path("steps.txt").open("a") as file:
                    print(name, file=file)
                maybe_crash(f"{name}-{event.step}")

        return callback

    def note(run):
        draws = mx.random.normal().item(), np.random.rand(), random.random()
        seen.append((run.status, run.step, run.history, weights(model), draws, list(losses)))

    random.seed(1), np.random.seed(1)
    model, optimizer = stateful(), optim.Adam(0.3)
    trainer = wb.Trainer(model, optimizer, "mse", cpu_kernels="stock", device="cpu")
    stopper, held_out = wb.EarlyStopping(patience=1, restore_best=True), (X, -Y)
    note(fit(trainer, epochs=30, validation_data=held_out, callbacks=[logging("a"), stopper]))
    note(cut := fit(trainer, steps=5, shuffle=True, callbacks=[logging("b"), Plateau(optimizer)]))
    note(fit(trainer, steps=7, shuffle=True, callbacks=[logging("c")], resume=cut))
    maybe_crash("between")
    endless_batches = ((X[n % 9 :][:8], Y[n % 9 :][:8]) for n in itertools.count())
    note(trainer.fit(endless_batches, steps=4, callbacks=[logging("d")], verbose=False))
    note(trainer.fit(endless_batches, steps=4, callbacks=[logging("e")], verbose=False))
    note(fit(trainer, epochs=6, shuffle=True, callbacks=[logging("f"), Plateau(optimizer)]))
    return seen


class Fading:
    """A loader that keeps its own count of epochs."""

    epoch = 0

    def __iter__(self):
        self.epoch += 1
        yield from ((X[n : n + 4] / self.epoch, Y[n : n + 4]) for n in range(0, 20, 4))


def skipping_what_is_saved(crashes):
    """A sweep that passes finished work by, whose last run trains a probe after each epoch."""
    loader, todo, probes = Fading(), [1, 2, 3], []

    def callback(event):
        if getattr(event, "step", None) == 13 and crashes and once(f"seed-{seed}"):
            segfault()
        if isinstance(event, wb.EpochFinished) and seed == 3:
            probe = trainer_for(network(), device="cpu", runs_dir="probes")
            probes.append(fit(probe, X, trainer.predict(X)).history["loss"])

    while todo:
        if not (saved := Path(f"{(seed := todo.pop(0))}.txt")).exists():
            mx.random.seed(seed)
            loader.epoch, model = 0, nn.Linear(4, 3)
            trainer = trainer_for(model, device="cpu", runs_dir="runs")
            trainer.fit(loader, epochs=4, callbacks=[callback] if seed > 1 else [], verbose=False)
            saved.write_text(repr([weights(model), loader.epoch]))
    return [Path(f"{n}.txt").read_text() for n in (1, 2, 3)], probes


def watched(gpu, device="auto"):
    model, optimizer = stateful(mx.tanh), optim.SGD(0.05)
    state = [model.state, optimizer.state, mx.random.state]

    def step(x, y):
        loss, gradients = nn.value_and_grad(model, mse)(model, x, y)
        optimizer.update(model, gradients)
        return loss

    step = mx.compile(step, inputs=state, outputs=state)
    with wb.watch(model, gpu=gpu, device=device, cpu_kernels="stock") as session:
        for _ in range(8):
            session.log(loss=step(mx.array(X), mx.array(Y)))
    return np.array(session.run.steps["loss"]).tolist()
