"""Taking a checkpoint, and writing it so that it is either whole or absent."""

import copy
import os
import secrets
import shutil
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map_with_path

from workbench.engine.backend.calls import type_name
from workbench.engine.backend.trees import host_view
from workbench.engine.checkpoints import layout
from workbench.engine.checkpoints.contents import (
    Contents,
    FrozenArrays,
    on_cpu,
    optimizer_name,
    slots_of,
)
from workbench.errors import CheckpointError
from workbench.records.store.files import as_path, header, sync, to_json

# MLX reports a failed write as a RuntimeError.
WRITE_FAULTS = (OSError, RuntimeError)


class Snapshot:
    """A contents at one moment. No array is copied, and later steps do not alter it.

    Args:
        contents: What to take.
        extras: Plain JSON to keep with it.
        frozen: If given, the arrays that it finds unchanged are kept as fingerprints only.
        score: The figure by which a run chooses its best checkpoint. Lower is better.
    """

    def __init__(
        self,
        contents: Contents,
        extras: dict[str, Any],
        frozen: FrozenArrays | None = None,
        score: float | None = None,
    ) -> None:
        self.score = score
        self.step = extras.get("step", 0)
        self._weights: dict[str, mx.array] = {}
        self._state: dict[str, mx.array] = {}
        fingerprints = {}
        with on_cpu():
            for path, slot in slots_of(contents.model).items():
                value = slot.value
                if unchanged := frozen and frozen.fingerprint_if_unchanged(path, slot):
                    if not slot.private:
                        fingerprints[path] = {
                            "shape": value.shape,
                            "dtype": type_name(value.dtype),
                            "sha256": unchanged,
                        }
                elif slot.private:
                    self._keep(value, f"private.{path}")
                else:
                    self._weights[path] = copy.copy(value)
            self._keep(contents.masters, "masters")
            self._keep(contents.averages, "averages")
            state = self._keep(contents.optimizer.state, "optimizer")
            carried = self._keep(contents.carried and contents.carried.take(), "carried")
            around = contents.surroundings
            callbacks = self._keep(around and around.take(), "callbacks")
        self._manifest = {
            **header("checkpoint"),
            "extras": copy.deepcopy(extras),
            "optimizer": {"type": optimizer_name(contents.optimizer), "state": state},
            "carried": carried,
            **({"callbacks": callbacks} if callbacks else {}),
            "frozen": fingerprints,
            "overwritten": sorted(contents.overwritten),
        }

    @property
    def bytes(self) -> int:
        return sum(array.nbytes for file in (self._weights, self._state) for array in file.values())

    def has_the_model_of(self, other: "Snapshot") -> bool:
        """Whether the two hold the same arrays of the model, and the same layer settings."""
        with on_cpu():
            return self._model() == other._model()

    def _model(self) -> Any:
        private = {n: array for n, array in self._state.items() if n.startswith("private.")}
        # Each snapshot pins its memory, so the address stands for the values.
        arrays = {n: host_view(array).ctypes.data for n, array in (self._weights | private).items()}
        values = (self._manifest["carried"] or {}).get("values", {})
        return arrays, to_json({n: value for n, value in values.items() if n.startswith("model.")})

    def _keep(self, tree: Any, name: str) -> Any:
        """Add the arrays of `tree` to the state file. Returns `tree` with names in their place."""

        def named(path: str, leaf: Any) -> Any:
            if not isinstance(leaf, mx.array):
                return leaf
            self._state[path] = copy.copy(leaf)
            return {layout.ARRAY: path}

        return tree_map_with_path(named, tree, path=name)

    def write(self, path: Path) -> None:
        """Write, sync and rename into `path`, replacing any checkpoint that is there."""
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.parent / f".partial-{secrets.token_hex(8)}"
        partial.mkdir()
        try:
            files = {
                layout.WEIGHTS: _write_arrays(partial / layout.WEIGHTS, self._weights),
                layout.STATE: _write_arrays(partial / layout.STATE, self._state),
            }
            (partial / layout.MANIFEST).write_text(
                to_json({**self._manifest, "score": self.score, "files": files})
            )
            for written in (*partial.iterdir(), partial):
                sync(written)
            _move_into_place(partial, path)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def _write_arrays(path: Path, arrays: dict[str, mx.array]) -> dict[str, Any]:
    # MLX cannot save float64, so those arrays go as their bits.
    doubles = [name for name, array in arrays.items() if array.dtype == mx.float64]
    with on_cpu():
        bits = {name: mx.view(arrays[name], mx.uint64) for name in doubles}
        mx.save_safetensors(str(path), {**arrays, **bits}, {"format": "mlx"})
    return {**layout.file_facts(path), "float64": doubles}


def _move_into_place(new: Path, path: Path) -> None:
    old = layout.set_aside(path)
    if path.exists():
        shutil.rmtree(old, ignore_errors=True)
        path.rename(old)
    new.rename(path)
    sync(path.parent)
    if old.exists():
        for entry in old.iterdir():  # Whatever the user keeps beside a checkpoint stays.
            if not (path / entry.name).exists():
                entry.rename(path / entry.name)
        shutil.rmtree(old, ignore_errors=True)


def save(path: str | os.PathLike[str], contents: Contents, extras: dict[str, Any]) -> None:
    """Write all of `contents`, frozen weights too, as the folder `path`."""
    folder = Path(os.path.realpath(as_path(path)))
    snapshot = Snapshot(contents, extras)
    try:
        is_free = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
        if not is_free and not (folder / layout.MANIFEST).exists():
            raise CheckpointError(
                f"{folder} already exists and is not a checkpoint, so it was left alone. "
                "A checkpoint is a folder of its own: give a new name."
            )
        snapshot.write(folder)
    except WRITE_FAULTS as fault:
        raise CheckpointError(
            f"The checkpoint could not be written to {folder}: {fault}. Free some space, or "
            "choose another place."
        ) from fault
