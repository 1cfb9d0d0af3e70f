"""Stored runs, placement and fallback for a script that has never heard of the workbench."""

import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import mlx.core as mx

from workbench.engine.adoption.as_under_python import as_under_python
from workbench.engine.adoption.dispatch import Dispatcher
from workbench.engine.adoption.models import Models
from workbench.engine.adoption.runs import Runs
from workbench.engine.adoption.transforms import Transforms, before
from workbench.engine.backend.hooks import Installed, Patch, lasting_patches
from workbench.engine.backend.mlx_errors import is_refusal
from workbench.engine.backend.observer import observed_by
from workbench.engine.devices.device import logger
from workbench.engine.trainer import Trainer
from workbench.engine.watch import Session

_UNSEEN = (
    "workbench: No run was stored. A run begins when an optimizer of mlx.optimizers is given an "
    "nn.Module or the gradients of nn.value_and_grad, and that did not happen in this process."
)


@contextmanager
def adopting(
    name: str,
    runs_dir: Path,
    *,
    knows_us: bool = False,
    start_again: Callable[[BaseException], object] = lambda refusal: None,
) -> Iterator[None]:
    """Give each model that is trained inside the block a run, until a trainer or a watch is made.

    Args:
        knows_us: Whether the code comes from a process that had imported the workbench.
        start_again: Called with a refusal that no trial foresaw and that has ended the script.
    """
    process, has_handed_over = os.getpid(), False
    with ExitStack() as surroundings, ExitStack() as patches:
        if not knows_us:
            surroundings.enter_context(as_under_python())
        installed = Installed()
        models = Models(lambda more: patches.enter_context(installed.holding(more)))
        runs = Runs(name, runs_dir.absolute(), models)
        dispatcher = Dispatcher(runs)

        def end(cause: BaseException | None) -> None:
            with patches, observed_by(None):
                dispatcher.is_on = False
                if os.getpid() == process:  # A forked child must leave the runs to its parent.
                    runs.end(cause)

        def hand_over() -> None:
            nonlocal has_handed_over
            has_handed_over = True
            end(None)
            dispatcher.leave_thread()
            surroundings.close()

        def exit_at_once(real: Callable[[int], object], status: int) -> None:
            try:
                if dispatcher.is_on and threading.current_thread() is threading.main_thread():
                    end(SystemExit(status) if status else None)
            finally:
                real(status)

        patches.callback(setattr, logger, "propagate", logger.propagate)
        logger.propagate = False  # The script's own log may go to stdout, or to a file.
        fronts: list[Patch] = [
            (kind, "__init__", before(hand_over, kind.__init__)) for kind in (Trainer, Session)
        ]
        fronts.append((os, "_exit", functools.partial(exit_at_once, vars(os)["_exit"])))
        hooks = [*lasting_patches(dispatcher), *Transforms(dispatcher, runs).patches(), *fronts]
        patches.enter_context(installed.holding(hooks))
        dispatcher.enter_thread()
        cause = None
        try:
            yield
        except BaseException as error:
            is_failure = isinstance(error, SystemExit) and error.code
            reason = error.__context__ if is_failure else error  # The script may have logged it.
            if dispatcher.is_on and reason and _may_pass_elsewhere(reason):
                start_again(reason)
            cause = None if isinstance(error, SystemExit) and not error.code else error
            raise
        finally:
            if not has_handed_over:
                if not (runs.has_begun or cause) and os.getpid() == process:
                    logger.warning(_UNSEEN)
                end(cause)
                dispatcher.leave_thread()


def _may_pass_elsewhere(error: BaseException) -> bool:
    """A refusal that every device has given is raised again `from None`."""
    return is_refusal(error) and mx.default_device() == mx.gpu and not error.__suppress_context__
