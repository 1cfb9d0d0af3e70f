"""How many planted faults the diagnosis finds, and how many false alarms it raises.

Run `python -m benchmarks.alarms [GROUP ...]`. The groups `recipes` and `pretrained` download data
and weights, unless they are on this machine already.
"""

import argparse
import functools
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path

import mlx.core as mx
import mlx.optimizers as optim
import numpy as np

import workbench as wb
from benchmarks import healthy, planted
from benchmarks.memory_models import MODELS
from benchmarks.models import WORKLOADS
from workbench.recipes import load_recipe

Runs = Iterator[tuple[str, Callable[[], wb.Run]]]
PRETRAINED = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
RECIPES = [
    ("mnist", {"steps": 60}),
    ("keywords", {"steps": 30}),
    ("keywords", {"steps": 4, "large": True}),
    ("heat", {"steps": 300}),
    ("heat", {"steps": 8, "large": True}),
    ("bayesian", {"steps": 5000}),
    ("mask-rcnn", {"steps": 30}),
    ("mask-rcnn", {"steps": 2, "large": True}),
]


def verdict(case: planted.Case, run: wb.Run) -> str:
    """It is "wrong" if a finding names another layer, and "renamed" if only its code differs."""
    alarms = planted.alarms(run)
    layer = case.layer or next((layer for _, layer in alarms), "")
    blamed = {f.layer for f in run.findings if "The trouble began" in f.message}
    if {named for _, named in alarms} - {layer} or (case.layer and blamed - {layer}):
        return "wrong"
    if alarms:
        return "found" if (case.code, layer) in alarms else "renamed"
    return "found" if blamed else "missed"


def report_planted(every: int | None) -> None:
    counts = Counter[str]()
    for case in planted.cases():
        run = case.run(stats_every=every)
        counts[result := verdict(case, run)] += 1
        print(f"{result:7}{case}: {planted.alarms(run)}", flush=True)
    print(f"planted, stats_every={every}: {dict(counts)}", flush=True)


def oddities() -> Runs:
    for name, train in healthy.oddities(steps=200).items():
        yield name, functools.partial(train, again=4)


def architectures() -> Runs:
    def run(name: str, how: str) -> wb.Run:
        return healthy.tune(healthy.language_model(name), how, steps=6, compile=False)

    for n, name in enumerate(healthy.ARCHITECTURES):
        for how in ("full", healthy.TUNINGS[1 + n % 3]):
            yield f"{name}, {how}", functools.partial(run, name, how)


def benchmarks() -> Runs:
    def run(name: str) -> wb.Run:
        mx.random.seed(0)
        workload, random = MODELS[name], np.random.default_rng(0)
        rows = slice(None if name == "heat" else 8)
        batches = [tuple(part[rows] for part in workload.batch(random)) for _ in range(8)]
        options = {"objective": workload.objective, "compile": False, "steps": len(batches)}
        # The memory benchmark trains its own models at this rate.
        optimizer = optim.Adam(workload.learning_rate if name in WORKLOADS else 1e-4)
        return healthy.train(workload.build(), (batches,), optimizer, **options)

    for name in MODELS:
        yield name, functools.partial(run, name)


def recipes() -> Runs:
    def run(name: str, options: dict[str, int]) -> wb.Run:
        with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
            compile = name == "bayesian"  # The others would spend their time in the C++ compiler.
            return load_recipe(name).train(runs_dir=None, compile=compile, **options).run

    for name, options in RECIPES:
        yield f"{name} {options}", functools.partial(run, name, options)


def pretrained() -> Runs:
    def run(name: str, how: str) -> wb.Run:
        import mlx_lm

        model, tokenizer = mlx_lm.load(name)
        model.set_dtype(mx.float32)
        text = (Path(__file__).parents[1] / "README.md").read_text()
        tokens = np.reshape(tokenizer.encode(text[:2500])[: 16 * 25], (16, 25))
        data = tokens[:, :-1], tokens[:, 1:]
        return healthy.tune(model, how, data, steps=4, batch_size=2, compile=False)

    for name in PRETRAINED:
        for how in ("lora", "full"):
            yield f"{name}, {how}", functools.partial(run, name, how)


HEALTHY = {f.__name__: f for f in (oddities, architectures, benchmarks, recipes, pretrained)}


def report_healthy(group: str) -> None:
    counts = Counter[str]()
    for name, train in HEALTHY[group]():
        run = train()
        alarms = planted.alarms(run)
        counts[result := "ALARM" if alarms else "silent"] += 1
        print(f"{result:7}{name}", *alarms, flush=True)
    print(f"{group}: {dict(counts)}", flush=True)


def main() -> None:
    groups = ["planted", *HEALTHY]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(groups))
    parser.add_argument("--stats-every", type=int, help="for the planted faults")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(groups):
        parser.error(f"There is no group {unknown.pop()!r}. Choose from {', '.join(groups)}.")
    logging.getLogger("workbench").setLevel(logging.ERROR)
    for group in options.groups or groups:
        report_planted(options.stats_every) if group == "planted" else report_healthy(group)


if __name__ == "__main__":
    main()
