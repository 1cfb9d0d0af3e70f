"""The process in which the user's code runs. Each one starts that code from its first line."""

import builtins
import faulthandler
import functools
import linecache
import os
import pickle
import random
import runpy
import signal
import sys
import threading
import traceback
import types
import zipfile
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path

import mlx.core as mx
import numpy as np

from workbench.engine.adoption import adopting
from workbench.engine.backend import source_lines
from workbench.engine.backend.lookout import lookout
from workbench.engine.training.supervised import take_over_job
from workbench.records.job.pulse import Pulse
from workbench.records.store import stack
from workbench.supervisor.job import ERROR, FUNCTION, REFUSAL, Job
from workbench.supervisor.sources import Sources
from workbench.supervisor.vitals import reporting

_HOOKS = ("workbench.engine.adoption", "workbench.engine.backend.hooks")


def main(folder: Path, guard: int) -> None:
    os.write(guard, f"{os.getpid()}\n".encode())
    os.close(guard)
    job, pulse = Job.read(folder), Pulse(folder)
    last_words = os.open(folder / stack.FILE, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    faulthandler.enable(last_words)
    faulthandler.register(signal.SIGURG, last_words)
    lookout.connect(folder, pulse)
    take_over_job(folder)
    if mx.default_device() == mx.gpu:
        lookout.note_gpu()
    if lookout.orders.is_uncompiled:
        mx.disable_compile()
    if lookout.orders.outside_on_cpu:
        mx.set_default_device(mx.cpu)
    _seed(job.seed)
    start_again = functools.partial(_start_again, folder)
    adoption = adopting(job.name, Path("runs"), knows_us=not job.words, start_again=start_again)
    try:
        with reporting(pulse), adoption:
            (_run_script if job.words else _run_function)(job, folder)
            # Python's own wait for the threads that still train would come after their runs' end.
            vars(threading)["_shutdown"]()
    except BaseException as error:
        has_words = not isinstance(error, SystemExit) or isinstance(error.code, str)
        if lookout.orders.placeholder and has_words:
            lines = [*traceback.format_exception_only(error), source_lines.raising_line(error)]
            (folder / ERROR).write_text("".join(lines).strip(), errors="replace")
        sys.excepthook = functools.partial(_without_our_frames, sys.excepthook)
        raise
    finally:
        pulse.end()


def _start_again(folder: Path, refusal: BaseException) -> None:
    """A script's step cannot be undone, so the supervisor has to treat the refusal as a crash."""
    if not lookout.orders.outside_on_cpu:  # Otherwise the script itself insists on the GPU.
        reason = str(refusal).strip().partition("\n")[0]
        (folder / REFUSAL).write_text(f"The GPU refused an op ({reason})")
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        os.kill(os.getpid(), signal.SIGKILL)


def _seed(seed: int) -> None:
    mx.random.seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    # This is where `default_rng()` gets its seed. A forked data loader must get others.
    module = np.random.bit_generator
    restore = functools.partial(setattr, module, "randbits", module.randbits)  # type: ignore[attr-defined]
    module.randbits = random.Random(f"entropy {seed}").getrandbits  # type: ignore[attr-defined]
    os.register_at_fork(after_in_child=restore)


def _new_main() -> dict[str, object]:
    main = types.ModuleType("__main__")
    _kept.append(sys.modules["__main__"])
    sys.modules["__main__"] = main
    vars(main).update(__builtins__=builtins, __annotations__={})
    return vars(main)


_kept: list[object] = []


def _run_script(job: Job, folder: Path) -> None:
    target, sys.argv[:] = job.words[0], job.words
    sources, main = Sources(folder), _new_main()
    sources.install()
    if job.is_module:
        sys.path.insert(0, os.getcwd())
        # Python's own -m calls this. The public functions run in a module that does not last.
        vars(runpy)["_run_module_as_main"](target)
    elif os.path.isdir(target) or zipfile.is_zipfile(target):
        sys.path.insert(0, os.path.abspath(target))
        vars(runpy)["_run_module_as_main"]("__main__", False)
    else:
        file = os.path.abspath(target)
        sys.path.insert(0, os.path.dirname(os.path.realpath(file)))
        main.update(__file__=file, __cached__=None, __loader__=SourceFileLoader("__main__", file))
        exec(compile(sources.read(file), file, "exec", dont_inherit=True), main)


def _run_function(job: Job, folder: Path) -> None:
    sys.path[:], sys.argv[:] = job.path, [job.name]
    for file, (name, text) in job.cells.items():
        source_lines.cell_names[file] = name
        linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    Sources(folder).install()
    _new_main()["__session__"] = job.notebook
    with (folder / FUNCTION).open("rb") as pickled:
        function, args, kwargs = pickle.load(pickled)
    function(*args, **kwargs)


def _without_our_frames(hook: object, kind: type, error: BaseException, frames: object) -> None:
    frames = error.__traceback__
    while frames and frames.tb_next and _is_ours(frames.tb_frame.f_code.co_filename):
        frames = frames.tb_next
    is_last = frames and _is_ours(frames.tb_frame.f_code.co_filename)  # as a SyntaxError is
    error = error.with_traceback(None if is_last else _without_hooks(frames))
    # Python's own hook reads lines from files, and a cell has none.
    if hook is sys.__excepthook__ and source_lines.cell_names:
        hook = traceback.print_exception
    hook(kind, error, error.__traceback__)  # type: ignore[operator]


def _without_hooks(frames: types.TracebackType | None) -> types.TracebackType | None:
    """A plain script's calls pass through ours, which would double the length of its traceback."""
    kept = []
    while frames:
        if not frames.tb_frame.f_globals.get("__name__", "").startswith(_HOOKS):
            kept.append(frames)
        frames = frames.tb_next
    for each in reversed(kept):
        each.tb_next, frames = frames, each
    return frames


def _is_ours(file: str) -> bool:
    return file == "<frozen runpy>" or source_lines.is_engine(file)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
