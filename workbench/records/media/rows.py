"""`run.media`: a table of samples, whose values are read only when they are asked for."""

import base64
import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from workbench.display import plotly_figure
from workbench.records.media import images, sounds
from workbench.records.media.log import Entry, MediaLog
from workbench.records.rows import Rows, cell_text


def _with_arrays(item: dict[str, Any]) -> Any:
    """Plotly writes an array as base64, and would give it back like that."""
    if not {"dtype", "bdata"} <= item.keys() <= {"dtype", "bdata", "shape"}:
        return item
    shape = [int(size) for size in str(item.get("shape", -1)).split(",")]
    return np.frombuffer(base64.b64decode(item["bdata"]), item["dtype"]).reshape(shape)


_DECODERS: dict[str, Any] = {
    "text": lambda data: data.decode(errors="surrogatepass"),
    "image": images.decode,
    "audio": sounds.decode,
    "figure": lambda data: plotly_figure(json.loads(data, object_hook=_with_arrays)),
}


@dataclass(frozen=True, repr=False)
class Sample:
    """One logged value. `kind` is "text", "image", "audio" or "figure"."""

    name: str
    step: int | float
    kind: str
    _entry: Entry
    _log: MediaLog = field(compare=False)

    @property
    def value(self) -> Any:
        """A str, an array of bytes, `(samples, rate)` or a plotly figure. It is read each time.

        Raises:
            CheckpointError: Its file is missing or damaged.
        """
        return _DECODERS[self.kind](self._log.read(self._entry))

    def __repr__(self) -> str:
        return f"Sample({self.name!r}, step {self.step}, {self.kind}: {self._entry.about})"


class Samples(Rows[Sample]):
    """Prints a few words in place of each value, so that showing the table reads no file."""

    def __init__(self, log: MediaLog) -> None:
        rows = [Sample(e.name, e.shown_step, e.kind, e, log) for e in log.visible()]
        super().__init__(Sample, rows)
        self.columns = ("name", "step", "kind", "value")

    def to_pandas(self) -> Any:
        frame = super().to_pandas()
        from workbench.records.spreadsheet import guarded  # It needs pandas, which is optional.

        return guarded(frame)

    def cells(self) -> list[list[str]]:
        rows = [(row.name, row.step, row.kind, row._entry.about) for row in self]
        return [list(map(cell_text, row)) for row in rows]
