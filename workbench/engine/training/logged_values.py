"""Tells what kind of value the user has logged, and brings it to the host."""

import math
import sys
from collections.abc import Mapping
from typing import Any

import mlx.core as mx
import numpy as np

from workbench.engine.backend.mlx_errors import is_refusal
from workbench.errors import WorkbenchError
from workbench.records.media import images, sounds
from workbench.records.media.content import Content
from workbench.records.rows import cell_text, counted

MAX_CHARACTERS = 1_000_000
MAX_FIGURE_BYTES = 20 * 10**6

_KINDS = "log takes a number, a text, an image, audio as (samples, rate), or a plotly figure"


def converted(values: Mapping[str, Any]) -> tuple[dict[str, float], dict[str, Content]]:
    """The numbers and the samples among `values`. It raises if any of them is neither."""
    numbers, samples = {}, {}
    for name, value in values.items():
        if name.encode(errors="replace").decode() != name:
            raise WorkbenchError(f"The name {name!a} is not valid Unicode text. Choose another.")
        try:
            result = _convert(name, value)
        except (TypeError, ValueError, OverflowError) as error:
            if is_refusal(error):
                raise
            raise WorkbenchError(
                f"{name} is a {type(value).__name__} that cannot be logged ({error}): {_KINDS}. "
                "Convert it, and call log outside any compiled function."
            ) from error
        if isinstance(result, Content):
            samples[name] = result
        else:
            numbers[name] = result
    return numbers, samples


def _convert(name: str, value: Any) -> float | Content:
    if isinstance(value, int | float):
        return float(value)
    if isinstance(value, str):
        return _text(name, value)
    if hasattr(value, "shape"):
        return _from_array(name, value)
    if isinstance(value, tuple) and len(value) == 2:
        return _sound(name, *value)
    if _is_a(value, "PIL.Image", "Image"):
        images.image_shape(name, (value.height, value.width))
        return images.encode(np.atleast_3d(images.pixels_of(value)))
    if _is_a(value, "plotly.basedatatypes", "BaseFigure"):
        return _figure(name, value)
    if _is_a(value, "IPython.lib.display", "Audio"):
        return _notebook_sound(name, value)
    if hasattr(value, "__float__"):
        return float(value)
    remedy = "Convert it to one of those."
    if isinstance(value, Mapping):
        remedy = "Log its items with log(**values)."
    elif isinstance(value, list | tuple):
        remedy = "Log each item under its own name, join texts into one, or make it an array."
    elif _is_a(value, "matplotlib.figure", "Figure"):
        remedy = "Call figure.canvas.draw(), and log np.asarray(figure.canvas.buffer_rgba())."
    raise WorkbenchError(f"{name} is a {type(value).__name__}, and {_KINDS}. {remedy}")


def _is_a(value: object, module: str, kind: str) -> bool:
    """It imports nothing, since a value of that class has already loaded its module."""
    return isinstance(value, getattr(sys.modules.get(module), kind, ()))


def _from_array(name: str, value: Any) -> float | Content:
    """The shape is judged first, so that a lazy array that is refused is never computed."""
    shape = tuple(value.shape)
    if math.prod(shape) == 1:
        number = value.item()
        if isinstance(number, str) and not shape:
            return _text(name, number)
        if isinstance(number, str | bytes):
            raise TypeError("it holds no number")
        return float(number)
    if len(shape) == 1:
        raise WorkbenchError(
            f"{name} has shape {shape}, and log takes one number for each name. Pass its mean, "
            "(samples, rate) if it is audio, or a plotly figure such as px.histogram(values)."
        )
    wanted = images.image_shape(name, shape)
    return images.encode(_on_host(value).reshape(wanted))


def _on_host(value: Any) -> np.ndarray:
    if isinstance(value, mx.array):
        value = value.astype(mx.float32) if value.dtype == mx.bfloat16 else value
        mx.eval(value)  # An error inside NumPy's conversion would end the process.
    elif _is_a(value, "torch", "Tensor"):
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() else value).numpy()
    array = (
        np.ma.filled(value.astype(float), np.nan) if np.ma.is_masked(value) else np.asarray(value)
    )
    if array.dtype.kind not in "biuf":
        raise TypeError(f"it holds {array.dtype}, and not real numbers")
    return array


def _text(name: str, text: str) -> Content:
    if len(text) > MAX_CHARACTERS:
        raise WorkbenchError(
            f"{name} is a text of {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. "
            "Log a part of it."
        )
    start = cell_text(text[:200]).encode(errors="replace").decode()
    about = start if len(start) <= 60 and len(text) <= 200 else f"{start[:59]}…"
    return Content("text", text.encode(errors="surrogatepass"), about)


def _sound(name: str, samples: Any, rate: Any) -> Content:
    samples = samples if hasattr(samples, "shape") else np.asarray(samples)
    rate = rate.item() if getattr(rate, "shape", None) == () else rate
    rate = sounds.check(name, tuple(samples.shape), rate)
    return sounds.encode(name, _on_host(samples), rate)


def _notebook_sound(name: str, audio: Any) -> Content:
    try:
        samples, rate = sounds.read_wav(audio.data or b"")
    except ValueError:
        raise WorkbenchError(
            f"{name} is an Audio that holds no 16-bit WAV, as one made from an array does. Read "
            "its file, and log (samples, rate)."
        ) from None
    return _sound(name, samples, rate)


def _figure(name: str, figure: Any) -> Content:
    data = figure.to_json().encode(errors="replace")
    if len(data) > MAX_FIGURE_BYTES:
        raise WorkbenchError(
            f"{name} is a figure of {len(data) / 1e6:.0f} MB, and the limit is "
            f"{MAX_FIGURE_BYTES / 1e6:.0f} MB. Plot fewer points, or log an image."
        )
    return Content("figure", data, counted(len(figure.data), "trace"))
