"""Which files in a folder are recordings."""

from pathlib import Path

import soundfile

from workbench.recipes.data.files import visible_files
from workbench.recipes.data.summary import Summary

CONVERT = "Convert them to WAV or FLAC, as with `ffmpeg -i word.m4a word.wav`."

# A file with one of these endings is a recording even if it is damaged. The best copy comes first.
_READ = (".wav", ".flac", ".aiff", ".aif", ".aifc", ".caf", ".au", ".ogg", ".opus", ".mp3")
_NOT_READ = (".m4a", ".aac", ".mp4", ".mov", ".webm", ".wma", ".amr", ".3gp", ".raw", ".pcm")


def find_recordings(root: Path, summary: Summary) -> dict[Path, list[Path]]:
    """The recordings in each folder under `root`. Every other file is named in `summary`.

    A folder has an empty list if all its recordings are in formats that cannot be read.
    """
    found: dict[Path, dict[str, Path]] = {}
    for file in sorted(visible_files(root, 3), key=_rank):
        name, suffix = file.relative_to(root), file.suffix.lower()
        if file.is_dir():
            summary.leave_out("folders that are empty, closed or too deep", name)
        elif suffix in _READ or _is_sound(file):
            first = found.setdefault(file.parent, {}).setdefault(file.stem, file)
            if first.suffix.lower() != suffix:
                summary.leave_out("copies of a recording in another format", name)
            elif first != file:  # Such as a.wav and a.WAV.
                found[file.parent][file.name] = file
        elif suffix in _NOT_READ:
            found.setdefault(file.parent, {})
            summary.leave_out(f"as soundfile cannot read {suffix} (convert to WAV or FLAC)", name)
        else:
            summary.leave_out("not recordings", name)
    return {folder: sorted(files.values()) for folder, files in found.items()}


def _rank(file: Path) -> int:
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
