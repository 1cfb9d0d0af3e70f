"""A real `mx.gpu` for MLX's Linux CPU wheel, whose primitives run on the host. It is not Metal.

The wheel has all of MLX's device logic, and a few stubs that say there is no GPU. `install` diverts
those to `device.cpp`, in the memory of this process only. CONTRIBUTING.md says what that shows.
"""

import ctypes
import hashlib
import importlib.metadata
import json
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

MOMENTS = ("eval", "synchronize", "crash", "hang")
WORKING_SET = 12 << 30

_SOURCE = Path(__file__).with_name("device.cpp")
_FUNCTION = re.compile(r"^(\w+) [tT] mlx::core::([cg]pu::\w+)(?:\[abi:\w+\])?\([^()]*\)$", re.M)
_device = None


class Unavailable(Exception):
    """Its text completes a sentence that ends in "because"."""


def _wheel():
    try:
        return importlib.metadata.distribution("mlx-cpu")
    except importlib.metadata.PackageNotFoundError:
        raise Unavailable("MLX's CPU wheel for Linux is not installed.") from None


def build():
    """The compiled device, beside a JSON file of the offsets of MLX's backend functions."""
    wheel = _wheel()
    mlx, digest = wheel.locate_file("mlx"), hashlib.sha256(_SOURCE.read_bytes())
    digest.update(wheel.read_text("RECORD").encode())
    built = Path(sys.prefix, "hostgpu", f"{digest.hexdigest()[:16]}.so")
    if built.exists():
        return built
    if platform.machine() != "x86_64":
        raise Unavailable(f"it patches x86-64 code, and this machine is {platform.machine()}.")
    built.parent.mkdir(exist_ok=True)
    symbols = _run("nm", "--demangle", mlx / "lib/libmlx.so")
    offsets = {name: int(offset, 16) for offset, name in _FUNCTION.findall(symbols)}
    if "gpu::eval" not in offsets:
        raise Unavailable("this build of MLX has no symbols for its backends.")
    built.with_suffix(".json").write_text(json.dumps(offsets))
    with tempfile.TemporaryDirectory(dir=built.parent) as folder:
        draft, options = Path(folder, built.name), ("-std=c++20", "-O1", "-shared", "-fPIC")
        _run("g++", *options, f"-I{mlx}/include", _SOURCE, mlx / "lib/libmlx.so", "-o", draft)
        draft.rename(built)
    return built


def _run(program, *arguments):
    if not shutil.which(program):
        raise Unavailable(f"{program} is not installed.")
    result = subprocess.run([program, *arguments], capture_output=True, text=True)
    if result.returncode:
        raise Unavailable(f"{program} failed:\n{result.stderr[-2000:]}")
    return result.stdout


def install():
    """Call this before `mlx.core` is imported, which is when MLX chooses its default device."""
    global _device
    built = build()
    offsets = json.loads(built.with_suffix(".json").read_text())
    mlx = ctypes.CDLL(_wheel().locate_file("mlx/lib/libmlx.so"))
    exported = ctypes.cast(mlx["_ZN3mlx4core3gpu12device_countEv"], ctypes.c_void_p).value
    base = exported - offsets["gpu::device_count"]
    finder = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
    _device = ctypes.CDLL(built)
    _device.set_working_set.argtypes = [ctypes.c_size_t]
    _device.set_working_set(WORKING_SET)
    _device.install(finder(lambda name: base + offsets[name.decode()]))


def is_installed():
    return _device is not None


def launches():
    """How often the GPU has run each primitive since the last call."""
    counts = Counter()
    receiver = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_long)
    _device.take_launches(receiver(lambda name, count: counts.update({name.decode(): count})))
    return counts


@contextmanager
def fault(primitive, message=None, *, at="eval", after=0, times=-1):
    """Make the GPU fail at a primitive, once it has run it `after` times.

    At "eval" it raises `message`, by default that of a missing kernel. At "synchronize" it gives
    zeros and raises only then, as a failed command buffer may. It can also "crash" or "hang".
    """
    message = message or f"[metal::Device] Unable to load function {primitive}"
    _device.plant(primitive.encode(), message.encode(), MOMENTS.index(at), after, times)
    try:
        yield
    finally:
        _device.plant(primitive.encode(), b"", 0, 0, 0)


@contextmanager
def working_set(size):
    """Make the GPU recommend `size` bytes, and raise Metal's error past them."""
    _device.set_working_set(size)
    try:
        yield
    finally:
        _device.set_working_set(WORKING_SET)
