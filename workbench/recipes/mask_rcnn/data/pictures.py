"""Image files as RGB bytes, the way up that they were annotated."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

import workbench as wb

_QUARTER_TURNS = (5, 6, 7, 8)  # The orientations in EXIF that swap width and height.


def picture(
    path: Path, stated: tuple[int, int] | None
) -> tuple[int, int, Callable[[], np.ndarray]]:
    """A file's height and width, from its header, and a function that reads its pixels.

    A photograph is turned as its camera asks, unless only the unturned one has the `stated` size.
    """
    with opened(path) as image:
        stored = image.height, image.width
        # Looking for EXIF at the end of a PNG would decode it.
        exif = image.getexif() if image.format != "PNG" or "exif" in image.info else {}
        upright = stored[::-1] if exif.get(ExifTags.Base.Orientation) in _QUARTER_TURNS else stored
    size = stated or upright
    if size not in (upright, stored):
        raise wb.DataError(
            f"{path} is {upright[1]} x {upright[0]} pixels, and was annotated as {size[1]} x "
            f"{size[0]}, so its masks would not fit. Use the image that was annotated."
        )
    turn = bool(exif) and size == upright
    return *size, lambda: _pixels(path, turn)


def _pixels(path: Path, turn: bool) -> np.ndarray:
    with opened(path) as stored:
        image = ImageOps.exif_transpose(stored) if turn else stored
        if image.mode[0] in "IF":  # Pillow would clip deep greys, most of them to white.
            grey = np.nan_to_num(np.asarray(image, np.float32))
            grey = (grey - grey.min()) * 255 / (np.ptp(grey) or 1)
            image = Image.fromarray(grey.round().astype(np.uint8))
        return np.asarray(image.convert("RGBA"))[..., :3]


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    """The image, with any failure to read it as an error that names the file."""
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise wb.DataError(
            f"{path} cannot be read as an image ({error}). Replace it, or remove it from the "
            "annotations."
        ) from error
