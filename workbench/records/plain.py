"""Any value as the dicts, lists, text and finite numbers that strict JSON can hold."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from workbench.records.rows import Rows


def plain(value: Any, non_finite: Callable[[str], Any] = str) -> Any:
    """`value` as JSON gives it back. `non_finite` replaces "NaN", "Infinity" and "-Infinity"."""
    builtins = msgspec.to_builtins(value, enc_hook=_builtin, str_keys=True)
    return json.loads(json.dumps(builtins), parse_constant=non_finite)


def _builtin(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    return list(value) if isinstance(value, Rows) else str(value)
