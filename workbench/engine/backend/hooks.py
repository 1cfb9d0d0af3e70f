"""Hooks on MLX's ops and on a model's layers, for the length of a trace.

Every hook hands its call to this thread's observer, or straight to MLX when there is none.
"""

import functools
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import mlx.core as mx
import mlx.nn as nn
from mlx.optimizers import Optimizer

from workbench.engine.backend import op_names
from workbench.engine.backend.assumptions import CLASS_HOOKS, holds
from workbench.engine.backend.internals import make_mutable
from workbench.engine.backend.observer import current, observed_by

Function = Callable[..., Any]
Patch = tuple[Any, Any, Any]  # a class, module, cell, dict or list; a key; the replacement

_ENGINE = "workbench.engine."


class Proxy:
    """What a hook has given the user in place of one of MLX's function objects, such as `like`."""

    like: Function

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "like"), name)

    def __reduce_ex__(self, protocol: object) -> Any:
        raise TypeError("cannot pickle 'function' object")  # as MLX's own say


class Receiver(Protocol):
    """What a thread's observer must offer. `op` and `overwrite` are called unobserved."""

    def op(self, name: str, function: Function, args: Any, kwargs: Any) -> Any: ...
    def overwrite(self, array: mx.array, value: mx.array) -> None: ...
    def layer(self, module: nn.Module, method: Function, args: Any, kwargs: Any) -> Any: ...
    def stream(self, stream: Any) -> AbstractContextManager[Any]: ...
    def default_device(self, real: mx.Device) -> mx.Device: ...
    def set_default_device(self, device: Any) -> None: ...
    def gpu_stream(self) -> mx.Stream: ...
    def custom_function(self, function: Function, args: Any, kwargs: Any) -> Any: ...
    def in_this_layer(self, function: Function) -> Function: ...


def _hook(original: Function, handle: Function) -> Function:
    # The getters of MLX's properties have no names to copy.
    named = [name for name in functools.WRAPPER_ASSIGNMENTS if getattr(original, name, None)]

    @functools.wraps(original, named, updated=())
    def hook(*args: Any, **kwargs: Any) -> Any:
        observer = current.observer
        return original(*args, **kwargs) if observer is None else handle(observer, args, kwargs)

    return hook


def _op(name: str, function: Function) -> Function:
    def handle(observer: Receiver, args: Any, kwargs: Any) -> Any:
        current.observer = None  # `observed_by` takes as long as MLX does to build the op.
        try:
            return observer.op(name, function, args, kwargs)
        finally:
            current.observer = observer

    return _hook(function, handle)


def _reflected_op(name: str, original: Function) -> Function:
    in_order = _op(name, lambda left, right: original(right, left))
    return _hook(original, lambda observer, args, kwargs: in_order(args[1], args[0]))


def _in_place_op(name: str, original: Function) -> Function:
    """Observers retry and replay ops, so they get one that changes nothing, then its result."""

    def on_a_copy(array: mx.array, *args: Any) -> mx.array:
        result = array.__copy__()
        original(result, *args)
        return result

    def handle(observer: Receiver, args: Any, kwargs: Any) -> mx.array:
        with observed_by(None):
            result = observer.op(name, on_a_copy, (args[0].__copy__(), *args[1:]), kwargs)
            if (result.shape, result.dtype) != (args[0].shape, args[0].dtype):
                with mx.stream(mx.cpu):
                    original(*args)  # Only the operator itself can change a handle's shape or type.
            observer.overwrite(args[0], result)
        return args[0]

    return _hook(original, handle)


_array = dict(vars(mx.array))


class _At:
    """`array.at[index]`, which unlike MLX's own lets an observer see the array and the index."""

    def __init__(self, array: mx.array, index: Any = None) -> None:
        # As in MLX, a later `+=` on the array is not seen.
        self._array, self._index = _array["__copy__"](array), index

    def __getitem__(self, index: Any) -> "_At":
        return _At(self._array, index)

    def __getattr__(self, method: str) -> Function:
        if method not in op_names.AT_METHODS:
            raise AttributeError(f"'ArrayAt' object has no attribute {method!r}")

        def scatter(array: mx.array, index: Any, value: Any) -> mx.array:
            return getattr(_array["at"].fget(array)[index], method)(value)

        return lambda value: _op(f"at.{method}", scatter)(self._array, self._index, value)


