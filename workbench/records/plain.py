"""Any value as the dicts, lists, text and finite numbers that strict JSON can hold."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from workbench.records.rows import Rows


def plain(value: Any, non_finite: Callable[[str], Any] = str) -> Any:
    """`value` as JSON gives it back. `non_finite` replaces "NaN", "Infinity" and "-Infinity"."""
    return json.loads(json.dumps(_builtins(value)), parse_constant=non_finite)


def _builtins(value: Any) -> Any:
    if isinstance(value, Mapping):  # An optimizer's state may have keys of any type.
        return {str(key): _builtins(item) for key, item in value.items()}
    if isinstance(value, list | tuple | Rows):
        return [_builtins(item) for item in value]
    if dataclasses.is_dataclass(value):
        return msgspec.to_builtins(value, enc_hook=_builtins, str_keys=True)
    if hasattr(value, "tolist"):
        return _builtins(value.tolist())
    return value if value is None or isinstance(value, str | int | float) else str(value)
