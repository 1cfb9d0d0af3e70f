"""Labelled images in MNIST's formats: IDX files, gzipped or not, and `mnist.npz`."""

import gzip
import math
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

import workbench as wb
from workbench.recipes.data.files import PICTURE_SUFFIXES, visible_files
from workbench.recipes.data.summary import Summary, count_classes, require_training

MAX_BYTES = 4 * 2**30  # MNIST's largest file holds 47 MB.
MAX_CLASSES = 10_000

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_IDX_NAMES = {
    "x_train": "train-images",
    "y_train": "train-labels",
    "x_test": "(t10k|test)-images",
    "y_test": "(t10k|test)-labels",
}
_EXPECTED = (
    "Give mnist.npz, or a folder with train-images-idx3-ubyte, train-labels-idx1-ubyte, "
    "t10k-images-idx3-ubyte and t10k-labels-idx1-ubyte, gzipped or not."
)
_OTHER_RECIPE = (
    "`workbench train images --data FOLDER` trains on picture files, in colour or grey, with one "
    "folder for each class."
)


class Images(NamedTuple):
    """Pixels from 0 to 1, shaped (images, height, width, 1), and one class number for each."""

    x: np.ndarray
    y: np.ndarray


def read_images(path: Path) -> tuple[Images, Images]:
    """The training and test images of an `.npz` file, or of a folder with one or with IDX files."""
    summary = Summary(path)
    if path.is_file() and path.suffix.lower() == ".npz":
        parts = _read_npz(path, summary)
    elif path.is_file() and path.suffix.lower() in PICTURE_SUFFIXES:
        raise wb.DataError(f"{path} is a picture, which this recipe does not read. {_OTHER_RECIPE}")
    elif path.is_file() and not _idx_role(path):
        raise wb.DataError(f"{path} is not named like a file of MNIST. {_EXPECTED}")
    else:
        parts = _read_folder(path if path.is_dir() else path.parent, summary)

    train = _labelled(*parts["x_train"], *parts["y_train"])
    test = _labelled(*parts["x_test"], *parts["y_test"])
    if train.x.shape[1:] != test.x.shape[1:]:
        raise wb.DataError(
            f"The training images in {path} are {train.x.shape[1:3]} pixels and the test images "
            f"{test.x.shape[1:3]}. They must be the same size."
        )
    for file in sorted([*path.glob("[!.]*"), *path.glob("[!.]*/[!.]*")]):
        if file.is_file() and not any(name.endswith(str(file)) for _, name in parts.values()):
            summary.leave_out("beside the files that were read", file.relative_to(path))
    summarise(summary, train, test)
    return train, test


def summarise(summary: Summary, train: Images, test: Images) -> None:
    """Say what was read, and refuse a class that only the test part has."""
    labels = {"train": train.y, "test": test.y}
    classes = [str(label) for label in range(max(train.y.max(), test.y.max()) + 1)]
    counts = count_classes(classes, labels)
    # Labels may skip numbers, as EMNIST's letters skip 0.
    present = {name: row for name, row in counts.items() if any(row.values())}
    require_training(present, summary.source, "Add some, or number both parts' labels alike.")
    summary.show("image", {part: len(y) for part, y in labels.items()}, counts)


def read_idx(path: Path) -> np.ndarray:
    """The array in an IDX file. Compression is recognised by content, whatever the name says."""
    with _blaming(path), path.open("rb") as raw:
        stream = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        zeros, type_code, rank = struct.unpack(">HBB", _read_exactly(stream, 4))
        if zeros or type_code not in _IDX_TYPES or not 1 <= rank <= 4:
            raise ValueError("it does not start with an IDX header")
        shape = struct.unpack(f">{rank}I", _read_exactly(stream, 4 * rank))
        return _read_values(stream, shape, np.dtype(_IDX_TYPES[type_code]))


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, ValueError, RuntimeError, zlib.error, zipfile.BadZipFile) as error:
        raise wb.DataError(f"{path} cannot be read: {error}. Fetch or export it again.") from error


def _read_exactly(stream: IO[bytes] | BufferedIOBase, size: int) -> bytearray:
    """Read in pieces, so that memory follows what the file holds and not what it claims."""
    data = bytearray()
    while len(data) < size:
        piece = stream.read(min(size - len(data), 2**24))
        if not piece:
            raise EOFError(f"it is cut short, {size - len(data):,} bytes before its end")
        data += piece
    return data


def _read_values(
    stream: IO[bytes] | BufferedIOBase, shape: tuple[int, ...], dtype: np.dtype
) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    if size > MAX_BYTES:
        raise ValueError(
            f"its header claims a shape of {shape}, over the limit of {MAX_BYTES // 2**30} GiB"
        )
    values = np.frombuffer(_read_exactly(stream, size), dtype).reshape(shape)
    if stream.read(1):  # Reaching the end also makes gzip and zip verify their checksums.
        raise ValueError(f"it holds more than the shape {shape} in its header")
    return values


