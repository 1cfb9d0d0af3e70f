"""The errors that the workbench raises. Each message gives the value, the rule and the remedy."""

import difflib
from collections.abc import Iterable


class WorkbenchError(Exception):
    """The base of every error that the workbench raises itself."""


class PlacementError(WorkbenchError):
    """A layer, op or device that does not exist, or a placement that cannot be read."""


class FallbackError(WorkbenchError):
    """Something had to leave its device, and the trainer was made with `fallback="error"`."""


class DataError(WorkbenchError):
    """The data, or the way it is to be batched, cannot be trained on."""


class NonFiniteError(WorkbenchError):
    """The loss, a gradient or a weight stopped being finite. That step was undone."""


class DeviceError(WorkbenchError):
    """A device failed in a way that moving an op cannot cure."""


class CheckpointError(WorkbenchError):
    """A stored run or checkpoint is damaged, too new, or belongs to another model."""


class StopTraining(Exception):
    """Raise this from a callback to end the run after the current step."""


def suggest(name: object, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to `name`, or lists a few if none is near."""
    choices = list(choices)
    by_lowercase = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(name).lower(), by_lowercase, n=1)
    if nearest:
        return f"Did you mean {by_lowercase[nearest[0]]!r}?"
    listed = ", ".join(repr(choice) for choice in choices[:8])
    return f"Choose from {listed}{' and others' if len(choices) > 8 else ''}."
