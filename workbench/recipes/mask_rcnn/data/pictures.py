"""Image files as RGB bytes, the way up that they were annotated."""

import importlib.util
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin, UnidentifiedImageError

import workbench as wb

# Two builds of one library. The first has no wheels for the newest Python.
if HEIF := next(filter(importlib.util.find_spec, ("pi_heif", "pillow_heif")), None):
    importlib.import_module(HEIF).register_heif_opener()

_QUARTER_TURNS = (5, 6, 7, 8)  # The orientations in EXIF that swap width and height.
_TURNS = {  # By EXIF's orientation.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def picture(
    path: Path, stated: tuple[int, int] | None
) -> tuple[int, int, Callable[[], np.ndarray]]:
    """A file's height and width, from its header, and a function that reads its pixels.

    A photograph is turned as its camera asks, unless only the unturned one has the `stated` size.
    """
    with opened(path) as image:
        stored = image.height, image.width
        if isinstance(image, TiffImagePlugin.TiffImageFile):  # Its size may be turned already.
            stored = image.tag_v2[ExifTags.Base.ImageLength], image.tag_v2[ExifTags.Base.ImageWidth]
        # Looking for EXIF at the end of a PNG would decode it.
        exif = image.getexif() if image.format != "PNG" or "exif" in image.info else {}
        orientation = exif.get(ExifTags.Base.Orientation, 1)
    shown = stored[::-1] if orientation in _QUARTER_TURNS else stored
    size = stated or shown
    if size not in (shown, stored):
        raise wb.DataError(
            f"{path} is {shown[1]} x {shown[0]} pixels, and was annotated as {size[1]} x "
            f"{size[0]}, so its masks would not fit. Use the image that was annotated."
        )
    return *size, lambda: _pixels(path, orientation, size == shown)


def upright(image: Image.Image) -> Image.Image:
    """`ImageOps.exif_transpose` also rewrites the other tags, and fails on a camera's odd one."""
    image.load()  # This turns a TIFF, and removes its tag.
    turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if turn is None else image.transpose(turn)


def _pixels(path: Path, orientation: int, turn: bool) -> np.ndarray:
    with opened(path) as image:
        if turn and orientation in _TURNS:
            image = upright(image)
        elif not turn and image.format == "TIFF":  # Pillow turns it unasked, so turn it back.
            image = image.transpose(_TURNS[{6: 8, 8: 6}.get(orientation, orientation)])
        if image.mode[0] in "IF":  # Pillow would clip deep greys, most of them to white.
            grey = np.nan_to_num(np.asarray(image, np.float32))
            grey = (grey - grey.min()) * 255 / (np.ptp(grey) or 1)
            image = Image.fromarray(grey.round().astype(np.uint8))
        return np.asarray(image.convert("RGBA"))[..., :3]


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    """The image, with any failure to read it as an error that names the file."""
    try:
        # Given a path, Pillow scrambles an uncompressed TIFF that lies on its side.
        with path.open("rb") as file, Image.open(file) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = "its format is unknown" if isinstance(error, UnidentifiedImageError) else error
        raise wb.DataError(
            f"{path} cannot be read as an image ({cause}). Replace it, or remove it from the "
            "annotations."
        ) from error
