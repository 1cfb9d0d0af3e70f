"""Fourier transforms and their gradients in NumPy's float64, in the form of `references`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.engine.parity.references import Result

# The adjoint of a transform is its inverse with the scaling on the other side.
_OTHER_NORM: Any = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


def _resized(values: np.ndarray, length: int, axis: int) -> np.ndarray:
    values = np.moveaxis(values, axis, -1)[..., :length]
    widths = [(0, 0)] * (values.ndim - 1) + [(0, length - values.shape[-1])]
    return np.moveaxis(np.pad(values, widths), -1, axis)


def along_axis(
    kind: str, a: np.ndarray, n: int | None = None, axis: int = -1, norm: str = "backward"
) -> Result:
    """`kind` is "fft", "ifft", "rfft" or "irfft"."""
    result = getattr(np.fft, kind)(a.real if kind == "rfft" else a, n, axis, norm)
    length = (n or a.shape[axis]) if kind == "rfft" else result.shape[axis]

    def backward(gradient: np.ndarray) -> Any:
        adjoint = {
            "fft": np.fft.ifft,
            "ifft": np.fft.fft,
            "rfft": np.fft.ifft,
            "irfft": np.fft.rfft,
        }
        values = adjoint[kind](gradient, length, axis, _OTHER_NORM[norm])
        if kind == "irfft":  # The frequencies between the first and Nyquist's each stand for two.
            np.moveaxis(values, axis, 0)[1 : (length + 1) // 2] *= 2
        is_real = kind == "rfft" or not np.iscomplexobj(a)
        return [(a, _resized(values.real if is_real else values, a.shape[axis], axis))]

    return result, backward


def along_axes(
    kind: str,
    a: np.ndarray,
    s: Any = None,
    axes: Any = None,
    norm: str = "backward",
) -> Result:
    axes = axes or range(a.ndim)
    complex_kind = kind.replace("r", "")
    steps = [(complex_kind, n, axis) for n, axis in zip(s or [None] * len(axes), axes, strict=True)]
    # The last axis is the real one. It comes first going forward, and last going back.
    real = (kind, *steps.pop()[1:])
    result, backwards = a, []
    for step, n, axis in [*steps, real] if kind == "irfft" else [real, *steps]:
        result, step_backward = along_axis(step, result, n, axis, norm)
        backwards.append(step_backward)

    def backward(gradient: np.ndarray) -> Any:
        for step_backward in reversed(backwards):
            ((_, gradient),) = step_backward(gradient)
        return [(a, gradient)]

    return result, backward


def along_two_axes(
    kind: str, a: np.ndarray, s: Any = None, axes: Any = (-2, -1), norm: str = "backward"
) -> Result:
    return along_axes(kind, a, s, axes, norm)


def _window_and_frames(
    n_fft: int,
    hop_length: int | None,
    win_length: int | None,
    window: Any,
    length: Callable[[int], int],
) -> tuple[np.ndarray, np.ndarray]:
    """The window at full width, and each frame's positions in a signal of `length(hop)` samples."""
    hop, window = (
        hop_length or n_fft // 4,
        np.ones(win_length or n_fft) if window is None else window,
    )
    before = (n_fft - len(window)) // 2
    starts = np.arange(0, length(hop) - n_fft + 1, hop)
    return np.pad(window, (before, n_fft - len(window) - before)), starts[:, None] + np.arange(
        n_fft
    )


def _overlap_add(frames: np.ndarray, positions: np.ndarray, length: int) -> np.ndarray:
    total = np.zeros((*frames.shape[:-2], length), frames.dtype)
    np.add.at(total, (..., positions), frames)  # type: ignore[arg-type]
    return total


def stft(
    x: np.ndarray,
    n_fft: int = 2048,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Any = None,
    center: bool = True,
    pad_mode: Any = "reflect",
    norm: str = "backward",
    onesided: bool | None = None,
) -> Result:
    """It gives no gradient for the window."""
    # Position 0 is a zero in front of the signal, which is what constant padding reads.
    padded = np.pad(np.arange(1, x.shape[-1] + 1), n_fft // 2 * center, pad_mode)
    taper, frames = _window_and_frames(n_fft, hop_length, win_length, window, lambda _: len(padded))
    signal = np.insert(x, 0, 0, axis=-1)
    kind = "rfft" if (not np.iscomplexobj(x) if onesided is None else onesided) else "fft"
    spectra, of_frames = along_axis(kind, signal[..., padded[frames]] * taper, norm=norm)

    def backward(gradient: np.ndarray) -> Any:
        ((_, values),) = of_frames(gradient.swapaxes(-1, -2))
        return [(x, _overlap_add(values * taper, padded[frames], signal.shape[-1])[..., 1:])]

    return spectra.swapaxes(-1, -2), backward


def istft(
    stft_matrix: np.ndarray,
    n_fft: int | None = None,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Any = None,
    center: bool = True,
    norm: str = "backward",
    onesided: bool | None = None,
    length: int | None = None,
) -> Result:
    """It gives no gradient for the window."""
    (bins, count), kind = stft_matrix.shape[-2:], "ifft" if onesided is False else "irfft"
    width = n_fft or (bins if kind == "ifft" else 2 * bins - 2)
    taper, frames = _window_and_frames(
        width, hop_length, win_length, window, lambda hop: width + hop * (count - 1)
    )
    pieces, of_spectra = along_axis(kind, stft_matrix.swapaxes(-1, -2), width, norm=norm)
    whole, cut = frames.max() + 1, width // 2 * center
    envelope = _overlap_add(np.broadcast_to(taper**2, frames.shape), frames, whole)
    scale = 1 / np.where(envelope > 1e-11, envelope, 1)
    signal = _overlap_add(pieces * taper, frames, whole) * scale

    def backward(gradient: np.ndarray) -> Any:
        gradient = np.roll(_resized(_resized(gradient, whole - cut, -1), whole, -1), cut, -1)
        ((_, values),) = of_spectra((gradient * scale)[..., frames] * taper)
        return [(stft_matrix, values.swapaxes(-1, -2))]

    return _resized(signal[..., cut:], length or whole - 2 * cut, -1), backward


TRANSFORMS: dict[str, Callable[..., Result]] = {"fft.stft": stft, "fft.istft": istft}
for _kind in ("fft", "ifft", "rfft", "irfft"):
    TRANSFORMS[f"fft.{_kind}"] = functools.partial(along_axis, _kind)
    TRANSFORMS[f"fft.{_kind}2"] = functools.partial(along_two_axes, _kind)
    TRANSFORMS[f"fft.{_kind}n"] = functools.partial(along_axes, _kind)