def _read_npz(path: Path, summary: Summary) -> dict[str, tuple[np.ndarray, str]]:
    """Read an `.npz` file without `np.load`, which would allocate whatever a header claims."""
    parts = {}
    with _blaming(path), zipfile.ZipFile(path) as archive:
        members = {name.lower().removesuffix(".npy"): name for name in archive.namelist()}
        for role in _IDX_NAMES:
            if role not in members:
                raise ValueError(f"it needs arrays named {', '.join(_IDX_NAMES)}, and lacks {role}")
            with archive.open(members[role]) as stream:
                if np.lib.format.read_magic(stream) == (1, 0):
                    shape, by_column, dtype = np.lib.format.read_array_header_1_0(stream)
                else:
                    shape, by_column, dtype = np.lib.format.read_array_header_2_0(stream)
                if dtype.kind not in "biuf":
                    raise ValueError(f"{role} holds {dtype}, not numbers")
                values = _read_values(stream, shape[::-1] if by_column else shape, dtype)
            parts[role] = (values.T if by_column else values, f"{role} in {path}")
    others = (name.removesuffix(".npy") for role, name in members.items() if role not in parts)
    summary.leave_out(f"other arrays in {path.name}", *others)
    return parts


def _idx_role(path: Path) -> str | None:
    name = re.sub(r"[._ ]", "-", path.name.lower())
    return next((role for role, words in _IDX_NAMES.items() if re.search(words, name)), None)


def _read_folder(folder: Path, summary: Summary) -> dict[str, tuple[np.ndarray, str]]:
    # One level down too: some unpackers give each file a folder of its own.
    files = [*sorted(folder.glob("*")), *sorted(folder.glob("*/*"))]
    files = [file for file in files if file.is_file() and not file.name.startswith(".")]
    found: dict[str, Path] = {}
    for file in files:
        if file.suffix.lower() not in PICTURE_SUFFIXES and (role := _idx_role(file)):
            found.setdefault(role, file)
    if len(found) == len(_IDX_NAMES):
        return {role: (read_idx(file), str(file)) for role, file in found.items()}

    archives = [file for file in files if file.suffix.lower() == ".npz"]
    archives = [file for file in archives if file.stem.lower() == "mnist"] or archives
    if len(archives) == 1:
        return _read_npz(archives[0], summary)
    if not found and any(f.suffix.lower() in PICTURE_SUFFIXES for f in visible_files(folder, 4)):
        raise wb.DataError(
            f"{folder} has pictures, which this recipe does not read. {_OTHER_RECIPE}"
        )
    missing = ", ".join(
        words.replace("(t10k|test)", "t10k")
        for role, words in _IDX_NAMES.items()
        if role not in found
    )
    raise wb.DataError(f"{folder} has no file for {missing}. {_EXPECTED}")


def _labelled(pixels: np.ndarray, pixels_name: str, labels: np.ndarray, labels_name: str) -> Images:
    if pixels.ndim == 2 and math.isqrt(pixels.shape[1]) ** 2 == pixels.shape[1]:
        side = math.isqrt(pixels.shape[1])
        pixels = pixels.reshape(len(pixels), side, side)
    if pixels.ndim == 3:
        pixels = pixels[..., None]
    if pixels.ndim == 4 and (pixels.shape[3] in (3, 4) or pixels.shape[1] == 3 < pixels.shape[3]):
        raise wb.DataError(
            f"{pixels_name} has shape {pixels.shape}, so it is in colour, and this recipe takes "
            f"one grey channel. Save the images as files: {_OTHER_RECIPE}"
        )
    if pixels.ndim != 4 or pixels.shape[3] != 1 or pixels.size == 0:
        raise wb.DataError(
            f"{pixels_name} has shape {pixels.shape}, not (images, height, width) of 1 or more."
        )
    if not 0 <= pixels.min() <= pixels.max() <= 255:
        raise wb.DataError(
            f"{pixels_name} runs from {pixels.min()} to {pixels.max()}. Pixels must be 0 to 255."
        )
    if labels.shape not in {(len(pixels),), (len(pixels), 1)}:
        raise wb.DataError(
            f"{labels_name} has shape {labels.shape}, but {pixels_name} has {len(pixels):,} "
            "images. Give one label for each image."
        )
    wrong = labels[(labels != np.floor(labels)) | (labels < 0) | (labels >= MAX_CLASSES)]
    if wrong.size:
        raise wb.DataError(
            f"{labels_name} has the label {wrong[0]}. Labels must be whole numbers from 0 to "
            f"{MAX_CLASSES - 1:,}."
        )
    already_scaled = pixels.dtype.kind in "fb" and pixels.max() <= 1
    x = pixels.astype(np.float32)
    x /= 1 if already_scaled else 255
    return Images(x, labels.ravel().astype(np.int32))
