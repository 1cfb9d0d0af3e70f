"""The one widget behind every panel, and its two outputs in a notebook."""

import uuid
from collections.abc import Callable
from typing import Any

import anywidget
import ipywidgets
import traitlets
from IPython.display import display, update_display

from workbench.records.stamp import now
from workbench.widgets import assets
from workbench.widgets.saved import without_math
from workbench.widgets.state import notice_state

SECTIONS = (
    *("title", "hardware", "progress", "controls", "notice", "curves", "plan", "rules"),
    *("log", "counts", "details", "profiles", "check", "comparison", "autoplace", "summary"),
    *("others", "recompute_rules", "estimate", "samples", "rate_search", "health", "saved"),
    "output",
)

_KINDS_WITH_PLOTS = ("dashboard", "comparison", "profile", "rate_search")

# With no kernel, the widget's own output holds only an error, just above the saved view.
_HIDE_DEAD_WIDGET = (
    "<style>.jp-OutputArea-child:has(+ .jp-OutputArea-child [data-wb-saved]):not(:has(.wb))"
    "{display:none}</style>"
)


class _Plotly(ipywidgets.Widget):
    """Carries plotly.js to the browser, once for all panels. It is never displayed."""

    _model_name = traitlets.Unicode("DOMWidgetModel").tag(sync=True)
    gzip = traitlets.Bytes().tag(sync=True)

    _shared: "_Plotly | None" = None

    @classmethod
    def shared(cls) -> "_Plotly":
        if cls._shared is None or cls._shared.comm is None:
            cls._shared = cls(gzip=assets.plotly_gzip())
        return cls._shared


# A widget with one synchronised trait for each of `SECTIONS`.
_WithSections: Any = type(
    "_WithSections",
    (ipywidgets.Widget,),
    {name: traitlets.Any().tag(sync=True) for name in SECTIONS},
)


class _View(anywidget.AnyWidget):
    """Loads static/widget.js, which draws the `Panel` whose id is `_panel`.

    It carries no state, because anywidget drops every update of a widget that took 2 s to load.
    """

    _esm = f"export default {assets.script('widget.js')};"
    _css = assets.styles()
    _panel = traitlets.Unicode().tag(sync=True)
    _key = traitlets.Unicode().tag(sync=True)


class Panel(_WithSections):
    """Sends `SECTIONS` of state to the browser, each only when it has changed.

    Args:
        kind: The view that draws it, from static/views.js.

    Attributes:
        samples_at: Gives the view of one stop of the samples' slider, while its run has them.
    """

    _model_name = traitlets.Unicode("DOMWidgetModel").tag(sync=True)
    _sections = traitlets.Any(SECTIONS).tag(sync=True)
    _kind = traitlets.Unicode().tag(sync=True)
    _library = traitlets.Unicode().tag(sync=True)
    notice: dict[str, str] | None
    _view: _View | None

    def __init__(self, kind: str, **sections: Any) -> None:
        library = _Plotly.shared().model_id if kind in _KINDS_WITH_PLOTS else ""
        super().__init__(_kind=kind, _library=library, **sections)
        self._key, self._view = uuid.uuid4().hex, None
        self.samples_at: Callable[[int], dict[str, Any] | None] = lambda moment: None

    def update(self, sections: dict[str, Any]) -> None:
        """Send the sections that differ, in one message."""
        with self.hold_sync():
            for name, value in sections.items():
                setattr(self, name, value)

    def notify(self, text: str, tone: str = "good") -> None:
        """Show a message until the next click. `tone` is "good", "warn" or "bad"."""
        self.notice = notice_state(text, tone)

    def show(self, text: str, html: str) -> None:
        """Display the widget, then a saved view that the widget hides for as long as it works."""
        self._view = self._view or _View(_panel=self.model_id, _key=self._key)
        view = {"version_major": 2, "version_minor": 1, "model_id": self._view.model_id}
        display({"application/vnd.jupyter.widget-view+json": view, "text/plain": ""}, raw=True)
        self.saved = self._saved(text, html)
        display(self.saved, raw=True, display_id=self._key)

    def save(self, text: str, html: str) -> None:
        """Replace the saved view wherever this panel is shown."""
        if self._view:
            # A reloaded page has forgotten the display's id, so there the widget does the writing.
            self.saved = self._saved(text, html)
            update_display(self.saved, raw=True, display_id=self._key)

    def _saved(self, text: str, html: str) -> dict[str, str]:
        when = f"Saved at {now()}. This view is not live."
        html = without_math(f"{html}<p><small>{when}</small></p>")
        view = f'<div data-wb-saved="{self._key}">{html}</div>{_HIDE_DEAD_WIDGET}'
        return {"text/plain": f"{text}\n{when}", "text/html": view}
