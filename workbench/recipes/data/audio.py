"""Spoken words: recordings as one-second clips, split as their data set prescribes."""

import hashlib
import math
import re
import struct
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import soundfile

import workbench as wb
from workbench.recipes.data.files import visible_files
from workbench.recipes.data.recordings import CONVERT, find_recordings, is_paperwork, rank
from workbench.recipes.data.summary import Summary, count_classes, counted, listed, require_training

COMMANDS = ("yes", "no", "up", "down", "left", "right", "on", "off", "stop", "go")
MAX_SECONDS = 600  # The longest background recording of Speech Commands lasts 95 s.
RATES = range(1_000, 768_001)

_SPLITS = ("train", "validation", "test")
_NOISE_FOLDER = "_background_noise_"
_DIGIT_NAME = re.compile(r"(?P<digit>\d)_.+_(?P<take>\d+)")
# In libsndfile's log, for AIFF, AU, CAF, W64 and RF64. Ten digits mark a streamed file.
_CUT_SHORT = re.compile(r"(SSND|Data Size|data|riff|Riff size) *: (\d{1,9}) \(should be (\d+)\)")
_MP3_FRAME = 1152  # In samples. Encoders differ on whether their count includes its own frame.

_Parts = dict[str, list[tuple[Path | None, str]]]  # Files and their words. Silence has no file.


class Clips(NamedTuple):
    """Waveforms shaped (clips, samples), in float16 to halve their memory, and class numbers."""

    x: np.ndarray
    y: np.ndarray


@dataclass(frozen=True)
class Speech:
    """A set of spoken words. `noise` is all its background recordings, end to end, if any."""

    name: str
    words: list[str]
    rate: int
    train: Clips
    validation: Clips
    test: Clips
    noise: np.ndarray


def read_wav(path: Path, rate: int) -> np.ndarray:
    """A recording in any format that soundfile reads, as mono float32 at `rate`."""
    try:
        _check_length(path)
        with path.open("rb") as stream, soundfile.SoundFile(stream) as file:
            short = _CUT_SHORT.search(file.extra_info)
            if short and int(short[2]) > int(short[3]) + 1:
                raise ValueError(f"it is cut short: it has {short[3]} of {short[2]} bytes")
            if file.samplerate not in RATES:
                raise ValueError(f"its header claims {file.samplerate:,} samples a second")
            if not 0 < file.frames <= MAX_SECONDS * file.samplerate:
                seconds = file.frames / file.samplerate
                raise ValueError(f"it lasts {seconds:,.0f} s, and may last up to {MAX_SECONDS} s")
            wave = file.read(dtype="float32", always_2d=True).mean(axis=1)
            if file.format == "MP3" and len(wave) < file.frames - _MP3_FRAME and _has_count(path):
                raise ValueError(
                    f"it is cut short: it has {len(wave):,} of {file.frames:,} samples"
                )
        if not np.abs(wave).max() <= 100:
            raise ValueError("its samples are not finite numbers on a scale of -1 to 1")
    except (OSError, ValueError, soundfile.LibsndfileError) as error:
        cause = str(getattr(error, "error_string", error)).rstrip(".")
        raise wb.DataError(f"{path} cannot be read: {cause}. Replace or remove it.") from error
    if file.samplerate == rate:
        return wave
    from scipy.signal import resample_poly  # Slow to import, and seldom needed.

    return resample_poly(wave, rate, file.samplerate).astype(np.float32)


def _check_length(path: Path) -> None:
    """Refuse a file that ends before its samples do: libsndfile would read it without a word."""
    size = path.stat().st_size
    with path.open("rb") as file:
        signature = file.read(12)[:4]
        if signature == b"OggS":
            _check_pages(file, size)
        if signature != b"RIFF":
            return
        while len(header := file.read(8)) == 8:
            kind, length = struct.unpack("<4sI", header)
            if kind == b"data":
                # A recorder writing to a pipe cannot know the length, and claims the largest.
                streamed = length == 0xFFFFFFFF or 0x7FFF0000 <= length <= 0x80000000
                if length > size - file.tell() and not streamed:
                    raise ValueError(
                        f"it is cut short: its header claims {length:,} bytes of sound, and "
                        f"{size - file.tell():,} follow"
                    )
                return
            file.seek(length + length % 2, 1)


def _check_pages(file: BinaryIO, size: int) -> None:
    """Ogg states no length, but each page does. Some recorders never mark the last as such."""
    file.seek(0)
    while (header := file.read(27)) and b"OggS".startswith(header[:4]):
        segments = header[-1]
        end = file.tell() + segments + sum(file.read(segments))
        if len(header) < 27 or end > size:
            raise ValueError("it is cut short, in the middle of a page of sound")
        file.seek(end)


def _has_count(path: Path) -> bool:
    """Whether an MP3 file states its length. That of any other is only an estimate."""
    with path.open("rb") as file:
        while (tag := file.read(10))[:3] == b"ID3":  # Its size has seven bits in each byte.
            file.seek(sum(byte << 7 * place for place, byte in enumerate(tag[:5:-1])), 1)
        return bool(re.search(b"Xing|Info", file.read(40)))


