"""Sound as 16-bit WAV files, and back."""

import io
import math
import numbers
import wave

import numpy as np

from workbench.errors import WorkbenchError
from workbench.records.media.content import Content

MAX_SAMPLES = 2**24
_LOWEST_RATE, _HIGHEST_RATE = 3_000, 384_000  # What browsers play.
_FULL_SCALE = 2**15


def check(name: str, shape: tuple[int, ...], rate: object) -> int:
    """The rate as a whole number, if samples of that `shape` at that `rate` can be logged."""
    is_rate = isinstance(rate, numbers.Real) and _LOWEST_RATE <= float(rate) <= _HIGHEST_RATE
    if not is_rate:
        raise WorkbenchError(
            f"{name} is a pair that ends in {rate!r:.40}, and audio is (samples, rate), with a "
            f"rate from {_LOWEST_RATE:,} to {_HIGHEST_RATE:,} samples a second. Log other values "
            "under a name each."
        )
    if 0 in shape or not (len(shape) == 1 or (len(shape) == 2 and min(shape) <= 2)):
        raise WorkbenchError(
            f"The samples of {name} have shape {shape}, and audio is (samples,) or has one or two "
            "channels. Log one clip of a batch."
        )
    if math.prod(shape) > MAX_SAMPLES:
        raise WorkbenchError(
            f"{name} has {math.prod(shape):,} samples, and the limit is {MAX_SAMPLES:,}. Log a "
            "shorter part of it."
        )
    return round(rate)  # type: ignore[call-overload]


def encode(name: str, samples: np.ndarray, rate: int) -> Content:
    if samples.ndim == 2 and samples.shape[0] < samples.shape[1]:
        samples = samples.T
    notes = []
    if samples.dtype.kind == "f":
        if broken := np.count_nonzero(~np.isfinite(samples)):
            notes.append(f"Silence stands for NaN or infinity, in {broken:,} of its samples.")
        samples = np.nan_to_num(samples.astype(float), posinf=0, neginf=0)
        if (peak := max(float(np.abs(samples).max()), 1)) > 1:
            notes.append(f"Divided by {peak:.4g}, to fit between -1 and 1.")
        samples = np.rint(samples / peak * _FULL_SCALE).clip(max=_FULL_SCALE - 1)
    elif samples.dtype != np.int16:
        raise WorkbenchError(
            f"The samples of {name} are {samples.dtype}, and audio is int16 or floats from -1 "
            "to 1. Divide them by their full scale."
        )
    about = f"{len(samples) / rate:.3g} s at {rate:,} Hz"
    return Content("audio", _wav(samples.astype(np.int16), rate), about, " ".join(notes))


def decode(data: bytes) -> tuple[np.ndarray, int]:
    samples, rate = read_wav(data)
    return samples.astype(np.float32) / _FULL_SCALE, rate


def read_wav(data: bytes) -> tuple[np.ndarray, int]:
    """The int16 samples and the rate of a file. Any other kind of file is a `ValueError`."""
    try:
        with wave.open(io.BytesIO(data)) as file:
            if file.getsampwidth() != 2:
                raise ValueError("its samples are not of 16 bits")
            samples = np.frombuffer(file.readframes(file.getnframes()), np.int16)
            channels = file.getnchannels()
            return samples.reshape(-1, channels) if channels > 1 else samples, file.getframerate()
    except (wave.Error, EOFError) as error:
        raise ValueError("it is not a WAV file") from error


def shortened(data: bytes, size: int) -> bytes:
    """As much of the sound's beginning as takes about `size` bytes."""
    if len(data) <= size:
        return data
    samples, rate = read_wav(data)
    return _wav(samples[: size // samples[:1].nbytes], rate)


def _wav(samples: np.ndarray, rate: int) -> bytes:
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setnchannels(samples[:1].size)
        file.setsampwidth(2)
        file.setframerate(rate)
        file.writeframes(samples.tobytes())
    return buffer.getvalue()