def _array_hooks() -> dict[str, Any]:
    hooks: dict[str, Any] = {"__setitem__": _in_place_op("setitem", _array["__setitem__"])}
    forms = (
        ("__{}__", op_names.BINARY_OPERATORS | op_names.OTHER_OPERATORS, _op),
        ("__r{}__", op_names.BINARY_OPERATORS, _reflected_op),
        ("__i{}__", op_names.BINARY_OPERATORS, _in_place_op),
        ("{}", op_names.METHODS, _op),
    )
    for form, names, make_hook in forms:
        for word, name in names.items():
            if (attribute := form.format(word)) in _array:
                hooks[attribute] = make_hook(name, _array[attribute])
    for attribute, name in op_names.PROPERTIES.items():
        if attribute in _array:
            hooks[attribute] = property(_op(name, _array[attribute].fget))
    hooks["at"] = property(_hook(_array["at"].fget, lambda observer, args, kwargs: _At(*args)))
    return hooks


def _taking_a_device(original: Function, for_gpu: Callable[[mx.Stream], Any]) -> Function:
    """A call that names the GPU becomes `for_gpu`, on the stream that stands for it."""

    def handle(observer: Receiver, args: Any, kwargs: Any) -> Any:
        device = next(iter((*args, *kwargs.values())), None)
        if isinstance(device, mx.Device | mx.DeviceType) and mx.Device(mx.gpu) == device:
            with observed_by(None):
                return for_gpu(observer.gpu_stream())
        return original(*args, **kwargs)

    return _hook(original, handle)


def _device_patches() -> Iterator[Patch]:
    real = mx.default_device
    yield mx, "default_device", _hook(real, lambda observer, *_: observer.default_device(real()))
    for name in ("stream", "StreamContext"):
        yield mx, name, _hook(getattr(mx, name), lambda o, args, kw: o.stream(*args, *kw.values()))
    set_default = _hook(
        mx.set_default_device, lambda o, a, kw: o.set_default_device(*a, *kw.values())
    )
    yield mx, "set_default_device", set_default
    for_gpu: dict[str, Function] = {
        "default_stream": lambda stream: stream,
        "new_stream": lambda stream: stream,
        "synchronize": mx.synchronize,
        "is_available": lambda stream: True,
    }
    for name, function in for_gpu.items():
        yield mx, name, _taking_a_device(getattr(mx, name), function)


def _mlx_patches() -> list[Patch]:
    checkpoint, call_custom = mx.checkpoint, mx.custom_function.__call__
    hooks = {id(function): _op(name, function) for _, _, name, function in op_names.FUNCTIONS}
    return [
        *((space, name, hooks[id(function)]) for space, name, _, function in op_names.FUNCTIONS),
        *((mx.array, attribute, hook) for attribute, hook in _array_hooks().items()),
        *_device_patches(),
        (
            mx,
            "checkpoint",
            _hook(checkpoint, lambda o, args, kw: checkpoint(o.in_this_layer(*args, *kw.values()))),
        ),
        (
            mx.custom_function,
            "__call__",
            _hook(
                call_custom,
                lambda o, args, kw: o.custom_function(
                    functools.partial(call_custom, args[0]), args[1:], kw
                ),
            ),
        ),
    ]


make_mutable(mx.array)
make_mutable(mx.custom_function)
_MLX_PATCHES = _mlx_patches()
_HOOK_FOR = {id(hook.__wrapped__): hook for owner, _, hook in _MLX_PATCHES if owner is not mx.array}


def layer_methods(kind: type) -> Iterator[tuple[type, str, types.FunctionType]]:
    """The methods through which a layer of this class can compute, and the class of each."""
    for owner in kind.__mro__:
        if owner not in nn.Module.__mro__:
            for name, method in vars(owner).items():
                inherited = name.startswith("__") or name in vars(nn.Module)
                if isinstance(method, types.FunctionType) and (name == "__call__" or not inherited):
                    yield owner, name, method


def _layer_hook(method: Function) -> Function:
    def handle(observer: Receiver, args: Any, kwargs: Any) -> Any:
        return observer.layer(args[0], method, args[1:], kwargs) if args else method(**kwargs)

    return _hook(method, handle)