def fit_length(wave: np.ndarray, samples: int) -> np.ndarray:
    """Centre a short recording in silence, or keep the loudest stretch of a long one."""
    missing = samples - len(wave)
    if missing >= 0:
        return np.pad(wave, (missing // 2, missing - missing // 2))
    energy = np.concatenate([[0], np.cumsum(np.square(wave, dtype=np.float64))])
    within = energy[samples:] - energy[:-samples]
    # Many stretches hold the whole word. The middle one leaves room on both sides of it.
    loudest = np.flatnonzero(within >= 0.99 * within.max())
    start = loudest[len(loudest) // 2]
    return wave[start : start + samples]


def hash_split(name: str) -> str:
    """Speech Commands' split: 80/10/10 by a hash of the speaker, so none is in two parts."""
    speaker = name.partition("_nohash_")[0]
    digest = int(hashlib.sha1(speaker.encode(errors="surrogateescape")).hexdigest(), 16)
    percentile = 100 * (digest % 2**27) / (2**27 - 1)
    return "validation" if percentile < 10 else "test" if percentile < 20 else "train"


def read_speech(folder: Path) -> Speech:
    """Read a folder of spoken words, in either of two layouts, and say what it held.

    Files named `digit_speaker_take.wav` are the Free Spoken Digit Dataset: takes 0 to 4 are its
    test set, and takes 5 to 9 are held out for validation.

    One folder for each word is Speech Commands' layout. If its ten commands are all there, other
    words are `unknown`. Otherwise every folder is a class. `silence` is added in both cases.
    """
    if not folder.is_dir():
        raise wb.DataError(f"{folder} is a file. Give a folder of recordings, unpacked.")
    summary = Summary(folder)
    found = find_recordings(folder, summary)
    found = {place: _without_copies(files, folder, summary) for place, files in found.items()}
    for place in (folder, folder / "recordings"):
        named = sum(bool(_DIGIT_NAME.fullmatch(file.stem)) for file in found.get(place, []))
        if named > 1 or (named and len(found) == 1):  # One such name beside words is a stray.
            return _read_digits(place, found, summary)
    return _read_commands(folder, found, summary)


def _without_copies(files: list[Path], root: Path, summary: Summary) -> list[Path]:
    """Of files with one name and one sound, the one in the best format."""
    kept: dict[str, list[Path]] = defaultdict(list)
    for file in sorted(files, key=rank):
        others = [other for other in kept[file.stem] if other.suffix.lower() != file.suffix.lower()]
        try:
            is_copy = any(_sound_alike(other, file) for other in others)
        except wb.DataError:
            read_wav(others[0], 8_000)  # The better file must be sound.
            summary.leave_out("damaged, beside a better file of its name", file.relative_to(root))
            continue
        if is_copy:
            summary.leave_out("copies of a recording in another format", file.relative_to(root))
        else:
            kept[file.stem].append(file)
    return sorted(file for group in kept.values() for file in group)


def _sound_alike(first: Path, second: Path) -> bool:
    """Whether two waves match at some shift: a lossy encoder adds a delay and some noise."""
    from scipy.signal import correlate  # Slow to import, and seldom needed.

    a, b = read_wav(first, 8_000), read_wav(second, 8_000)
    if not (a.any() and b.any()):
        return a.any() == b.any()
    return bool(correlate(a, b, method="fft").max() > 0.9 * np.linalg.norm(a) * np.linalg.norm(b))


def _read_digits(folder: Path, found: dict[Path, list[Path]], summary: Summary) -> Speech:
    parts: _Parts = {split: [] for split in _SPLITS}
    for file in found.pop(folder):
        name = _DIGIT_NAME.fullmatch(file.stem)
        if not name:
            raise wb.DataError(
                f"{file} is not named digit_speaker_take{file.suffix}. Rename or remove it."
            )
        take = int(name["take"])
        split = "test" if take < 5 else "validation" if take < 10 else "train"
        parts[split].append((file, name["digit"]))
    noises = found.pop(folder / _NOISE_FOLDER, [])
    summary.leave_out("not beside the digits' recordings", *_folders(found))
    words = sorted({word for part in parts.values() for _, word in part})
    rule = "Takes 0 to 4 are for testing, 5 to 9 for validation and the rest for training."
    return _assemble(folder, words, 8_000, parts, noises, rule, summary)


def _read_commands(folder: Path, found: dict[Path, list[Path]], summary: Summary) -> Speech:
    noises = found.pop(folder / _NOISE_FOLDER, [])
    recordings: dict[str, list[Path]] = defaultdict(list)
    for child in sorted(place for place in found if place.parent == folder and place != folder):
        if not found[child]:
            raise wb.DataError(
                f"The word {child.name!r} has no recording that can be read: those in {child} are "
                f"in a format that soundfile lacks. {CONVERT} If it is no word, move the folder."
            )
        recordings[_word(child)] += found.pop(child)
    if recordings:
        _refuse_lost_words(folder, set(recordings), found)
    summary.leave_out("not directly in a word's folder", *_folders(found))
    if not recordings:
        advice = (
            f"{folder} has no recordings to use. Give a folder with one folder of recordings for "
            "each word, or with files named digit_speaker_take.wav."
        )
        raise wb.DataError(" ".join([advice, *(f"{line}." for line in summary.remarks())]))
    keywords = [word for word in recordings if word not in ("silence", "unknown")]
    for word in filter(re.compile("background.?noise").fullmatch, keywords):
        summary.note(f"{word!r} is read as a word. To mix it in, call its folder {_NOISE_FOLDER}.")
    if set(COMMANDS) < set(keywords):
        rest = listed(word for word in keywords if word not in COMMANDS)
        summary.note(f"The ten standard commands are here, so other words are 'unknown': {rest}.")
    if set(COMMANDS) <= set(keywords):
        keywords = list(COMMANDS)

    parts: _Parts = {split: [] for split in _SPLITS}
    others: dict[str, list[Path]] = defaultdict(list)
    for word, files in recordings.items():
        for file in files:
            split = hash_split(file.stem + ".wav")
            if word in keywords or word == "silence":
                parts[split].append((file, word))
            else:
                others[split].append(file)
    for split, part in parts.items():
        share = math.ceil(len(part) / max(len(keywords), 1))  # As many as an average keyword has.
        order = np.random.default_rng(0).permutation(len(others[split]))
        part += [(others[split][index], "unknown") for index in order[:share]]
        spare = (others[split][index].relative_to(folder) for index in sorted(order[share:]))
        summary.leave_out("so that 'unknown' is no larger than an average word", *spare)
        if "silence" not in recordings:
            part += [(None, "silence")] * share
    if "silence" not in recordings:
        summary.note(f"The clips of 'silence' are made from {'noise' if noises else 'zeros'}.")

    words = ["silence", *(["unknown"] if any(others.values()) else []), *keywords]
    rule = (
        "A hash of each file's name, up to '_nohash_', sends a tenth of the speakers to testing "
        "and a tenth to validation."
    )
    return _assemble(folder, words, 16_000, parts, noises, rule, summary)


def _word(folder: Path) -> str:
    return folder.name.strip("_").lower()


def _refuse_lost_words(folder: Path, words: set[str], unused: dict[Path, list[Path]]) -> None:
    """A folder beside the words is a word too, even if no recording was found directly in it."""
    for child in visible_files(folder, 1):
        if not child.is_dir() or _word(child) in words or child.name == _NOISE_FOLDER:
            continue
        if inner := [place for place in unused if child in place.parents]:
            cause = f"its recordings are further in, as in {inner[0]}. Move them up to {child}."
        elif is_paperwork(child):
            continue
        elif files := [file.relative_to(child) for file in visible_files(child, 4)]:
            cause = f"{child} holds only {listed(files)}. Put WAV or FLAC files directly in it."
        else:
            cause = f"{child} is empty. Add recordings."
        raise wb.DataError(
            f"The word {child.name!r} has no recording to train on: {cause} If it is no word, move "
            "the folder."
        )


def _folders(found: dict[Path, list[Path]]) -> list[str]:
    return [f"{counted(len(found[at]), 'recording')} in {at}" for at in sorted(found) if found[at]]


def _assemble(
    folder: Path,
    words: list[str],
    rate: int,
    parts: _Parts,
    noises: list[Path],
    rule: str,
    summary: Summary,
) -> Speech:
    labels = {split: [words.index(word) for _, word in part] for split, part in parts.items()}
    counts = count_classes(words, labels)
    require_training(counts, folder, f"{rule} Add more recordings.")
    if not parts["test"]:
        raise wb.DataError(
            f"No recording in {folder} falls in the test set. {rule} Add more recordings."
        )
    noise = np.concatenate([np.zeros(0, np.float32), *(read_wav(file, rate) for file in noises)])
    if noises:
        summary.note(f"The background noise comes from {counted(len(noises), 'recording')}.")
    if 0 < len(noise) < rate:
        noise = np.resize(noise, rate)

    random = np.random.default_rng(0)
    clips = []
    for split in _SPLITS:
        x = np.zeros((len(parts[split]), rate), np.float16)
        for row, (file, _) in zip(x, parts[split], strict=True):
            if file:
                wave = read_wav(file, rate)
                row[:] = fit_length(wave, rate)
                if len(wave) > rate:
                    summary.leave_out("all but the loudest second", file.relative_to(folder))
            elif len(noise):  # A clip of silence is quiet background noise.
                start = random.integers(len(noise) - rate + 1)
                row[:] = random.uniform(0, 0.1) * noise[start : start + rate]
        clips.append(Clips(x, np.array(labels[split], np.int32)))
    summary.show("clip", {split: len(part) for split, part in parts.items()}, counts)
    train, validation, test = clips
    return Speech(str(folder), words, rate, train, validation, test, noise)
