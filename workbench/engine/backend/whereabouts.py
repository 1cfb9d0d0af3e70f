"""Where the user's code stands, in a form that is the same when its script is run again."""

import dis
import itertools
import numbers
import sys
import traceback
from collections.abc import Iterator
from pathlib import PurePath
from types import FrameType
from typing import Any

from workbench.engine.backend.source_lines import is_installed, is_library

_MOST_ITEMS = 32


def whereabouts() -> list[Any]:
    """Each of the user's lines on the stack, with the variables of the `for` loops around it."""
    return [
        [frame.f_code.co_filename, line, [_plain(value) for value in _loop_values(frame)]]
        for frame, line in traceback.walk_stack(sys._getframe())
        if not (is_library(frame.f_code.co_filename) or is_installed(frame.f_code.co_filename))
    ]


def _loop_values(frame: FrameType) -> Iterator[Any]:
    code = list(dis.get_instructions(frame.f_code))
    for position, loop in enumerate(code):
        if loop.opname == "FOR_ITER" and loop.offset < frame.f_lasti < loop.argval:
            for store in itertools.takewhile(_sets_a_target, code[position + 1 :]):
                # From Python 3.13 on, one instruction may do two things.
                names = store.argval if isinstance(store.argval, tuple) else [store.argval]
                for name in names[: store.opname.count("STORE")]:
                    yield frame.f_locals.get(name, frame.f_globals.get(name))


def _sets_a_target(instruction: dis.Instruction) -> bool:
    return instruction.opname.startswith(("STORE_", "UNPACK_", "EXTENDED_ARG"))


def _plain(value: Any, depth: int = 3) -> Any:
    if isinstance(value, numbers.Number | str | PurePath):
        return str(value)
    if isinstance(value, dict | list | tuple) and depth:
        items = value.items() if isinstance(value, dict) else value
        return [_plain(item, depth - 1) for item in itertools.islice(items, _MOST_ITEMS)]
    return type(value).__name__