def _model_patches(modules: list[nn.Module], functions: Iterable[object]) -> Iterator[Patch]:
    functions = list(functions)
    namespaces = [getattr(function, "__globals__", {}) for function in functions]
    for cell in (c for function in functions for c in getattr(function, "__closure__", None) or ()):
        if hook := _hook_for(_get(cell, "cell_contents")):
            yield cell, "cell_contents", hook
    for kind in {type(module) for module in modules}:
        for owner, name, method in layer_methods(kind):
            namespaces.append(method.__globals__)
            yield owner, name, _layer_hook(method)
    # Ops that were bound before the hooks went in: `from mlx.core import tanh`, the function that
    # a pooling layer keeps, `mx.tanh` as an item of a Sequential.
    holders: list[Any] = [*namespaces, *map(vars, modules)]
    holders += [item for m in modules for item in dict.values(m) if type(item) in (list, dict)]
    for holder in {id(holder): holder for holder in holders}.values():
        if isinstance(holder, dict) and str(holder.get("__name__")).startswith(_ENGINE):
            continue
        for key, value in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
            if hook := _hook_for(value):
                yield holder, key, hook


def _hook_for(value: object) -> Function | None:
    if type(value) is functools.partial and id(value.func) in _HOOK_FOR:
        return functools.partial(_HOOK_FOR[id(value.func)], *value.args, **value.keywords)
    return _HOOK_FOR.get(id(value))


def _get(owner: Any, key: Any) -> Any:
    if isinstance(owner, types.CellType):
        return None if owner == types.CellType() else owner.cell_contents
    if isinstance(owner, list):
        return owner[key] if key < len(owner) else None
    return (owner if isinstance(owner, dict) else vars(owner)).get(key)


def _set(owner: Any, key: Any, value: Any) -> None:
    if isinstance(owner, dict | list):
        owner[key] = value
    else:
        setattr(owner, key, value)


class Installed:
    """The patches in place. They come out together when the last of nested traces ends."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._users = 0
        self._originals: dict[tuple[int, Any], tuple[Patch, Any]] = {}

    @contextmanager
    def holding(self, patches: Iterable[Patch]) -> Iterator[None]:
        with self._lock:
            self._users += 1
        try:
            with self._lock:
                for patch in list(patches):
                    owner, key, hook = patch
                    if (id(owner), key) not in self._originals:
                        self._originals[id(owner), key] = patch, _get(owner, key)
                        _set(owner, key, hook)
            yield
        finally:
            with self._lock:
                self._users -= 1
                try:
                    self._remove_if_unused()
                finally:
                    self._remove_if_unused()  # again, in case Ctrl-C cut the first pass short

    def _remove_if_unused(self) -> None:
        if not self._users:
            for (owner, key, hook), original in self._originals.values():
                if _get(owner, key) is hook:
                    _set(owner, key, original)
            self._originals.clear()


_installed = Installed()


def lasting_patches(observer: object) -> list[Patch]:
    """For a whole program: every thread's ops go to `observer`, and MLX answers about devices."""
    about_devices = {name for _, name, _ in _device_patches()} - {"stream"}
    patches: list[Patch] = [(type(current), "observer", observer)]
    for owner, name, hook in _MLX_PATCHES:
        if isinstance(owner, type):
            patches += [(owner, name, hook)] * holds(CLASS_HOOKS)
        elif name not in about_devices:
            # The program may make one an attribute of a class, where MLX's own does not bind.
            patches.append((owner, name, staticmethod(hook)))
    return patches


def layer_patches(kind: type) -> list[Patch]:
    """Those that send the calls of one class of layer to the observer."""
    return [(owner, name, _layer_hook(method)) for owner, name, method in layer_methods(kind)]


@contextmanager
def intercepting(
    observer: Receiver,
    modules: Iterable[nn.Module],
    functions: Iterable[object] = (),
    *,
    optimizers: bool = False,
) -> Iterator[None]:
    """Send this thread's MLX ops, and calls of `modules`, to `observer`.

    Args:
        functions: Other code of the user's that will run, such as the objective.
        optimizers: Whether to send every optimizer's update too, as the call of a layer.
    """
    update = (Optimizer, "apply_gradients", _layer_hook(Optimizer.apply_gradients))
    patches = _MLX_PATCHES
    if not holds(CLASS_HOOKS):
        patches = [patch for patch in patches if not isinstance(patch[0], type)]
    with (
        _installed.holding([*patches, update] if optimizers else patches),
        _installed.holding(_model_patches(list(modules), functions)),
        observed_by(observer),
    ):
        yield
