"""A CPU stream that calls itself a GPU's, so that MLX's own checks for a GPU run on any machine."""

import ctypes
import struct

import mlx.core as mx
import pytest


def relabelled_stream():
    """Ops can be built on it, and never evaluated. It depends on how MLX lays out a `Stream`."""
    mx.new_stream(mx.cpu)  # so that the next one's index is not zero, which would match anywhere
    stream = mx.new_stream(mx.cpu)
    index = int(repr(stream).rstrip(")").rpartition(",")[2])
    memory = ctypes.string_at(id(stream), type(stream).__basicsize__)
    offset = memory.find(struct.pack("=iii", index, 0, 0), object.__basicsize__)
    if offset < 0:
        pytest.skip("this MLX lays out a Stream differently")
    ctypes.c_int32.from_address(id(stream) + offset + 4).value = 1
    assert stream.device == mx.gpu
    return stream
