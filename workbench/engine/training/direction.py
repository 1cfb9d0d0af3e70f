"""From the user's `monitor` and `mode` to a `Monitor`."""

import warnings
from collections.abc import Iterable, Mapping

from workbench.engine.backend.source_lines import stack_level_of_user
from workbench.engine.checkpoints.monitor import Monitor
from workbench.errors import WorkbenchError, suggest
from workbench.records.figures import mode_of

_MODES = ("auto", "min", "max")


def checked_mode(mode: object) -> str:
    if not isinstance(mode, str) or mode not in _MODES:
        raise WorkbenchError(
            f"mode={mode!r} is not 'min', 'max' or 'auto'. {suggest(mode, _MODES)}"
        )
    return mode


def checked_name(monitor: object) -> str | None:
    if not isinstance(monitor, str | None):
        raise WorkbenchError(f"monitor={monitor!r} is not a name. Try 'val_loss', with patience=.")
    return monitor or None


def monitor_for(name: str | None, mode: str, known: Mapping[str, str]) -> Monitor:
    """`known` has the modes that need no reading of a name."""
    if mode == "auto" and name:
        mode = known.get(name) or known.get(name.removeprefix("val_")) or mode_of(name) or mode
        if mode == "auto":
            warnings.warn(
                f"It is not known whether {name!r} is better when lower or higher, and lower is "
                "assumed. Pass mode='min' or mode='max'.",
                UserWarning,
                stacklevel=stack_level_of_user(),
            )
    return Monitor(name, "min" if mode == "auto" and not name else mode, is_chosen=True)


def not_recorded(who: str, name: str, names: Iterable[str]) -> WorkbenchError:
    return WorkbenchError(
        f"{who} watches {name!r}, which this run does not record. Names that start with 'val_' "
        f"need validation data. {suggest(name, names)}"
    )
