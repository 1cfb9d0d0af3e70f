"""A logged value as the bytes of a file."""

import hashlib
from dataclasses import dataclass

SUFFIXES = {"text": "txt", "image": "png", "audio": "wav", "figure": "json"}
FILE_PATTERN = rf"^[0-9a-f]{{32}}\.({'|'.join(SUFFIXES.values())})\Z"


@dataclass(frozen=True)
class Content:
    """A value in the form in which it is kept, in memory and on disk alike.

    Attributes:
        about: A few words for a table, such as its size.
        note: What was changed to make it fit that form, which is shown beside it.
    """

    kind: str
    data: bytes
    about: str
    note: str = ""


def file_name(kind: str, data: bytes) -> str:
    """Named by its content, so that damage shows and a name never comes to mean another value."""
    return f"{hashlib.sha256(data).hexdigest()[:32]}.{SUFFIXES[kind]}"
