"""Whether the memory of the images recipe stays flat at ten times the pictures.

Run `python benchmarks/pictures.py`. It exits with 1 if the target is missed. The network is the
miniature one at the default size of picture, so that it hides nothing and needs no download.
"""

import resource
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

FEW, MANY = 300, 3000
TARGET = 1.1


def write_folder(folder: Path, count: int) -> None:
    random = np.random.default_rng(0)
    for number in range(count):
        path = folder / f"class-{number % 3}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        tiles = Image.fromarray(random.integers(0, 256, (6, 8, 3), np.uint8))
        tiles.resize((320, 240), Image.Resampling.NEAREST).save(path)


def train_an_epoch(folder: str) -> None:
    """In a process of its own, which prints its peak of resident memory last."""
    from workbench.recipes import images

    config = replace(images.MINIATURE, size=images.DEFAULT.size, batch_size=30)
    images.train(folder, epochs=1, config=config, runs_dir=None, stats_every=0)
    unit = 1 if sys.platform == "darwin" else 1024
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit)


def peak_bytes(count: int) -> int:
    with tempfile.TemporaryDirectory() as folder:
        write_folder(Path(folder), count)
        return int(subprocess.check_output([sys.executable, __file__, folder]).split()[-1])


def main() -> int:
    few, many = peak_bytes(FEW), peak_bytes(MANY)
    print(f"Peak memory: {few / 1e6:.0f} MB for {FEW:,} pictures, {many / 1e6:.0f} MB for {MANY:,}")
    print(f"Ratio: {many / few:.2f}, with a target of {TARGET}")
    return int(many / few > TARGET)


if __name__ == "__main__":
    sys.exit(train_an_epoch(sys.argv[1]) if sys.argv[1:] else main())
