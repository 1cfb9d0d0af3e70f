"""A picture file as a square of RGB bytes, the way up that a viewer shows it."""

import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

import workbench as wb
from workbench.recipes.mask_rcnn.data.pictures import HEIF, picture, upright

MAX_PIXELS = 80_000_000  # An iPhone's largest photograph has 48 million, and its panorama 63.
MIN_SIDE = 8

_FORMATS = ("JPEG", "PNG", "WEBP", "HEIF", "AVIF", "TIFF", "BMP", "GIF", "PPM")
_BACKDROP = (128, 128, 128, 255)  # Neither black nor white strokes vanish on it.
_LEAST_AREA = 0.4  # Of the largest square, in a random crop.
_MOST_STRETCH = 4 / 3


def centre(path: Path, size: int) -> np.ndarray:
    """The largest square in the middle of a picture, scaled to `size`."""
    return np.asarray(ImageOps.fit(decode(path, size), (size, size), Image.Resampling.BILINEAR))


def random_crop(path: Path, size: int, seed: int) -> np.ndarray:
    """A part of a picture that `seed` chooses, scaled to `size`, and mirrored half of the time."""
    image, random = decode(path, size), np.random.default_rng(seed)
    side = min(image.size) * math.sqrt(random.uniform(_LEAST_AREA, 1))
    stretch = _MOST_STRETCH ** random.uniform(-0.5, 0.5)
    width, height = min(side * stretch, image.width), min(side / stretch, image.height)
    left, top = random.uniform(0, image.width - width), random.uniform(0, image.height - height)
    box = left, top, left + width, top + height
    pixels = np.asarray(image.resize((size, size), Image.Resampling.BILINEAR, box))
    return pixels[:, ::-1] if random.random() < 0.5 else pixels


def decode(path: Path, size: int) -> Image.Image:
    """The upright picture in RGB. A JPEG is shrunk as it is read, as far as crops of `size` allow.

    Raises:
        DataError: It is damaged, or outside the limits on size.
    """
    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    try:
        # Given a path, Pillow scrambles an uncompressed TIFF that lies on its side.
        with path.open("rb") as file, Image.open(file, formats=formats) as image:
            _require_size(path, *image.size)
            if image.mode[0] in "IF":  # Pillow would clip deep greys.
                return Image.fromarray(picture(path, None)[2]())
            least = math.ceil(size / math.sqrt(_LEAST_AREA))
            image.draft(None, (least, least))
            return _flattened(upright(image))
    except wb.DataError:
        raise
    except Image.DecompressionBombError as error:
        raise wb.DataError(f"{path} is over the limit of {MAX_PIXELS:,} pixels.") from error
    except UnidentifiedImageError as error:
        raise wb.DataError(f"{path} {_why_unknown(path)}.") from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError) as error:
        cause = getattr(error, "strerror", None) or str(error).strip()
        raise wb.DataError(f"{path} cannot be read ({cause}).") from error


def _why_unknown(path: Path) -> str:
    if not HEIF and path.suffix.lower() in (".heic", ".heif", ".hif"):
        return "needs a decoder for HEIC: pip install pillow-heif"
    return "holds no picture of a known format" if path.stat().st_size else "is empty"


def _require_size(path: Path, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise wb.DataError(
            f"{path} is {width} x {height}, over the limit of {MAX_PIXELS:,} pixels."
        )
    if min(width, height) < MIN_SIDE:
        raise wb.DataError(f"{path} is {width} x {height}, under the limit of {MIN_SIDE} a side.")


def _flattened(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        # What lies under a transparent pixel is arbitrary, and no viewer shows it.
        image = Image.alpha_composite(
            Image.new("RGBA", image.size, _BACKDROP), image.convert("RGBA")
        )
    return image.convert("RGB")
