"""Tells a device's refusal from a user's bug by what MLX says, and what to do about each."""

import re
from dataclasses import dataclass

_TYPE_REFUSALS = re.compile(
    r"^float64 is not supported on the GPU"
    r"|^\[scatter\] GPU scatter does not yet support"
    r"|^\[\w+::eval_gpu\] Does not support (u?int64|complex64)"
    r"|^\[\w+::eval\] Currently only supports float32"
)
_HALF_REFUSAL = re.compile(r"^\[[\w:]+\] Arrays must have type float32.* b?float16", re.DOTALL)
_OTHER_REFUSALS = re.compile(
    r"^\[[\w:.]+\] This op is not yet supported on the GPU"
    r"|^\[(\w+::eval_gpu|metal::Device|Compile::eval_cpu)\]"
    r"|^\[\w*kernel\] (No \w+ back-end|Only supports the GPU)"
    r"|^\[\w+\] .*(no fused kernel is available|only supported on the GPU|NYI|Threadgroup size)"
    r"|^\[FFT\] GPU FFT|^\[compile\] Too many inputs|^\[conv\] A single unfolding row"
    r"|^Maximum threads per threadgroup"
    r"|^\w+ has no (CUDA|GPU|CPU) implementation"
)
_OUT_OF_MEMORY = re.compile(
    r"^\[(metal::)?malloc\]|Insufficient Memory|ErrorOutOfMemory|cuda\w+.* failed: out of memory"
)
_COMMAND_FAILED = re.compile(r"^\[METAL\] Command buffer execution failed")
_FACTORISATION_FAILED = re.compile(r"^\[(Inverse|SVD|Eigh?|LUF|QRF|Cholesky)::eval\w*\].* failed")
_READS_A_VALUE = "[eval] Attempting to eval an array during function transformations"


@dataclass(frozen=True)
class Refusal:
    """`device` would not run an op. `kind` is "unsupported" or "dtype"."""

    device: str
    kind: str
    message: str
    source: str = ""

    @classmethod
    def of(cls, error: BaseException, device: str, source: str = "") -> "Refusal":
        message = str(error).strip()
        of_type = _TYPE_REFUSALS.search(message) or _HALF_REFUSAL.search(message)
        return cls(device, "dtype" if of_type else "unsupported", message, source)


def _says(error: BaseException, *patterns: re.Pattern[str]) -> bool:
    from_mlx = type(error) in (ValueError, RuntimeError)
    return from_mlx and any(pattern.search(str(error)) for pattern in patterns)


def is_refusal(error: BaseException) -> bool:
    """Whether `error` is one of MLX's ways of saying that a device lacks something."""
    return _says(error, _TYPE_REFUSALS, _HALF_REFUSAL, _OTHER_REFUSALS)


def is_out_of_memory(error: BaseException) -> bool:
    return _says(error, _OUT_OF_MEMORY)


def is_incurable(error: BaseException) -> bool:
    """Whether the device failed as a whole. Memory is shared, so moving an op would not help."""
    return _says(error, _OUT_OF_MEMORY, _COMMAND_FAILED)


def reads_a_value(error: BaseException) -> bool:
    """Whether code asked for an array's value while it was being compiled."""
    return isinstance(error, ValueError | BufferError) and _READS_A_VALUE in str(error)


def has_no_value(error: BaseException) -> bool:
    """Whether code asked for the value of a trace's placeholder, during the trace or after it."""
    return "[eval] Attempting to eval an array" in str(error)


def is_left_from_a_trace(error: BaseException) -> bool:
    """Whether a step used a placeholder that an earlier trace had stored somewhere."""
    return has_no_value(error) and "without a primitive" in str(error)


def is_failed_factorisation(error: BaseException) -> bool:
    return _says(error, _FACTORISATION_FAILED)


def remedy(refusal: Refusal, layer: str, op: str, device: str, widened: bool) -> str:
    """What the user can do about an op that went to `device`."""
    if widened and refusal.device == device:
        return "It is computed in float32 and cast back. Cast its input to float32 to make it so."
    if refusal.message.startswith("float64"):
        return "The GPU has no float64. Use float32 here to stay on it, if the precision allows."
    if refusal.kind == "dtype" and refusal.device == "gpu":
        return "The GPU cannot scatter 64-bit values. Cast the array to int32 to stay on it."
    rule = f"{layer!r}, {device!r}" + ("" if op == "*" else f", op={op!r}")
    return f"It runs on the {device.upper()}. To make that a rule, call trainer.place({rule})."
