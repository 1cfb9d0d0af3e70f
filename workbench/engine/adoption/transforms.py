"""Hooks on what a script trains with: gradients, updates, compilation and evaluation."""

import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.optimizers import MultiOptimizer, Optimizer

from workbench.engine.adoption.compiled import Compiled, Nesting
from workbench.engine.adoption.dispatch import Dispatcher
from workbench.engine.adoption.events import NO_MODEL, loss_event, update_event
from workbench.engine.adoption.runs import Runs
from workbench.engine.adoption.script_run import ScriptRun
from workbench.engine.adoption.steps import is_told_again
from workbench.engine.backend.hooks import Function, Patch, Proxy
from workbench.engine.backend.lookout import lookout
from workbench.engine.backend.mlx_errors import Refusal
from workbench.engine.backend.observer import observed_by
from workbench.engine.backend.trees import evaluate
from workbench.engine.devices.device import use_stream
from workbench.records.job.pulse import Suspect
from workbench.records.plan import LOSS, OPTIMIZER

_NO_NOTE = nullcontext()


def before(first: Callable[[], object], function: Function) -> Function:
    @functools.wraps(function)
    def both(*args: Any, **kwargs: Any) -> Any:
        first()
        return function(*args, **kwargs)

    return both


class _Inside(threading.local):
    """MLX's own functions call each other, and only the outermost counts."""

    update = model_gradient = False


