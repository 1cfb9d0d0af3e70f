"""The `workbench` command."""

import argparse
import dataclasses
import inspect
import json
import math
import os
import shlex
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import workbench as wb
from workbench.board import terminal
from workbench.board.listing import runs_folder
from workbench.engine.devices.device import device_name
from workbench.engine.training import live_runs
from workbench.errors import suggest
from workbench.recipes import RECIPES, Outcome, load_recipe
from workbench.records.run import record_of

# The options of `train` that only some recipes have.
_RECIPE_OPTIONS = ("data", "target", "large", "epochs", "steps", "resume")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    arguments = _parser().parse_args(argv)
    arguments.words = list(sys.argv[1:] if argv is None else argv)
    try:
        return arguments.command(arguments)
    except (wb.WorkbenchError, OSError) as error:
        print(f"workbench: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        notes = getattr(interrupt, "__notes__", ())
        print("workbench: interrupted", *notes, sep="\n", file=sys.stderr)
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="workbench", description="A workbench for MLX models.")
    parser.add_argument("--version", action="version", version=version("mlx-workbench"))
    commands = parser.add_subparsers(title="commands", required=True)

    def add(command: Callable[[argparse.Namespace], int]) -> argparse.ArgumentParser:
        name, summary = command.__name__.lstrip("_"), command.__doc__
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(command=command)
        return subparser

    lab = add(_lab)
    lab.add_argument("folder", nargs="?", default="notebooks", help="default: ./notebooks")
    lab.add_argument("--port", type=_whole(0, 65535), help="default: the first free one from 8888")
    lab.add_argument("--no-browser", action="store_true", help="only print the address")

    train = add(_train)
    train.add_argument("recipe", help="; ".join(f"{n}: {text}" for n, text in RECIPES.items()))
    train.add_argument("--data", metavar="PATH", help="your own file or folder")
    train.add_argument("--target", metavar="COLUMN", help="a name, or a number counted from 1")
    length = train.add_mutually_exclusive_group()
    length.add_argument("--epochs", type=_whole(1), metavar="N")
    length.add_argument("--steps", type=_whole(1), metavar="N")
    train.add_argument("--large", action="store_true", default=None, help="the published network")
    train.add_argument("--device", default="auto", help="gpu, cpu or auto (the default)")
    train.add_argument("--simulate-gpu", action="store_true", help="use the stand-in for the GPU")
    train.add_argument("--seed", type=_whole(0), metavar="N", help="default: 0")
    train.add_argument("--resume", metavar="RUN", help="go on with a stored run, to its own length")
    train.add_argument("--runs-dir", default="runs", metavar="FOLDER", help="default: ./runs")
    train.add_argument("--json", action="store_true", help="end with the figures on one line")

    run = add(_run)
    run.usage = "workbench run [--detach] (SCRIPT | -m MODULE) [ARGS]"
    run.add_argument("--detach", action="store_true", help="return at once; store the output")
    run.add_argument("-m", action="store_true", dest="is_module", help="run a module")
    run.add_argument("script", nargs=argparse.REMAINDER, help="a script, and its arguments")

    board = add(_board)
    board.add_argument("folder", nargs="?", help="where the runs are stored; default: ./runs")
    board.add_argument(
        "--port", type=_whole(0, 65535), help="default: the first free one from 8899"
    )
    board.add_argument("--no-browser", action="store_true", help="only print the address")

    add(_runs).add_argument("folder", nargs="?", help="where the runs are stored; default: ./runs")

    stop = add(_stop)
    stop.add_argument("run", help="a run's folder, or its name as `workbench runs` lists it")
    stop.add_argument("--runs-dir", metavar="FOLDER", help="where to find a name; default: ./runs")

    add(_doctor).add_argument("--json", action="store_true", help="for a bug report")

    report = add(_report)
    report.add_argument("run", help="a run's folder")
    report.add_argument("-o", "--output", metavar="FILE", help="default: report.html in the run")
    return parser


def _whole(lowest: int, highest: int = 2**31 - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not lowest <= float(text) <= highest:
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a whole number from {lowest} to {highest:,}"
            )
        return int(text)

    return parse


def _lab(arguments: argparse.Namespace) -> int:
    """Copy the notebooks to a folder, keeping any already there, and start JupyterLab in it."""
    folder = Path(arguments.folder).expanduser().resolve()
    if folder.exists() and not folder.is_dir():
        raise wb.WorkbenchError(f"{folder} is a file. Give a folder for the notebooks.")
    folder.mkdir(parents=True, exist_ok=True)
    package = Path(wb.__file__).parent
    # A wheel has the notebooks inside the package, and a checkout has them beside it.
    home = package if (package / "notebooks").is_dir() else package / ".."
    for notebook in sorted(home.glob("notebooks/*.ipynb")):
        if not os.path.lexists(folder / notebook.name):
            shutil.copyfile(notebook, folder / notebook.name)

    # Jupyter makes the token, since it prints only one of its own making.
    command = [sys.executable, "-m", "jupyterlab"]
    command += ["--LabApp.default_url=/lab/tree/quickstart.ipynb", f"--ServerApp.root_dir={folder}"]
    command += [] if arguments.port is None else [f"--port={arguments.port}"]
    command += ["--no-browser"] if arguments.no_browser else []
    command += ["--allow-root"] if os.geteuid() == 0 else []  # As in a container.
    environment = {
        **os.environ,
        # The kernel must be this environment's, even if it was never activated.
        "JUPYTER_PREFER_ENV_PATH": "1",
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]),
    }
    os.execve(sys.executable, command, environment)


