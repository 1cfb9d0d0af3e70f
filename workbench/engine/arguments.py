"""Checks of the numbers and words that users pass as arguments."""

import math
import numbers
import re
import reprlib
from typing import Any

from workbench.errors import WorkbenchError, suggest

_SIZE = re.compile(r"(?P<number>\d+\.?\d*|\.\d+) *(?P<prefix>[kmgt]?)(?P<binary>i?)b?", re.I)
# A smaller number was meant as gigabytes, or as a share.
_FEWEST_BYTES = 1000


def whole_number(
    name: str, value: object, minimum: int = 1, error: type[WorkbenchError] = WorkbenchError
) -> int:
    """`value` as an `int`. Whole floats count, since R passes 32 as one; booleans do not."""
    number = _finite_number(value)
    if number is None or number != int(number) or number < minimum:
        raise error(
            f"{name}={reprlib.repr(value)} is not allowed. "
            f"Give a whole number of at least {minimum}."
        )
    return int(number)


def real_number(
    name: str,
    value: object,
    *,
    minimum: float | None = None,
    above: float | None = None,
    below: float | None = None,
    error: type[WorkbenchError] = WorkbenchError,
) -> float:
    """`value` as a finite `float`. It may equal `minimum`, but not `above` or `below`."""
    number = _finite_number(value)
    if (
        number is None
        or (minimum is not None and number < minimum)
        or (above is not None and number <= above)
        or (below is not None and number >= below)
    ):
        limits = {"of at least": minimum, "above": above, "below": below}
        rule = " and".join(f" {words} {at:g}" for words, at in limits.items() if at is not None)
        raise error(f"{name}={reprlib.repr(value)} is not allowed. Give a finite number{rule}.")
    return float(number)


def byte_size(name: str, value: object) -> int:
    """A number of bytes, or a text such as "6GB", as an `int`."""
    number = _finite_number(value)
    if isinstance(value, str) and (match := _SIZE.fullmatch(value.strip())):
        power = " kmgt".index(match["prefix"].lower() or " ")
        number = float(match["number"]) * (1024 if match["binary"] else 1000) ** power
    if number is None or not _FEWEST_BYTES <= number < 2**62:
        raise WorkbenchError(
            f"{name}={reprlib.repr(value)} is not allowed. Give a number of bytes, of at least "
            f"{_FEWEST_BYTES}, or a text such as '6GB', '512 MB' or '1.5GiB'."
        )
    return int(number)


def one_of(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        listed = " or ".join(map(repr, choices))
        raise WorkbenchError(f"{name}={value!r} is not {listed}. {suggest(value, choices)}")
    return value


def _finite_number(value: Any) -> Any:
    if getattr(value, "shape", None) == ():  # A NumPy, MLX or PyTorch scalar.
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return None
    try:
        return value if math.isfinite(value) else None
    except OverflowError:
        return None
