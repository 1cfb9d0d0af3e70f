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
# The causes of a failed command buffer, in the system's words. The first that matches counts.
_COMMAND_CAUSES = {
    "ignored": re.compile(r"Submissions ?Ignored|Ignored \(for causing"),
    "address": re.compile(r"Address Fault|Page ?Fault|Invalid ?Resource"),
    "display": re.compile(r"Impacting ?Interactivity"),
    "timeout": re.compile(r"Timeout"),
    "reset": re.compile(""),
}
_NO_DERIVATIVE = re.compile(
    r"^\[Primitive::(vjp|jvp)\] Not impl|^\[\w+\] (VJP|JVP) not (yet )?impl"
)
_CPU_KERNEL_NOT_BUILT = re.compile(r"^\[Compile::eval_cpu\] Failed to compile")
_FACTORISATION_FAILED = re.compile(r"^\[(Inverse|SVD|Eigh?|LUF|QRF|Cholesky)::eval\w*\].* failed")
_READS_A_VALUE = "[eval] Attempting to eval an array during function transformations"


@dataclass(frozen=True)
class Refusal:
    """`device` would not run an op. `kind` is "unsupported", "dtype", "gradient" or "crash"."""

    device: str
    kind: str
    message: str
    source: str = ""

    @property
    def is_of_float64(self) -> bool:
        return self.message.startswith("float64")

    @classmethod
    def of(cls, error: BaseException, device: str, source: str = "") -> "Refusal":
        message = str(error).strip()
        of_type = _TYPE_REFUSALS.search(message) or _HALF_REFUSAL.search(message)
        kind = "dtype" if of_type else "gradient" if lacks_a_gradient(error) else "unsupported"
        return cls(device, kind, message, source)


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


def command_failure(error: BaseException) -> str:
    """Why a command buffer failed, as a key of `_COMMAND_CAUSES`. For any other error, ""."""
    if not _says(error, _COMMAND_FAILED) or is_out_of_memory(error):
        return ""
    return next(cause for cause, words in _COMMAND_CAUSES.items() if words.search(str(error)))


def may_pass(error: BaseException) -> bool:
    """Whether the system ended the GPU's work for a reason that a second attempt may not meet."""
    return command_failure(error) in ("display", "timeout", "reset")


def lacks_a_gradient(error: BaseException) -> bool:
    return _says(error, _NO_DERIVATIVE)


def is_unbuilt_cpu_kernel(error: BaseException) -> bool:
    return _says(error, _CPU_KERNEL_NOT_BUILT)


def reads_an_uncaptured_array(error: BaseException) -> bool:
    return "uncaptured inputs" in str(error)


def is_half_mask_product(error: BaseException) -> bool:
    """Whether the CPU refused a `block_masked_mm` in half precision, as it does at evaluation."""
    return str(error).startswith("[BlockMaskedMM::eval]")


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
    if layer == "*":
        return "No smaller move cures it, so the whole step runs on the CPU. Report it to MLX."
    if refusal.is_of_float64:
        return "The GPU has no float64. Use float32 here to stay on it, if the precision allows."
    if refusal.kind == "dtype" and refusal.device == "gpu":
        return "The GPU cannot scatter 64-bit values. Cast the array to int32 to stay on it."
    rule = f"{layer!r}, {device!r}" + ("" if op == "*" else f", op={op!r}")
    return f"It runs on the {device.upper()}. To make that a rule, call trainer.place({rule})."
