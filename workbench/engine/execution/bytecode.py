"""Which names a function reads, and which it only updates, from its bytecode."""

import dis
import functools
import itertools
from dataclasses import dataclass, field
from types import CodeType

_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_DEREF")
_STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF")
_GROWING_METHODS = ("append", "add", "extend", "update")


@dataclass
class Names:
    """The attributes, globals and enclosed variables that some code uses.

    Attributes:
        read: Each name whose value the code uses, and the first line that does.
        updated: Names that it assigns or grows, as in `self.calls += 1` or `log.append(x)`.
    """

    globals: set[str] = field(default_factory=set)
    read: dict[str, str] = field(default_factory=dict)
    updated: set[str] = field(default_factory=set)

    def merge(self, other: "Names") -> None:
        self.globals |= other.globals
        self.read = other.read | self.read
        self.updated |= other.updated


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType, filename: str) -> Names:
    """The names in `code`. Equal code can stand in two files, so the cache needs `filename`."""
    names = Names()
    by_line = itertools.groupby(
        dis.get_instructions(code), lambda i: i.positions and i.positions[0]
    )
    for line, group in by_line:
        instructions = list(group)
        stored = {i.argval for i in instructions if i.opname in _STORES}
        names.updated |= stored
        # With one assignment on the line, what it loads of that name can flow nowhere else.
        assignments = sum(i.opname.startswith("STORE_") for i in instructions)
        for index, instruction in enumerate(instructions):
            if instruction.opname not in _LOADS:
                continue
            name = instruction.argval
            if instruction.opname == "LOAD_GLOBAL":
                names.globals.add(name)
            following = instructions[index + 1 : index + 3]
            if (name in stored and assignments == 1) or _changes_container(following):
                names.updated.add(name)
            else:
                names.read.setdefault(name, f"{filename}:{line}")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names.merge(names_in(constant, filename))
    return names


def _changes_container(following: list[dis.Instruction]) -> bool:
    """Whether the instructions after a load spell `.append(`, `[key] =` or `[key] +=`."""
    if following and following[0].opname in _LOADS[:2] and following[0].argval in _GROWING_METHODS:
        return True
    return len(following) == 2 and (
        following[1].opname == "STORE_SUBSCR"
        or (following[1].opname == "COPY" and following[1].arg == 2)
    )
