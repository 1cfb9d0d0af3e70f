"""`launch`, which sends a function to a supervised process."""

import inspect
import linecache
import marshal
import os
import pickle
import reprlib
import shutil
import sys
from collections.abc import Callable
from importlib import import_module
from typing import IO, Any

from workbench.engine.backend.source_lines import shown_name
from workbench.engine.training.provenance import script
from workbench.errors import WorkbenchError
from workbench.records.run import Run
from workbench.records.store.reader import follow_job
from workbench.supervisor.detached import detach
from workbench.supervisor.job import FUNCTION, Job, new_folder

_SPACES = ("core", "nn", "core.linalg", "core.fft", "core.random", "core.fast", "nn.losses")


def launch(function: Callable[..., object], /, *args: Any, **kwargs: Any) -> Run:
    """Call `function` in a supervised process that outlives this one, and return at once.

    After a crash or a hang, the op at fault moves to the other device and the run resumes. The
    function, its arguments and the variables that it uses are copied, so a model of this process
    stays as it is. The weights are in the run's folder, and so is the output.

    Args:
        function: One that builds a trainer and calls `fit`. It may be defined in a notebook.

    Returns:
        Its run, and in turn each that it begins later. That is live until the function ends.

    Example:
        >>> run = wb.launch(train, lr=1e-3)
        >>> await run
        >>> trainer.load(run.path)
    """
    _require_a_call(function, args, kwargs)
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    path, cells = [os.path.abspath(each) for each in sys.path], dict[str, tuple[str, str]]()
    job = Job(name, path=path, cells=cells, notebook=script())
    folder = new_folder()
    try:
        with (folder / FUNCTION).open("wb") as file:
            _pickle(file, cells, (function, args, kwargs), name)
        job.write(folder)
        return follow_job(detach(folder, name))
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _require_a_call(function: Any, args: Any, kwargs: Any) -> None:
    waits = inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function)
    if waits or not callable(function):
        raise WorkbenchError(
            f"launch was given {reprlib.repr(function)}, and needs a plain function that calls "
            "fit. Pass it uncalled, with its arguments after it: wb.launch(train, lr=1e-3)."
        )
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise WorkbenchError(
            f"The arguments do not fit the function's, {inspect.signature(function)}: {error}. "
            "Pass them after it, as in wb.launch(train, lr=1e-3)."
        ) from None
    except ValueError:  # It has no signature to read.
        pass


def _pickle(file: IO[bytes], cells: dict[str, tuple[str, str]], content: Any, name: str) -> None:
    import cloudpickle

    spaces = {f"mlx.{space}": vars(import_module(f"mlx.{space}")) for space in _SPACES}
    # MLX's ops, activations and types cannot be pickled, so they go by their names.
    named = {id(v): (space, n) for space, names in spaces.items() for n, v in names.items()}
    types = {repr(v): v for v in spaces["mlx.core"].values() if type(v).__name__ == "Dtype"}

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            kind = type(value)
            if kind.__module__.startswith(("mlx.core", "nanobind")):
                same = types.get(repr(value), value) if kind.__name__ == "Dtype" else value
                if id(same) in named:
                    return _from_mlx, named[id(same)]
                if kind.__name__ == "Device":
                    return kind, (value.type,)
            if inspect.iscode(value):  # cloudpickle would drop its file, which messages name.
                _note_cell(cells, value.co_filename)
                return marshal.loads, (marshal.dumps(value),)
            return super().reducer_override(value)

    try:
        Pickler(file, pickle.HIGHEST_PROTOCOL).dump(content)
    except (pickle.PicklingError, TypeError, RecursionError) as error:
        raise WorkbenchError(
            f"{name} or an argument uses something that cannot be sent to another process "
            f"({error}). Make such things inside the function: trainers, compiled functions, "
            "generators and open files."
        ) from error


def _from_mlx(space: str, name: str) -> Any:
    return getattr(import_module(space), name)


def _note_cell(cells: dict[str, tuple[str, str]], file: str) -> None:
    if file not in cells and shown_name(file) != file:
        cells[file] = shown_name(file), "".join(linecache.getlines(file))
