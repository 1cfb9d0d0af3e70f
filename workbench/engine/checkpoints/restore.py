"""Finding a whole checkpoint, checking that it fits, and only then putting it in place."""

import os
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import msgspec
from mlx.optimizers import Optimizer
from mlx.utils import tree_map

from workbench.engine.backend.calls import type_name
from workbench.engine.checkpoints import layout
from workbench.engine.checkpoints.contents import (
    Contents,
    Weights,
    fingerprint,
    on_cpu,
    optimizer_name,
    slots_of,
)
from workbench.engine.step.phases import Phases
from workbench.errors import CheckpointError
from workbench.records.store.files import Damaged, as_path, read_versioned, reading
from workbench.records.store.reader import is_run, no_run

Check = Callable[[dict[str, Any]], object]


def load(path: str | os.PathLike[str], contents: Contents, check: Check) -> dict[str, Any]:
    """Restore `contents` from a checkpoint, or from the latest whole one of a run.

    `check` receives the checkpoint's extras, which are also returned. If it raises, or anything
    is wrong, `contents` is unchanged.
    """
    checkpoint = find(as_path(path))
    checkpoint.restore(contents, check, resuming=False)
    return checkpoint.extras


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint that was read into memory and found whole."""

    folder: Path
    extras: dict[str, Any]
    weights: dict[str, mx.array]
    private: dict[str, mx.array]
    masters: dict[str, mx.array]
    averages: dict[str, mx.array]
    frozen: dict[str, tuple[tuple[int, ...], str, str]]
    overwritten: set[str]
    optimizer_type: str
    optimizer_state: dict[str, Any]
    carried: dict[str, Any] | None
    callbacks: dict[str, Any] | None

    def restore(self, contents: Contents, check: Check, *, resuming: bool) -> None:
        self._require_fit(contents)
        check(self.extras)
        with on_cpu(), ExitStack() as stack:
            if contents.carried and self.carried and resuming:
                links = self.carried.get("handles", {})
                stack.enter_context(contents.carried.handles.reconnecting(links))
            if contents.surroundings and self.callbacks:
                contents.surroundings.restore(self.callbacks, self.extras["batches"] > 0)
            if resuming:
                contents.overwritten.update(self._trained_but_frozen(contents))
            self.all_weights.put(contents, everything=resuming)
            _set_state(contents.optimizer, self.optimizer_state, contents.model)
            contents.overwritten.update(self.overwritten)

    def _trained_but_frozen(self, contents: Contents) -> list[str]:
        """What the user has frozen since it was trained. A new model cannot make that again."""
        return [
            path
            for path, slot in slots_of(contents.model).items()
            if slot.frozen and path in self.weights
            if fingerprint(slot.value) != fingerprint(self.weights[path])
        ]

    @property
    def all_weights(self) -> Weights:
        return Weights(self.weights | self.private, self.masters, self.averages, self.carried)

    def _require_fit(self, contents: Contents) -> None:
        slots = slots_of(contents.model)
        mine = {path: slot.value for path, slot in slots.items() if not slot.private}
        stored = {
            path: (array.shape, type_name(array.dtype)) for path, array in self.weights.items()
        }
        stored |= {path: (shape, dtype) for path, (shape, dtype, _) in self.frozen.items()}
        differences = [f"{path} is only in the checkpoint" for path in stored if path not in mine]
        for path, array in mine.items():
            if path not in stored:
                differences.append(f"{path} is only in the model")
                continue
            (shape, dtype), own = stored[path], type_name(array.dtype)
            # An optimizer such as Adam makes floats of an integer table that is not frozen.
            if shape != array.shape or (dtype != own and "float" not in dtype):
                differences.append(
                    f"{path} is {dtype} {shape} in the checkpoint but {own} {array.shape} here"
                )
        if differences:
            raise CheckpointError(
                f"{self.folder} is a checkpoint of another model: {_some(differences)}. "
                "Build the model as it was built for that run."
            )
        if self.optimizer_type != optimizer_name(contents.optimizer):
            raise CheckpointError(
                f"{self.folder} was trained with the optimizer {self.optimizer_type}, and this "
                f"trainer has {optimizer_name(contents.optimizer)}. Use the same one, or take the "
                f"weights alone with `model.load_weights({str(self.folder / layout.WEIGHTS)!r})`."
            )
        with on_cpu():
            changed = [
                path
                for path, (*_, known) in self.frozen.items()
                if fingerprint(mine[path]) != known
            ]
        if changed:
            raise CheckpointError(
                f"{self.folder} was trained with other frozen weights: {_some(changed)}. A run "
                "keeps only a fingerprint of those. Give the model the same frozen weights first, "
                "by loading them, or by seeding MLX as before if they are random."
            )


def _some(items: list[str], most: int = 12) -> str:
    return "; ".join(items[:most]) + (f"; and {len(items) - most} more" if items[most:] else "")


def _with_keys_of(model: Any, state: Any) -> Any:
    """JSON's keys are text, and a model may keep layers under others, such as integers."""
    if isinstance(state, dict) and isinstance(model, dict):
        keys = {str(key): key for key in model}
        pairs = ((keys.get(name, name), item) for name, item in state.items())
        return {key: _with_keys_of(model.get(key), item) for key, item in pairs}
    if isinstance(state, list) and isinstance(model, list):
        return [*map(_with_keys_of, model, state), *state[len(model) :]]
    return state


