"""Small generated files in the formats that the recipes read. A model can learn each of them."""

import gzip
import struct
import wave
from pathlib import Path

import numpy as np
from PIL import Image

IDX_NAMES = {
    "x_train": "train-images-idx3-ubyte",
    "y_train": "train-labels-idx1-ubyte",
    "x_test": "t10k-images-idx3-ubyte",
    "y_test": "t10k-labels-idx1-ubyte",
}


def bar_images(train: int = 160, test: int = 40, side: int = 12) -> dict[str, np.ndarray]:
    """Noise with one bright row, whose number is the label."""
    labels = (np.arange(train + test) % 10).astype(np.uint8)
    pixels = np.random.default_rng(0).integers(0, 60, (len(labels), side, side), np.uint8)
    pixels[np.arange(len(labels)), labels + 1] = 255
    parts = pixels[:train], labels[:train], pixels[train:], labels[train:]
    return dict(zip(IDX_NAMES, parts, strict=True))


def idx_bytes(array: np.ndarray) -> bytes:
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def write_idx(folder: Path, arrays: dict[str, np.ndarray], suffix: str = "") -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for role, name in IDX_NAMES.items():
        data = idx_bytes(arrays[role])
        (folder / f"{name}{suffix}").write_bytes(gzip.compress(data) if suffix else data)
    return folder


def tone(hertz: float, rate: int, seconds: float = 0.5) -> np.ndarray:
    """A sine that fades in and out."""
    time = np.arange(round(rate * seconds)) / rate
    return 0.5 * np.sin(2 * np.pi * hertz * time) * np.sin(np.pi * time / seconds) ** 2


def write_wav(path: Path, samples: np.ndarray, rate: int) -> Path:
    """16-bit mono, written by the standard library and so independently of the reader."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(np.round(samples * 32767).astype("<i2").tobytes())
    return path


def write_spoken_digits(folder: Path, digits: int = 3, takes: int = 16) -> Path:
    """Each digit is a pitch."""
    for digit in range(digits):
        for take in range(takes):
            samples = tone(400 * (digit + 1) + 3 * take, 8000)
            write_wav(folder / f"{digit}_tone_{take}.wav", samples, 8000)
    return folder


def write_curved_table(path: Path, rows: int = 200) -> Path:
    """A target that depends on the square of one feature, with noise of deviation 0.2."""
    random = np.random.default_rng(0)
    x = random.uniform(-2, 2, (rows, 3))
    y = 5 + x[:, 0] ** 2 + x[:, 1] / 2 + random.normal(0, 0.2, rows)
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(path, np.column_stack([x, y]), "%.4f", ",", header="a,b,c,quality", comments="")
    return path


def write_pictures(folder: Path, names=("blue", "green", "red"), count: int = 10, seed: int = 0):
    """A folder of noisy PNG files for each name, in a colour of its own and of mixed sizes."""
    random = np.random.default_rng(seed)
    for label, name in enumerate(names):
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            pixels = random.integers(0, 80, (*random.integers(16, 32, 2), 3), np.uint8)
            pixels[..., 2 - label % 3] += 170
            Image.fromarray(pixels).save(folder / name / f"{number}.png")
    return folder


def write_data_folder(folder: Path) -> Path:
    """A `WORKBENCH_DATA` folder with a stand-in for each download."""
    write_idx(folder / "mnist", bar_images(side=28), ".gz")
    write_spoken_digits(folder / "fsdd")
    write_pictures(folder / "flower_photos")
    write_curved_table(folder / "wine" / "winequality-white.csv")
    return folder
