"""What Metal refuses, in Metal's words. Only the stand-in reads this; the engine never does."""

import mlx.core as mx

from workbench.engine.backend.calls import Call, type_name
from workbench.engine.backend.op_names import SCATTERS
from workbench.engine.backend.trees import arrays_in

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
_FUSED_HEADS_SHORT = (64, 96, 128, 192, 256)
_FUSED_HEADS_LONG = (64, 72, 80, 96, 128, 192, 256)

FLOAT64 = "float64 is not supported on the GPU"


def not_on_gpu(name: str) -> ValueError:
    return ValueError(
        f"[{name}] This op is not yet supported on the GPU. Explicitly pass a CPU stream to run it."
    )


def missing_kernel(name: str) -> RuntimeError:
    return RuntimeError(f"[metal::Device] Unable to load function {name}\n")


def refusal_at_build(call: Call) -> Exception | None:
    """The error that MLX raises for this op on a GPU stream, before anything runs."""
    float64 = any(array.dtype == mx.float64 for array in call.inputs)
    if call.op in _CPU_ONLY and not (float64 and call.op.startswith("random.")):
        return not_on_gpu(f"linalg::{_CPU_ONLY[call.op]}")
    if call.op == "linalg.norm" and _needs_singular_values(call):
        return not_on_gpu("linalg::svd")
    if float64:
        return ValueError(FLOAT64)
    if (dtype := _scattered_type(call)) is not None and dtype.size == 8:
        return ValueError(
            f"[scatter] GPU scatter does not yet support {type_name(dtype)} "
            "for the input or updates."
        )
    if call.kwargs.get("force_fused") and (reason := _why_not_fused(*call.inputs[:3])):
        return ValueError(
            "[scaled_dot_product_attention] force_fused=True but no fused kernel is available: "
            + reason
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


def _needs_singular_values(call: Call) -> bool:
    axis = call.argument(2, "axis")
    of_matrix = call.inputs[0].ndim == 2 if axis is None else not isinstance(axis, int) and axis[1:]
    return bool(of_matrix) and call.argument(1, "ord") in ("nuc", 2, -2)


def _index_arrays(call: Call) -> int:
    index = call.args[1]
    parts = index if isinstance(index, tuple) else (index,)
    # A boolean mask is not a scatter: it has a kernel of its own.
    return sum(
        isinstance(part, list) or (isinstance(part, mx.array) and part.dtype != mx.bool_)
        for part in parts
    )


def _scattered_type(call: Call) -> mx.Dtype | None:
    """The type that an op scatters, if it does. Metal can add complex values."""
    if call.op in SCATTERS and _index_arrays(call):
        adds = call.op in ("at.add", "at.subtract")
        return None if adds and call.inputs[0].dtype == mx.complex64 else call.inputs[0].dtype
    if call.op == "diag" and call.inputs[0].ndim == 1 and call.inputs[0].size:
        return call.inputs[0].dtype
    if call.op in ("eye", "identity") and call.argument(0, "n"):
        dtype = call.argument(3 if call.op == "eye" else 1, "dtype")
        return None if dtype is None or dtype == mx.float64 else dtype
    return None


def _why_not_fused(queries: mx.array, keys: mx.array, values: mx.array) -> str:
    """Why Metal has no fused attention kernel for these shapes, or "" if it has one."""
    (heads, length, size), value_size = queries.shape[-3:], values.shape[-1]
    sizes = _FUSED_HEADS_LONG if length > 8 else _FUSED_HEADS_SHORT
    matching = size == value_size and size in sizes
    listed = "supports head dims {" + ", ".join(map(str, sizes)) + "}"
    got = f"got query head dim {size} and value head dim {value_size}."
    if length > 8:
        kernel = f"the full attention kernel {listed} with matching query/value head dims"
        return "" if matching else f"{kernel}; {got}"
    if not matching and (size, value_size) != (192, 128):
        return (
            f"the vector attention kernel {listed} with matching query/value head dims, or query "
            f"head dim 192 with value head dim 128; {got}"
        )
    if length > keys.shape[-2]:
        return (
            "the vector attention kernel requires the query sequence to be no longer than the key "
            f"sequence; got query length {length} and key length {keys.shape[-2]}."
        )
    if length * (factor := heads // keys.shape[-3]) > 32:
        return (
            "the vector attention kernel requires the query length times the GQA factor to be at "
            f"most 32; got query length {length} and GQA factor {factor}."
        )
    return ""


def _fft_size(call: Call, output: mx.array) -> int:
    """The longest transform that the op needs. Other lengths are padded to a power of two."""
    if call.op not in ("fft.fft", "fft.ifft", "fft.rfft", "fft.irfft"):
        return 0
    axis = call.argument(2, "axis", -1)
    signal = arrays_in(call.args)[0] if call.op == "fft.rfft" else output
    length = call.argument(1, "n") or signal.shape[axis]
    return length if length & (length - 1) == 0 else 1 << (2 * length - 2).bit_length()
