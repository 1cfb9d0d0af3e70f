"""A run's samples at a bounded size, as static/samples.js reads them."""

import base64
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from workbench.errors import CheckpointError
from workbench.records.media import images, sounds
from workbench.records.media.log import Entry, MediaLog
from workbench.widgets.safe_figure import safe_figure

MAX_STOPS = 1_000
MAX_NAMES = 24
MAX_CHARACTERS = 20_000
MAX_SIDE = 1024
MAX_SOUND_BYTES = 3 * 10**6
MAX_VIEW_BYTES = 8 * 10**6
REPORT_STOPS, REPORT_BYTES = 50, 20 * 10**6

_WHOLE = "run.media has all of it."

State = dict[str, Any]
Item = TypeVar("Item")


class SampleViews:
    """What each stop of the slider shows: for every name, its latest sample up to there."""

    def __init__(self, log: MediaLog) -> None:
        self._log = log
        self._changes = 0
        self._state: State | None = None
        self._previews: dict[Entry, State] = {}  # Those of the latest stop.

    def state(self) -> State | None:
        """The stops, and the view of the last. The browser asks for any other with `at`."""
        if self._changes != self._log.changes:
            self._changes, entries = self._log.changes, self._log.visible()
            stops, self._state = _spread(_stops(entries), MAX_STOPS), None
            if stops:
                self._state = {
                    "stops": stops,
                    "latest": self._view(entries, stops[-1][0], keep=True),
                }
        return self._state

    def at(self, moment: int) -> State:
        return self._view(self._log.visible(), moment)

    def for_report(self) -> State | None:
        """Evenly spread stops with all their views, which list each sample by its index."""
        entries = self._log.visible()
        if not (every := _stops(entries)):
            return None
        count = REPORT_STOPS
        while True:
            stops = _spread(every, count)
            if (embedded := self._embedded(entries, stops)) is not None:
                return embedded | {"stops": stops, "total": len(every)}
            count = len(stops) // 2

    def _embedded(self, entries: list[Entry], stops: list[list[Any]]) -> State | None:
        """Gives `None` if they take too much room. One view always fits."""
        items: list[State] = []
        views, indices, size = [], {}, 0
        for moment, _ in stops:
            view = self._view(entries, moment, keep=True)
            for item in view["items"]:
                if (key := (item["id"], "value" in item)) not in indices:
                    indices[key], size = len(items), size + len(item.get("value", ""))
                    items.append(item)
            if size > REPORT_BYTES and len(stops) > 1:
                return None
            views.append(view | {"items": [indices[i["id"], "value" in i] for i in view["items"]]})
        return {"views": views, "items": items}

    def _view(self, entries: Iterable[Entry], moment: int, keep: bool = False) -> State:
        latest = {entry.name: entry for entry in entries if entry.moment <= moment}
        newest = {entry.id for entry in sorted(latest.values(), key=lambda e: e.id)[-MAX_NAMES:]}
        previews, items, room = {}, [], MAX_VIEW_BYTES
        for entry in (entry for entry in latest.values() if entry.id in newest):
            preview = previews[entry] = self._previews.get(entry) or self._preview(entry)
            if (size := len(preview.get("value", ""))) > room:
                preview, size = {"problem": f"There is no room left to show it. {_WHOLE}"}, 0
            room -= size
            facts = {"id": entry.id, "name": entry.name, "kind": entry.kind, "about": entry.about}
            items.append(facts | {"step": entry.shown_step} | preview)
        if keep:
            self._previews = previews
        return {"moment": moment, "items": items, "omitted": len(latest) - len(items)}

    def _preview(self, entry: Entry) -> State:
        try:
            value, note = _PREVIEWS[entry.kind](self._log.read(entry))
        except CheckpointError as error:
            return {"problem": str(error)}
        if len(value) > MAX_VIEW_BYTES:
            return {"problem": f"It is too large to show here. {_WHOLE}"}
        return {"value": value, "note": f"{entry.note} {note}".strip()}


def _stops(entries: Iterable[Entry]) -> list[list[Any]]:
    return sorted(map(list, {entry.moment: entry.shown_step for entry in entries}.items()))


def _spread(items: Sequence[Item], count: int) -> list[Item]:
    """At most `count` of them, at even distances, with the last and if there is room the first."""
    if len(items) <= count:
        return list(items)
    first = [items[index * (len(items) - 1) // (count - 1)] for index in range(count - 1)]
    return [*first, items[-1]]


def _text(data: bytes) -> tuple[str, str]:
    text = data.decode(errors="replace")
    note = f"These are its first {MAX_CHARACTERS:,} characters. {_WHOLE}"
    return text[:MAX_CHARACTERS], note if len(text) > MAX_CHARACTERS else ""


def _image(data: bytes) -> tuple[str, str]:
    shown = images.reduced(data, MAX_SIDE)
    return _address("image/png", shown), "" if shown is data else f"Shown smaller. {_WHOLE}"


def _audio(data: bytes) -> tuple[str, str]:
    shown = sounds.shortened(data, MAX_SOUND_BYTES)
    return _address("audio/wav", shown), "" if shown is data else f"This is its start. {_WHOLE}"


def _address(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


_PREVIEWS = {"text": _text, "image": _image, "audio": _audio, "figure": safe_figure}
