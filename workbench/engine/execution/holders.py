"""Places that hold a value, made to be read and set as `holder[key]`, like dicts and lists."""

import types
from typing import Any

from workbench.engine.backend.trees import like


class InTuple:
    """Lets an array inside a tuple be replaced, by replacing the tuple."""

    def __init__(self, parent: Any, key: Any) -> None:
        self._parent, self._key = parent, key

    def __getitem__(self, index: int) -> Any:
        return self._parent[self._key][index]

    def __setitem__(self, index: int, value: Any) -> None:
        old = self._parent[self._key]
        self._parent[self._key] = like(old, [*old[:index], value, *old[index + 1 :]])


class InCell:
    """Lets an enclosed variable be read and set like an item of a dict."""

    def __init__(self, cell: types.CellType) -> None:
        self._cell = cell

    def __getitem__(self, name: str) -> Any:
        return self._cell.cell_contents

    def __setitem__(self, name: str, value: Any) -> None:
        self._cell.cell_contents = value


class InSlots:
    """Does the same for an attribute of an object with `__slots__`."""

    def __init__(self, owner: object) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Any:
        return getattr(self._owner, name, None)

    def __setitem__(self, name: str, value: Any) -> None:
        object.__setattr__(self._owner, name, value)
