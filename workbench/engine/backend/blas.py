"""Give MLX's Linux build a tuned BLAS.

The Linux wheel links the reference BLAS, which multiplies matrices some thirty times slower than
OpenBLAS. `libmlx.so` reaches each BLAS function through one pointer, its jump slot, so writing
OpenBLAS's address there switches library for the whole process. That needs no compiler and works
however early `mlx.core` was imported.
"""

import ctypes
import functools
import importlib.util
import mmap
import os
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import mlx.core  # noqa: F401  (loads libmlx.so)
import numpy as np

_GEMMS = {"cblas_sgemm": np.float32, "cblas_dgemm": np.float64, "cblas_cgemm": np.complex64}
_JUMP_SLOT_TYPES = {62: 7, 183: 1026}  # By ELF machine: x86-64 and AArch64.
_RELOCATION_SECTION = 4
_ROW_MAJOR, _PLAIN, _TRANSPOSED = 101, 111, 112

# The slots that were repointed, each with MLX's own address, and why they have that again.
_switched: list[tuple[ctypes.c_void_p, int | None]] = []
_reasons_for_stock: list[str] = []


class _Mapping(NamedTuple):
    addresses: range
    permissions: str
    path: str


def install() -> None:
    """Switch MLX to OpenBLAS, once, unless anything is in doubt. `describe` tells the outcome."""
    _choose()


def describe() -> str:
    """Which BLAS MLX uses in this process, and why."""
    return f"stock: {_reasons_for_stock[-1]}" if _reasons_for_stock and _switched else _choose()


@contextmanager
def stock(reason: str) -> Iterator[None]:
    """Give MLX its own BLAS back for a while. The two round their sums differently."""
    install()
    before = [(slot, slot.value) for slot, _ in _switched]
    _reasons_for_stock.append(reason)
    for slot, address in _switched:
        slot.value = address
    try:
        yield
    finally:
        _reasons_for_stock.pop()
        for slot, address in before:
            slot.value = address


@functools.cache
def _choose() -> str:
    if sys.platform != "linux":
        return "stock: MLX's own BLAS is already tuned on this platform"
    choice = os.environ.get("WORKBENCH_BLAS", "").strip().lower()
    if choice == "stock":
        return "stock: WORKBENCH_BLAS=stock is set"
    if choice not in ("", "tuned"):
        return f"stock: WORKBENCH_BLAS={choice!r} is neither 'tuned' nor 'stock'"
    try:
        return f"tuned: {_switch()}, from the scipy-openblas32 package"
    except Exception as doubt:  # A slow BLAS is better than a workbench that cannot be imported.
        return f"stock: OpenBLAS was not used, because {doubt}"


@functools.cache
def threads_on_all_cores() -> int:
    """How many threads OpenBLAS has, if they leave no core for Python. Otherwise 0."""
    if not describe().startswith("tuned"):
        return 0
    threads = _openblas().scipy_openblas_get_num_threads()
    return threads if threads >= len(os.sched_getaffinity(0)) > 1 else 0


def spare_a_core(wanted: bool) -> None:
    """Its threads spin while they wait, so one that shares a core with Python holds up all."""
    if threads := threads_on_all_cores():
        _openblas().scipy_openblas_set_num_threads(threads - wanted)


def _switch() -> str:
    """Repoint the slots and return OpenBLAS's name and version, or raise with nothing changed."""
    openblas = _load_openblas()
    slots = _find_slots()
    own = {name: slot.value for name, slot in slots.items()}
    try:
        for name, slot in slots.items():
            slot.value = _address(openblas, f"scipy_{name}")
            if not _multiplies_correctly(slot, _GEMMS[name]):
                raise RuntimeError(f"its {name} gave a wrong product")
    except BaseException:
        for name, slot in slots.items():
            slot.value = own[name]
        raise
    _switched[:] = [(slot, own[name]) for name, slot in slots.items()]
    openblas.scipy_openblas_get_config.restype = ctypes.c_char_p
    return " ".join(openblas.scipy_openblas_get_config().decode().split()[:2])