def _set_state(optimizer: Optimizer, state: dict[str, Any], layer: Any = None) -> None:
    """`layer` is the one that the optimizer is given."""
    if isinstance(optimizer, Phases):
        for phase, inner_state in zip(optimizer.firsts(), state["states"], strict=True):
            _set_state(phase.optimizer, inner_state, phase.under_root(layer))
        return
    if hasattr(optimizer, "optimizers"):
        for inner, inner_state in zip(optimizer.optimizers, state["states"], strict=True):
            _set_state(inner, inner_state)
        return
    # The same dict, as a compiled function may have captured it. Assigning it makes the optimizer
    # fill in the state of any parameter that has none yet.
    own = optimizer.state
    own.clear()
    own.update(_with_keys_of(layer, state))
    optimizer.state = own


def find(path: Path) -> Checkpoint:
    """The checkpoint that `path` is or lies in, or the latest whole one of the run that it is."""
    if path.name in (layout.MANIFEST, layout.WEIGHTS, layout.STATE) and os.path.isfile(path):
        path = path.parent
    if path.name == layout.CHECKPOINTS and is_run(path.parent):
        path = path.parent
    if is_run(path):
        return _latest_whole(path)
    for folder in (path, layout.set_aside(path)):
        if any(os.path.isfile(folder / name) for name in (layout.MANIFEST, layout.STATE)):
            return read(Path(os.path.realpath(folder)))
    if os.path.isfile(path):
        raise CheckpointError(
            f"{path} is a file, and a checkpoint is a folder: a run's, or one that `trainer.save` "
            "wrote. For a file of weights alone, use `model.load_weights`."
        )
    raise no_run(path, "run or checkpoint")


def weights_at(run: Path, step: int) -> Weights | None:
    """Those of a run's earliest whole checkpoint after `step`, if it has kept one."""
    for folder in reversed(layout.checkpoints_in(run)):
        with suppress(CheckpointError):
            if layout.step_of(folder) == step:
                return read(folder).all_weights
    return None


def _latest_whole(run: Path) -> Checkpoint:
    problems: list[Damaged] = []
    for folder in layout.checkpoints_in(run):
        try:
            checkpoint = read(folder)
        except Damaged as problem:
            problems.append(problem)
            continue
        if problems:
            warnings.warn(
                f"The latest checkpoint is damaged, so the earlier {folder.name} is used. "
                f"{problems[0]}",
                RuntimeWarning,
                stacklevel=4,
            )
        return checkpoint
    if problems:
        raise CheckpointError(f"No checkpoint of the run in {run} is whole. {problems[0]}")
    raise CheckpointError(
        f"The run in {run} has curves but no checkpoint. `load_run` opens it; to train, start a "
        "new run."
    )


def verified_manifest(folder: Path) -> dict[str, Any]:
    """The manifest of a checkpoint whose files are as they were written."""
    manifest = read_versioned(folder / layout.MANIFEST, "checkpoint")
    for name in (layout.WEIGHTS, layout.STATE):
        with reading(folder / layout.MANIFEST):
            size, checksum = (manifest["files"][name][key] for key in ("bytes", "crc32"))
        with reading(folder / name):
            found = layout.file_facts(folder / name)
            if found["bytes"] != size:
                raise ValueError(f"it has {found['bytes']} bytes, not {size}")
            if found["crc32"] != checksum:
                raise ValueError("its checksum differs")
    return manifest


def read(folder: Path) -> Checkpoint:
    manifest = verified_manifest(folder)
    with reading(folder / layout.MANIFEST):
        weights, state = (
            _read_arrays(folder / name, manifest["files"][name]["float64"])
            for name in (layout.WEIGHTS, layout.STATE)
        )
        extras = dict(manifest["extras"])
        msgspec.convert(
            [extras["step"], extras["epochs_done"], extras.get("rows_done", 0)], list[layout.Count]
        )
        return Checkpoint(
            folder=folder,
            extras=extras,
            weights=weights,
            private=_under("private.", state),
            masters=_under("masters.", state),
            averages=_under("averages.", state),
            frozen={
                path: (tuple(facts["shape"]), str(facts["dtype"]), facts["sha256"])
                for path, facts in manifest["frozen"].items()
            },
            overwritten=set(manifest["overwritten"]),
            optimizer_type=manifest["optimizer"]["type"],
            optimizer_state=dict(_with_arrays(manifest["optimizer"]["state"], state)),
            carried=_with_arrays(manifest.get("carried"), state),  # Format 1 has none.
            callbacks=_with_arrays(manifest.get("callbacks"), state),
        )


def _read_arrays(path: Path, doubles: list[str]) -> dict[str, mx.array]:
    with on_cpu():
        arrays: Any = mx.load(str(path))
        arrays |= {name: mx.view(arrays[name], mx.float64) for name in doubles}
        mx.eval(arrays)  # Loading is lazy, and the file may be replaced later.
    return arrays


def _under(prefix: str, arrays: dict[str, mx.array]) -> dict[str, mx.array]:
    return {name[len(prefix) :]: array for name, array in arrays.items() if name.startswith(prefix)}


def _with_arrays(tree: Any, arrays: dict[str, mx.array]) -> Any:
    def is_name(node: Any) -> bool:
        return isinstance(node, dict) and layout.ARRAY in node

    return tree_map(lambda n: arrays[n[layout.ARRAY]] if is_name(n) else n, tree, is_leaf=is_name)
