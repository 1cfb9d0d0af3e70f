"""Which files in a folder are recordings."""

from pathlib import Path

import soundfile

from workbench.recipes.data.files import PICTURE_SUFFIXES, visible_files
from workbench.recipes.data.summary import Summary

CONVERT = "Convert them to WAV or FLAC, as with `ffmpeg -i word.m4a word.wav`."

# A file with one of these endings is a recording even if it is damaged. The best copy comes first.
_READ = (".wav", ".flac", ".aiff", ".aif", ".aifc", ".caf", ".au", ".ogg", ".opus", ".mp3")
_NOT_READ = (".m4a", ".aac", ".mp4", ".mov", ".webm", ".wma", ".amr", ".3gp", ".raw", ".pcm")
_DOCUMENTS = {
    *(".txt", ".md", ".pdf", ".html", ".csv", ".tsv", ".json", ".yaml", ".log", ".py", ".pyc"),
    *(".ipynb", ".npy", ".npz", ".safetensors", *PICTURE_SUFFIXES),
}


def find_recordings(root: Path, summary: Summary) -> dict[Path, list[Path]]:
    """The recordings in each folder under `root`. Every other file is named in `summary`.

    A folder has an empty list if all its recordings are in formats that cannot be read.
    """
    found: dict[Path, list[Path]] = {}
    for file in visible_files(root, 3):
        name, suffix = file.relative_to(root), file.suffix.lower()
        if file.is_dir():
            summary.leave_out("folders that are empty, closed or too deep", name)
        elif suffix in _READ or _is_sound(file):
            found.setdefault(file.parent, []).append(file)
        elif suffix in _NOT_READ:
            found.setdefault(file.parent, [])
            summary.leave_out(f"as soundfile cannot read {suffix} (convert to WAV or FLAC)", name)
        else:
            summary.leave_out("not recordings", name)
    return found


def is_paperwork(folder: Path) -> bool:
    """Whether a folder holds stored runs or only documents, and so was never meant as a word."""
    if any(folder.glob("*/run.json")):
        return True
    suffixes = {file.suffix.lower() for file in visible_files(folder, 3)}
    return bool(suffixes) and suffixes <= _DOCUMENTS


def rank(file: Path) -> int:
    """Lower for the better of two copies."""
    return _READ.index(file.suffix.lower()) if file.suffix.lower() in _READ else len(_READ)


def _is_sound(file: Path) -> bool:
    if not file.is_file():
        return False
    try:
        with file.open("rb") as stream, soundfile.SoundFile(stream) as sound:
            # MP3 has no signature, so other files can pass for it.
            return sound.format != "MP3" or file.suffix.lower().startswith(".mp")
    except (OSError, TypeError, soundfile.LibsndfileError):  # A .raw file has no header to read.
        return False