class Transforms:
    """Each hook is given MLX's own function, and then the script's arguments."""

    def __init__(self, dispatcher: Dispatcher, runs: Runs) -> None:
        self._dispatcher, self._runs = dispatcher, runs
        self._nesting, self._inside = Nesting(dispatcher, runs), _Inside()

    def patches(self) -> Iterator[Patch]:
        handlers: list[tuple[Any, str, Function]] = [
            *((owner, "value_and_grad", self._of_model) for owner in (nn, nn.utils)),
            (mx, "value_and_grad", functools.partial(self._by_hand, True)),
            (mx, "grad", functools.partial(self._by_hand, False)),
            (mx, "vmap", lambda vmap, *args, **kw: self._hidden(vmap(*args, **kw), False)),
            (mx, "vjp", lambda vjp, *args, **kw: self._hidden(vjp, True)(*args, **kw)),
            (mx, "jvp", lambda jvp, *args, **kw: self._hidden(jvp, False)(*args, **kw)),
            (mx, "export_function", lambda real, *a, **kw: self._hidden(real, False)(*a, **kw)),
            (mx, "compile", lambda _, *args, **kw: Compiled(self._nesting, *args, **kw)),
            (mx, "eval", functools.partial(self._evaluate, True)),
            (mx, "async_eval", functools.partial(self._evaluate, False)),
            (mx.array, "__iter__", _rows),
            (Optimizer, "update", self._update),
            *((kind, "apply_gradients", self._apply) for kind in (Optimizer, MultiOptimizer)),
        ]
        for owner, name, handle in handlers:
            hook = self._hook(getattr(owner, name), handle)
            yield owner, name, staticmethod(hook) if owner is mx else hook

    def _hook(self, original: Function, handle: Function) -> Function:
        @functools.wraps(original, updated=())
        def hook(*args: Any, **kwargs: Any) -> Any:
            if self._nesting.is_on():
                return handle(original, *args, **kwargs)
            return original(*args, **kwargs)

        return hook

    # Gradients

    def _of_model(self, original: Function, model: Any, fn: Function) -> Function:
        is_module = isinstance(model, nn.Module)
        run = self._runs.guarded(self._runs.models.adopt, model) if is_module else None
        self._inside.model_gradient = True
        try:
            function = original(model, _hooked(fn))
        finally:
            self._inside.model_gradient = False
        return self._taking_gradient(function, run, True)

    def _by_hand(self, has_value: bool, original: Function, *args: Any, **kwargs: Any) -> Function:
        function = original(*args, **kwargs)
        if self._inside.model_gradient:
            return function
        return _Unbound(self._taking_gradient(function, None, has_value), function)

    def _taking_gradient(self, function: Function, run: ScriptRun | None, has_value: bool) -> Any:
        nesting, runs, dispatcher = self._nesting, self._runs, self._dispatcher
        rescued = self._for_float64(self._hidden(function, True))

        @functools.wraps(function, updated=())
        def gradient(*args: Any, **kwargs: Any) -> Any:
            if not nesting.is_on():
                return function(*args, **kwargs)
            nesting.may_begin_step()
            # A gradient by hand is taken to be for the model that the last one was for.
            owner = run or (None if dispatcher.here.run else runs.models.latest.by_hand)
            if owner and owner.model is not None:
                result = dispatcher.in_step(owner, LOSS, rescued, args, kwargs)
            else:
                result = rescued(*args, **kwargs)
            if dispatcher.here.run is None:
                runs.models.latest.differentiated = run
                if has_value and (first := _first_array(result[1])) is not None:
                    runs.models.latest.gradient = weakref.ref(first)
            if has_value:
                number, model = (run.number, run.model) if run else (NO_MODEL, None)
                self._emit(loss_event, number, model, args, *result)
            return result

        return gradient

    def _for_float64(self, function: Function) -> Function:
        """MLX copies what it differentiates on the default stream, before any op is built."""

        def rescued(*args: Any, **kwargs: Any) -> Any:
            built = self._dispatcher.here.ops
            try:
                return function(*args, **kwargs)
            except ValueError as error:
                if self._dispatcher.here.ops != built or not _is_of_float64(error):
                    raise
                self._dispatcher.note_float64("grad", error)
            with use_stream(mx.default_stream(mx.cpu)):
                return function(*args, **kwargs)

        return rescued

    def _hidden(self, transform: Function, differentiates: bool) -> Function:
        """`transform`, such that no step is seen inside it, where arrays may have no values."""
        nesting, here = self._nesting, self._dispatcher.here

        def hidden(*args: Any, **kwargs: Any) -> Any:
            here.gradients += differentiates
            try:
                with nesting.collecting():
                    return transform(*args, **kwargs)
            finally:
                here.gradients -= differentiates

        return _Unbound(hidden, transform)

    def _emit(self, make_event: Function, *args: Any) -> None:
        if event := self._runs.guarded(make_event, *args):
            self._nesting.emit([event], is_urgent=True)

    # Updates

    def _update(self, original: Function, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        model = args[0] if args else kwargs.get("model")
        gradients = args[1] if args[1:] else kwargs.get("gradients")
        return self._as_update(model, gradients, original, (optimizer, *args), kwargs)

    def _apply(self, original: Function, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        parameters = args[1] if args[1:] else kwargs.get("parameters")
        gradients = args[0] if args else kwargs.get("gradients")
        return self._as_update(parameters, gradients, original, (optimizer, *args), kwargs)

    def _as_update(
        self, model: Any, gradients: Any, original: Function, args: Any, kwargs: Any
    ) -> Any:
        if self._inside.update or self._dispatcher.here.gradients:
            return original(*args, **kwargs)
        if (run := self._runs.guarded(self._runs.models.updated, model)) is None:
            return original(*args, **kwargs)
        self._inside.update = True
        try:
            result = self._dispatcher.in_step(run, OPTIMIZER, original, args, kwargs)
        finally:
            self._inside.update = False
        latest, first = self._runs.models.latest, _first_array(gradients)
        is_latest = first is not None and first is latest.gradient()
        by_hand = gradients if latest.differentiated is None else ()
        self._emit(update_event, run.number, args[0], by_hand, is_latest)
        return result

    # Evaluation

    def _evaluate(self, waits: bool, original: Function, *trees: Any) -> None:
        """Our figures are computed with the script's, so that none keeps its graph alive."""
        loop = self._nesting.loop
        if self._nesting.frames or not loop.unevaluated:
            lookout.beat()
            return self._compute(original, trees)
        ours = list(loop.unevaluated)
        loop.unevaluated.clear()
        try:
            with lookout.noting(Suspect()) if lookout.orders.window else _NO_NOTE:
                original(*trees, ours)
        except (ValueError, RuntimeError) as error:
            if not is_told_again(error):
                raise
        else:
            return self._runs.evaluated(loop) if waits else None
        # The fault may lie in a loss that the script itself never asks for.
        return self._compute(original, trees)

    def _compute(self, compute: Function, trees: tuple[Any, ...]) -> None:
        try:
            compute(*trees)
        except ValueError as error:
            if not _is_of_float64(error):
                raise
            with observed_by(None):
                evaluate(trees, compute)
            self._dispatcher.note_float64("eval", error)


class _Unbound(Proxy):
    """Calls `function` and looks like `like`, which as one of MLX's does not bind as a method."""

    def __init__(self, function: Function, like: Function) -> None:
        self._function, self.like = function, like

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


def _rows(original: Function, array: mx.array) -> Iterator[mx.array]:
    """MLX's iterator slices on the default stream, where no hook sees it."""
    if array.dtype != mx.float64 or not array.ndim:
        return original(array)
    array = array.__copy__()
    return (array[row] for row in range(len(array)))


def _first_array(tree: Any) -> mx.array | None:
    if isinstance(tree, dict | list | tuple):
        found = map(_first_array, tree.values() if isinstance(tree, dict) else tree)
        return next((array for array in found if array is not None), None)
    return tree if isinstance(tree, mx.array) else None


def _hooked(function: Function) -> Function:
    """A method of a layer that was bound before its class had hooks, bound anew."""
    if inspect.ismethod(function):
        now = getattr(function.__self__, function.__name__, None)
        if getattr(now, "__wrapped__", None) is function.__func__:
            return now  # type: ignore[return-value]
    return function


def _is_of_float64(error: Exception) -> bool:
    return Refusal.of(error, "gpu").is_of_float64