def _load_openblas() -> ctypes.CDLL:
    # Importing the package would load it globally, where it would shadow SciPy's own copy.
    spec = importlib.util.find_spec("scipy_openblas32")
    if spec is None or spec.origin is None:
        raise RuntimeError("the scipy-openblas32 package is not installed")
    return ctypes.CDLL(str(Path(spec.origin).parent / "lib" / "libscipy_openblas.so"))


_openblas = functools.cache(_load_openblas)


def _address(library: ctypes.CDLL, name: str) -> int | None:
    return ctypes.cast(library[name], ctypes.c_void_p).value


def _find_slots() -> dict[str, ctypes.c_void_p]:
    """The live jump slots of `libmlx.so`, each checked to be what the file on disk says it is."""
    mappings = _mappings()
    own = [mapping for mapping in mappings if Path(mapping.path).name == "libmlx.so"]
    if len({mapping.path for mapping in own}) != 1:
        raise RuntimeError("this MLX is not loaded from one libmlx.so")
    path, base = own[0].path, own[0].addresses.start
    offsets, libmlx = _slot_offsets(path), ctypes.CDLL(path)
    slots = {}
    for name in _GEMMS:
        if name not in offsets:
            raise RuntimeError(f"libmlx.so does not import {name}")
        address = base + offsets[name]
        if not any(address in m.addresses and "w" in m.permissions for m in own):
            raise RuntimeError(f"libmlx.so's pointer to {name} is not writable")
        slot = ctypes.c_void_p.from_address(address)
        # Until its first call, a slot points back into libmlx.so, at the lazy binder's stub.
        unbound = any((slot.value or 0) in m.addresses and "x" in m.permissions for m in own)
        if not unbound and slot.value != _address(libmlx, name):
            raise RuntimeError(f"another library already supplies {name}")
        slots[name] = slot
    return slots


def _mappings() -> list[_Mapping]:
    mappings = []
    for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
        span, permissions, _, _, _, *path = line.split(maxsplit=5)
        start, stop = (int(bound, 16) for bound in span.split("-"))
        mappings.append(_Mapping(range(start, stop), permissions, "".join(path)))
    return mappings


def _slot_offsets(path: str) -> dict[str, int]:
    """Each imported function's jump slot, as an offset from where the library is loaded."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as elf:
        magic, machine, table, entry_size, count = struct.unpack_from("<6s12xH20xQ10xHH", elf)
        if magic != b"\x7fELF\x02\x01" or machine not in _JUMP_SLOT_TYPES:
            raise RuntimeError("libmlx.so is not built for x86-64 or AArch64")
        sections = [
            struct.unpack_from("<4xI16xQQI", elf, table + index * entry_size)
            for index in range(count)
        ]
        offsets = {}
        for kind, start, size, link in sections:
            if kind != _RELOCATION_SECTION:
                continue
            _, symbols, _, names_link = sections[link]
            names = sections[names_link][1]
            for offset, form, symbol in struct.iter_unpack("<QII8x", elf[start : start + size]):
                if form == _JUMP_SLOT_TYPES[machine]:
                    name = names + struct.unpack_from("<I", elf, symbols + 24 * symbol)[0]
                    offsets[elf[name : elf.find(b"\0", name)].decode()] = offset
        return offsets


def _multiplies_correctly(slot: ctypes.c_void_p, dtype: type) -> bool:
    """Call through `slot` as MLX does, on small integers, whose products are exact.

    Evaluating an MLX array here would start MLX's worker thread on import, and a process that
    forks afterwards would wait for that thread for ever.
    """
    m, n, k = 37, 29, 53
    a, b = np.arange(m * k).reshape(m, k) % 7 - 3, np.arange(n * k).reshape(n, k) % 11 - 5
    left: np.ndarray = a.astype(dtype)
    right: np.ndarray = b.astype(dtype)
    out: np.ndarray = np.ones((m, n), dtype)
    one: object
    if dtype is np.complex64:
        one = (ctypes.c_float * 2)(1, 0)
    else:
        one = ctypes.c_float(1) if dtype is np.float32 else ctypes.c_double(1)
    gemm = ctypes.CFUNCTYPE(None)(slot.value or 0)
    operands = (left.ctypes, k, right.ctypes, k, one, out.ctypes, n)
    gemm(_ROW_MAJOR, _PLAIN, _TRANSPOSED, m, n, k, one, *operands)
    return np.array_equal(out, a @ b.T + 1)