def _train(arguments: argparse.Namespace) -> int:
    """Train one of the worked models in the terminal."""
    name = arguments.recipe
    if name not in RECIPES:
        raise wb.WorkbenchError(f"There is no recipe called {name!r}. {suggest(name, RECIPES)}")
    train = load_recipe(name).train
    accepted = [key for key in _RECIPE_OPTIONS if key in inspect.signature(train).parameters]
    given = {
        key: value for key in _RECIPE_OPTIONS if (value := getattr(arguments, key)) is not None
    }
    for key in given.keys() - accepted:
        listed = ", ".join(f"--{key}" for key in accepted)
        raise wb.WorkbenchError(f"The {name} recipe has no use for --{key}. It takes {listed}.")

    # A recipe's schedule and its split of the data depend on the length and the seed.
    stored = record_of(wb.load_run(arguments.resume)).settings if arguments.resume else {}
    if not given.keys() & {"epochs", "steps"}:
        given |= {key: stored[key] for key in ("epochs", "steps") if stored.get(key)}
    with _naming_the_run(arguments):
        outcome = train(
            **given,
            seed=(stored.get("seed") or 0) if arguments.seed is None else arguments.seed,
            device=arguments.device,
            gpu=wb.SimulatedGPU() if arguments.simulate_gpu else None,
            runs_dir=arguments.runs_dir,
        )
    summary = _summarise(arguments, outcome)
    if arguments.json:
        print(json.dumps(summary))
    else:
        for key, value in {**summary, "fallbacks": len(outcome.run.fallbacks)}.items():
            print(f"{key:<14} {f'{value:.4g}' if isinstance(value, float) else value}")
    return 0


@contextmanager
def _naming_the_run(arguments: argparse.Namespace) -> Iterator[None]:
    """Add the run's folder to an interrupt, with the command that resumes it."""
    runs: dict[str, wb.Run] = {}
    live_runs.changed.connect(note := lambda: runs.update(live_runs.by_id()))
    try:
        yield
    except KeyboardInterrupt as interrupt:
        for folder in (str(run.path) for run in runs.values() if run.path):
            again = [] if arguments.resume else ["--resume", folder]
            command = shlex.join(["workbench", *arguments.words, *again])
            interrupt.add_note(f"The run is in {folder}. To go on with it:\n  {command}")
        raise
    finally:
        live_runs.changed.disconnect(note)


def _summarise(arguments: argparse.Namespace, outcome: Outcome) -> dict[str, Any]:
    run = outcome.run
    hardware = record_of(run).hardware
    figures = {**outcome.figures, "step_ms": run.step_ms, "seconds": run.seconds}
    return {
        "recipe": arguments.recipe,
        "data": outcome.data,
        "device": "gpu" if hardware.gpu and device_name(arguments.device) != "cpu" else "cpu",
        "simulated": hardware.simulated,
        "steps": run.step,
        # JSON has no NaN.
        **{key: float(value) if math.isfinite(value) else None for key, value in figures.items()},
        "fallbacks": [dataclasses.asdict(row) for row in run.fallbacks],
        "run": str(run.path),
    }


def _run(arguments: argparse.Namespace) -> int:
    """Run any MLX script under a supervisor, which stores its runs and cures its crashes."""
    from workbench.supervisor import script

    return script.run(arguments.script, arguments.is_module, arguments.detach)


def _board(arguments: argparse.Namespace) -> int:
    """Show the stored runs and their live dashboards in a browser, with no notebook."""
    from workbench.board.server import serve

    serve(runs_folder(arguments.folder), arguments.port, open_browser=not arguments.no_browser)
    return 0


def _runs(arguments: argparse.Namespace) -> int:
    """List the stored runs, the live ones first."""
    terminal.list_runs(runs_folder(arguments.folder))
    return 0


def _stop(arguments: argparse.Namespace) -> int:
    """End a live run after its current step, keeping its weights."""
    terminal.stop_run(arguments.run, runs_folder(arguments.runs_dir))
    return 0


def _doctor(arguments: argparse.Namespace) -> int:
    """Describe this machine's devices, and test them."""
    from workbench import doctor

    return doctor.main(as_json=arguments.json)


def _report(arguments: argparse.Namespace) -> int:
    """Write a stored run as one HTML file that opens with no network."""
    run = wb.load_run(arguments.run)
    print(run.to_html(arguments.output or Path(run.path or ".", "report.html")))
    return 0
