"""What to tell the user when a device fails as a whole, and moving an op would not help."""

import mlx.core as mx

from workbench.engine.backend.mlx_errors import command_failure, is_incurable, is_out_of_memory
from workbench.engine.devices.device import Devices
from workbench.errors import DeviceError
from workbench.records.logs import Fallback

_OUT_OF_MEMORY = (
    "ran out of memory",
    "The CPU shares that memory, so moving a layer cannot help. Close programs that use much of "
    "it, lower batch_size and raise accumulate to match, or use precision='bfloat16'.",
)
# What happened to the device, and the remedy, for each cause of a failed command buffer.
_COMMAND_FAILURES = {
    "display": (
        "was taken back by macOS, which does that to keep the display responsive,",
        "Start Python with AGX_RELAX_CDM_CTXSTORE_TIMEOUT=1 in its environment, or train with the "
        "display off.",
    ),
    "timeout": (
        "timed out",
        "macOS's watchdog ends GPU work that takes or waits more than a few seconds. Lower "
        "batch_size, or place on the CPU the layers that wait for a slow CPU op.",
    ),
    "reset": (
        "was reset",
        "The cause may be another program's work on the GPU. Close those that use it heavily, or "
        "lower batch_size.",
    ),
    "address": (
        "used memory outside an array",
        "That is usually an index out of range, in an embedding, a gather or a custom kernel. "
        "trainer.plan(x, y) checks every index of a batch.",
    ),
    "ignored": (
        "refused all work, as macOS makes it do after several failures,",
        "That lasts until the process ends. Restart Python or the kernel, and resume the run.",
    ),
}


class OutOfMemory(DeviceError):
    """The device has run out of memory, which a leaner step may cure."""


def finished_on_cpu_row(error: Exception) -> Fallback:
    """The row for an update in place that the GPU failed in the middle of."""
    remedy = "The CPU finished that update, so nothing is lost."
    return Fallback("*", "*", "retry", "gpu", "cpu", str(error).strip(), remedy, "")


def retry_row(error: Exception) -> Fallback:
    """The row for a step that is run again after a failed command buffer."""
    _, remedy = _COMMAND_FAILURES[command_failure(error)]
    remedy = f"The step was undone and run again, so nothing is lost. {remedy}"
    return Fallback("*", "*", "retry", "gpu", "gpu", str(error).strip(), remedy, "")


def failure_outside_a_step(error: Exception) -> DeviceError:
    """The error for arrays that the user's code built on the GPU, which nobody can build again."""
    _, remedy = _COMMAND_FAILURES.get(command_failure(error), ("", ""))
    return DeviceError(
        "The GPU failed while it computed arrays that your code made outside the step, such as new "
        f"weights or a batch, so those may be spoilt. MLX says: {str(error).strip()}\nMake them "
        f"again, under `with mx.stream(mx.cpu):` if this repeats, or load a checkpoint. {remedy}"
    )


def raise_if_incurable(error: Exception, devices: Devices, step: int | None = None) -> None:
    """Raise a `DeviceError` for a failure that moving an op cannot cure."""
    if not is_incurable(error):
        return
    figures = {
        "in use": mx.get_active_memory(),
        "peak": mx.get_peak_memory(),
        "cached": mx.get_cache_memory(),
        "recommended limit": devices.named("auto").working_set,
    }
    memory = ", ".join(
        f"{n / 2**20:,.0f} MB {name}" for name, n in figures.items() if n is not None
    )
    mx.clear_cache()
    what, remedy = _COMMAND_FAILURES.get(command_failure(error), _OUT_OF_MEMORY)
    what = f"{what} at step {step}" if step else what.rstrip(",")
    raise (OutOfMemory if is_out_of_memory(error) else DeviceError)(
        f"The device {what}: {error}\nMemory: {memory}.\n"
        f"{remedy} The weights are those of the last whole step."
    ) from error
