"""Arrays and Pillow's images as PNG files, and back. Pillow loads on first use."""

import io
import math
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError
from workbench.records.media.content import Content

MAX_PIXELS = 4096 * 4096
_CHANNELS = (1, 3, 4)
_ROUNDING = 0.5 / 255  # A value this far out of range still rounds to black or white.
_MAGENTA = (255, 0, 255, 255)


def image_shape(name: str, given: tuple[int, ...]) -> tuple[int, int, int]:
    """The height, width and channels of an array of the shape `given`, if it is one image."""
    shape = (*given, 1) if len(given) == 2 else given
    while shape[0] == 1 and (len(shape) > 3 or shape[-1] not in _CHANNELS):
        shape = shape[1:] if len(shape) > 3 else (*shape[1:], 1)
    if len(shape) != 3 or shape[2] not in _CHANNELS or 0 in shape:
        remedy = "Log one image of a batch, or join them with np.concatenate(list(batch), axis=1)."
        if len(shape) == 3 and shape[0] in _CHANNELS:
            remedy = f"If its channels come first, pass np.moveaxis(image, 0, -1). {remedy}"
        raise WorkbenchError(
            f"{name} has shape {given}, and an image is (height, width) or (height, width, "
            f"channels), with 1, 3 or 4 channels. {remedy}"
        )
    if shape[0] * shape[1] > MAX_PIXELS:
        side = math.isqrt(MAX_PIXELS)
        raise WorkbenchError(
            f"{name} is an image of {shape[0]} by {shape[1]}, and the limit is as many pixels as "
            f"{side} by {side}. Log a part of it, or a smaller copy such as image[::4, ::4]."
        )
    return shape[0], shape[1], shape[2]


def pixels_of(image: Any) -> np.ndarray:
    """The array of one of Pillow's images. It would clip deep greys, so those stay as they are."""
    if image.mode in ("1", "L") or image.mode[0] in "IF":
        return np.asarray(image)
    return np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))


def encode(pixels: np.ndarray) -> Content:
    """`pixels` are (height, width, channels), of any real type."""
    from PIL import Image

    note = ""
    if pixels.dtype != np.uint8:
        pixels, note = _as_bytes(pixels)
    height, width, channels = pixels.shape
    image = Image.fromarray(pixels[..., 0] if channels == 1 else pixels)
    return Content("image", _png(image), f"{height} by {width} pixels", note)


def decode(data: bytes) -> np.ndarray:
    return np.array(_opened(data))


def reduced(data: bytes, side: int) -> bytes:
    """The image with no side longer than `side`. One that fits is given back as it is."""
    image = _opened(data)
    if max(image.size) <= side:
        return data
    image.thumbnail((side, side))
    return _png(image)


def _as_bytes(pixels: np.ndarray) -> tuple[np.ndarray, str]:
    finite = np.isfinite(pixels)
    result, note = _scaled(pixels[..., :3], finite[..., :3])
    if pixels.shape[2] == 4:  # Opacity has a range of its own.
        opacity, remark = _scaled(pixels[..., 3:], finite[..., 3:])
        result, note = np.dstack([result, opacity]), note or remark
    if (broken := ~finite.all(axis=2)).any():
        result = result.repeat(3, axis=2) if result.shape[2] == 1 else result
        result[broken] = _MAGENTA[: result.shape[2]]
        note = f"Magenta marks NaN or infinity, in {broken.sum():,} of its pixels. {note}".strip()
    return result, note


def _scaled(values: np.ndarray, finite: np.ndarray) -> tuple[np.ndarray, str]:
    """Bytes, by the first usual range that holds every value, and a note unless it is the first."""
    present = values[finite]
    least, most = (float(present.min()), float(present.max())) if present.size else (0.0, 0.0)
    usual = [(0.0, 1.0), (-1.0, 1.0) if values.dtype.kind == "f" else (0.0, 255.0)]
    fitting = [(a, b) for a, b in usual if a - _ROUNDING <= least and most <= b + _ROUNDING]
    own = (least, most) if least < most else (min(least, 0.0), max(most, 0.0))
    low, high = fitting[0] if fitting else own
    # In halves, so that the difference of two huge values does not overflow.
    shares = (np.where(finite, values, low).astype(float) / 2 - low / 2) / (high / 2 - low / 2)
    is_usual = bool(fitting) and low == 0
    note = "" if is_usual else f"Scaled so that {low:.4g} is black and {high:.4g} is white."
    return np.rint(255 * shares.clip(0, 1)).astype(np.uint8), note


def _opened(data: bytes) -> Any:
    from PIL import Image

    return Image.open(io.BytesIO(data), formats=["PNG"])


def _png(image: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)  # Training waits for this.
    return file.getvalue()
