"""What Metal refuses, in Metal's words. Only the stand-in reads this; the engine never does."""

from typing import Any

import mlx.core as mx

from workbench.engine.calls import Call, type_name
from workbench.engine.ops import SCATTERS
from workbench.engine.trees import arrays_in

_CPU_ONLY_LINALG = (
    "cholesky cholesky_inv det slogdet eig eigh eigvals eigvalsh inv lu lu_factor pinv qr svd "
    "solve solve_triangular"
)
# Each op, and the name under which MLX reports it.
_CPU_ONLY = {f"linalg.{name}": name for name in _CPU_ONLY_LINALG.split()} | {
    "linalg.tri_inv": "inv",
    "random.multivariate_normal": "svd",
}
_NO_COMPLEX_KERNEL = ("argmax", "argmin", "arcsinh", "arccosh", "arctanh")
_MAX_INDEX_ARRAYS = 20
_MAX_FFT = 2**24
# Head sizes with a fused attention kernel, for up to eight queries and for more.
_FUSED_HEADS_SHORT = (64, 96, 128, 256)
_FUSED_HEADS_LONG = (64, 80, 128)

FLOAT64 = "float64 is not supported on the GPU"


def not_on_gpu(name: str) -> ValueError:
    return ValueError(
        f"[{name}] This op is not yet supported on the GPU. Explicitly pass a CPU stream to run it."
    )


def missing_kernel(name: str) -> RuntimeError:
    return RuntimeError(f"[metal::Device] Unable to load function {name}\n")


def refusal_at_build(call: Call) -> Exception | None:
    """The error that MLX raises for this op on a GPU stream, before anything runs."""
    if call.op in _CPU_ONLY:
        return not_on_gpu(f"linalg::{_CPU_ONLY[call.op]}")
    if call.op in ("linalg.norm", "matrix_norm") and _needs_singular_values(call):
        return not_on_gpu("linalg::svd")
    if any(array.dtype == mx.float64 for array in call.inputs):
        return ValueError(FLOAT64)
    if call.op in SCATTERS and _index_arrays(call) and _too_wide(call):
        return ValueError(
            f"[scatter] GPU scatter does not yet support {type_name(call.inputs[0].dtype)} "
            "for the input or updates."
        )
    if call.kwargs.get("force_fused") and not _has_fused_attention(call.inputs[0]):
        return ValueError(
            "[scaled_dot_product_attention] force_fused=True but no fused kernel is available: "
            f"no kernel has head dimension {call.inputs[0].shape[-1]}."
        )
    return None


def refusal_at_eval(call: Call, output: mx.array) -> Exception | None:
    """The error that Metal raises inside `mx.eval`, for an op that built without one."""
    dtype = call.inputs[0].dtype if call.inputs else output.dtype
    if call.op == "put_along_axis" and dtype.size == 8:
        return ValueError(f"[ScatterAxis::eval_gpu] Does not support {type_name(dtype)}")
    if (call.op == "getitem" or call.op in SCATTERS) and _index_arrays(call) > _MAX_INDEX_ARRAYS:
        primitive = "Gather" if call.op == "getitem" else "Scatter"
        return RuntimeError(
            f"[{primitive}::eval_gpu] Gathering with more than 20 index arrays not yet supported."
        )
    if call.op.startswith("fft.") and (size := _fft_size(call, output)) > _MAX_FFT:
        return RuntimeError(
            f"[FFT] GPU FFT is not supported for size {size}, the largest supported size is "
            f"{_MAX_FFT}. Run the FFT on the CPU stream instead."
        )
    if call.op == "arange" and output.dtype == mx.complex64:
        return RuntimeError("[Arange::eval_gpu] Does not support type.")
    if (call.op in _NO_COMPLEX_KERNEL and dtype == mx.complex64) or (
        call.op == "logcumsumexp" and mx.issubdtype(dtype, mx.integer)
    ):
        return missing_kernel(f"{call.op}_{type_name(dtype)}")
    return None


def _argument(call: Call, position: int, name: str, default: Any = None) -> Any:
    return call.args[position] if len(call.args) > position else call.kwargs.get(name, default)


def _needs_singular_values(call: Call) -> bool:
    axis = _argument(call, 2, "axis") if call.op == "linalg.norm" else (-2, -1)
    of_matrix = call.inputs[0].ndim == 2 if axis is None else not isinstance(axis, int) and axis[1:]
    return bool(of_matrix) and _argument(call, 1, "ord") in ("nuc", 2, -2)


def _index_arrays(call: Call) -> int:
    index = call.args[1]
    parts = index if isinstance(index, tuple) else (index,)
    # A boolean mask is not a scatter: it has a kernel of its own.
    return sum(
        isinstance(part, list) or (isinstance(part, mx.array) and part.dtype != mx.bool_)
        for part in parts
    )


def _too_wide(call: Call) -> bool:
    dtype = call.inputs[0].dtype
    return dtype.size == 8 and not (dtype == mx.complex64 and call.op in ("at.add", "at.subtract"))


def _has_fused_attention(queries: mx.array) -> bool:
    short = queries.shape[-2] <= 8
    return queries.shape[-1] in (_FUSED_HEADS_SHORT if short else _FUSED_HEADS_LONG)


def _fft_size(call: Call, output: mx.array) -> int:
    """The longest transform that the op needs. Other lengths are padded to a power of two."""
    if call.op not in ("fft.fft", "fft.ifft", "fft.rfft", "fft.irfft"):
        return 0
    axis = _argument(call, 2, "axis", -1)
    signal = arrays_in(call.args)[0] if call.op == "fft.rfft" else output
    length = _argument(call, 1, "n") or signal.shape[axis]
    return length if length & (length - 1) == 0 else 1 << (2 * length - 2).bit_length()
