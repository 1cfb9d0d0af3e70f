"""The names of a checkpoint's files, and of the checkpoints in a run's folder."""

import re
import zlib
from pathlib import Path
from typing import Annotated

import msgspec

MANIFEST = "checkpoint.json"
WEIGHTS = "weights.safetensors"
STATE = "state.safetensors"
CHECKPOINTS = "checkpoints"

# In the manifest's copy of the optimizer's state, this key names an array of the state file.
ARRAY = "$array"

Count = Annotated[int, msgspec.Meta(ge=0)]

_NAME = re.compile(r"(\d+)-step-(\d+)")


def checkpoint_name(serial: int, step: int) -> str:
    return f"{serial:06d}-step-{step}"


def serial_of(checkpoint: Path) -> int:
    return int(checkpoint.name.partition("-")[0])


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


def checkpoints_in(run: Path) -> list[Path]:
    """A run's checkpoints, the latest first."""
    found = (path for path in (run / CHECKPOINTS).glob("*") if _NAME.fullmatch(path.name))
    return sorted(found, key=serial_of, reverse=True)


def set_aside(path: Path) -> Path:
    """Where an old checkpoint waits for the instant in which a new one takes its name."""
    return path.parent / f".{path.name}.previous"


def file_facts(path: Path) -> dict[str, int]:
    size = checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            size, checksum = size + len(chunk), zlib.crc32(chunk, checksum)
    return {"bytes": size, "crc32": checksum}
