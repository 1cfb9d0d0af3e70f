"""Where a recipe's data comes from: the user's path, the data folder, or one checked download."""

import hashlib
import os
import sys
import tarfile
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pooch

import workbench as wb

_UNPACKERS = {".tar.gz": pooch.Untar, ".tgz": pooch.Untar, ".zip": pooch.Unzip}


class Unavailable(wb.DataError):
    """The data is not on this machine and could not be downloaded."""


@dataclass(frozen=True)
class Download:
    """A public data set.

    Attributes:
        title: Its name in messages.
        url: A file, or a `.tar.gz`, `.tgz` or `.zip` archive to unpack.
        place: The file or folder that holds it, within the data folder.
        checksum: Of the downloaded file, as `"sha256:..."` or `"md5:..."`.
        inner: The folder to keep from an archive.
        contents: In place of `checksum`, the `folder_checksum` of what is kept. For archives
            that a server builds on demand, whose own bytes may change.
    """

    title: str
    url: str
    place: str
    checksum: str | None = None
    inner: str = ""
    contents: str | None = None


MNIST = Download(
    "MNIST",
    "https://storage.googleapis.com/tensorflow/tf-keras-datasets/mnist.npz",
    place="mnist",
    checksum="sha256:731c5ac602752760c8e48fbffcf8c3b850d9dc2a2aedcf2cc48468fc17b673d1",
)
SPOKEN_DIGITS = Download(
    "The Free Spoken Digit Dataset",
    "https://github.com/Jakobovski/free-spoken-digit-dataset/archive/refs/tags/v1.0.10.tar.gz",
    place="fsdd",
    inner="free-spoken-digit-dataset-1.0.10/recordings",
    contents="45a9b976ba3397a2fd5c70a9f2e43c34f442a3a6be47392ecfc41174b678f37e",
)
FLOWERS = Download(
    "TensorFlow's set of flower photographs",
    "https://storage.googleapis.com/download.tensorflow.org/example_images/flower_photos.tgz",
    place="flower_photos",
    checksum="sha256:4c54ace7911aaffe13a365c34f650e71dd5bf1be0a58b464e5a7183e3e595d9c",
    inner="flower_photos",
)
WINE_QUALITY = Download(
    "White Wine Quality",
    "https://archive.ics.uci.edu/ml/machine-learning-databases/wine-quality/winequality-white.csv",
    place="wine/winequality-white.csv",
    checksum="sha256:76c3f809815c17c07212622f776311faeb31e87610d52c26d87d6e361b169836",
)


def data_folder() -> Path:
    """`WORKBENCH_DATA`, or else this user's cache folder."""
    return Path(os.environ.get("WORKBENCH_DATA") or pooch.os_cache("mlx-workbench")).expanduser()


def locate(source: Download, given: str | Path | None = None, *, download: bool = True) -> Path:
    """Find a data set, downloading it if this is its first use.

    Args:
        source: The data set to use when none is given.
        given: The user's own file or folder. A folder laid out like the data folder also works.
        download: Whether the network may be used.

    Raises:
        Unavailable: It is not here and cannot be fetched. The message says what to put where.
        DataError: `given` does not exist, or the download is not the published data.
    """
    if given is not None:
        path = Path(given).expanduser()
        if not path.exists():
            raise wb.DataError(f"{path} does not exist. Give the path of your data.")
        return path / source.place if _holds_data(path / source.place) else path

    place = data_folder() / source.place
    if _holds_data(place):
        return place
    if not download:
        raise Unavailable(_instructions(source, place, "downloading is turned off"))
    try:
        _fetch(source, place)
    except OSError as error:  # Network errors are OSErrors too.
        reason = error.strerror or type(error).__name__
        raise Unavailable(_instructions(source, place, f"fetching it failed ({reason})")) from error
    except (ValueError, tarfile.TarError, zipfile.BadZipFile, EOFError) as error:
        raise wb.DataError(
            f"The download from {source.url} failed its checksum or is not a whole archive, so it "
            f"was discarded. Try again, or fetch the data yourself and give its path. {error}"
        ) from error
    return place


def folder_checksum(folder: Path) -> str:
    """The SHA-256 of the names and contents of a folder's files."""
    digest = hashlib.sha256()
    for file in sorted(path for path in folder.glob("*") if path.is_file()):
        digest.update(file.name.encode() + file.read_bytes())
    return digest.hexdigest()


def _holds_data(place: Path) -> bool:
    return place.is_file() or any(not path.name.startswith(".") for path in place.glob("*"))


def _fetch(source: Download, place: Path) -> None:
    """Download beside `place` and rename, so that an interruption leaves no half of a data set."""
    place.parent.mkdir(parents=True, exist_ok=True)
    print(f"Downloading {source.url} to {place}", file=sys.stderr)
    pooch.get_logger().setLevel("WARNING")  # Its notices name the temporary folder.
    with tempfile.TemporaryDirectory(dir=place.parent, prefix=".download-") as scratch:
        file = Path(scratch, "download", source.url.rpartition("/")[2])
        unpack = next((kind for end, kind in _UNPACKERS.items() if file.name.endswith(end)), None)
        processor = unpack and unpack(extract_dir="unpacked")
        downloader: Any = pooch.HTTPDownloader(progressbar=True, timeout=15)
        pooch.retrieve(source.url, source.checksum, file.name, file.parent, processor, downloader)
        file.chmod(file.parent.stat().st_mode & 0o666)  # It was a private temporary file.
        kept = file if Path(source.place).suffix else file.parent
        if unpack:
            kept = file.parent / "unpacked" / source.inner
        if source.contents and (found := folder_checksum(kept)) != source.contents:
            raise ValueError(f"Its files have the checksum {found}, not {source.contents}.")

        if place.is_dir():  # It holds hidden files at most, and they stay.
            for path in kept.iterdir():
                path.rename(place / path.name)
        else:
            kept.rename(place)


def _instructions(source: Download, place: Path, reason: str) -> str:
    if source.url.endswith(tuple(_UNPACKERS)):
        action = f"unpack it and put the contents of {source.inner or 'the archive'} in {place}"
    else:
        action = f"save it {'as' if Path(source.place).suffix else 'in'} {place}"
    return (
        f"{source.title} is not at {place}, and {reason}. Download {source.url} and {action}, "
        "or give the path of your own copy (--data)."
    )
