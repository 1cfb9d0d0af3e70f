"""A user's plotly figure, without the parts through which it could fetch or link to anything."""

import json
import re
from typing import Any

_MAP_TRACE = re.compile(r"choropleth.*|scatter(geo|map.*)|densitymap.*")
_MAP_LAYOUT = re.compile(r"(geo|map|mapbox)\d*")
# Their actions can set any attribute at all.
_CONTROLS = ("updatemenus", "sliders")
_EMBEDDED = re.compile(r"data:image/(png|jpeg|gif|webp);base64,[\w+/=]*")
# Plotly reads tags in every label. Those with no attributes only format text, but for
# "<s>", which is far more often a token.
_OTHER_TAG = re.compile(r"<(?!/?(b|i|u|em|strong|sub|sup|extra|br ?/?)>)", re.IGNORECASE)


def safe_figure(data: bytes) -> tuple[str, str]:
    """The JSON to draw, and a note of what was left out."""
    figure, left_out = json.loads(data), set()

    def cleaned(value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {name: cleaned(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [
                cleaned(item) if isinstance(item, str | list | dict) else item for item in value
            ]
        if not isinstance(value, str) or (key == "operation" and value in ("<", "<=")):
            return value
        if key == "source" and not _EMBEDDED.fullmatch(value):
            left_out.add("linked images")
            return None
        return _OTHER_TAG.sub("&lt;", value)

    given, layout = figure.get("data", []), figure.get("layout", {})
    traces = [trace for trace in given if not _MAP_TRACE.fullmatch(str(trace.get("type")))]
    if len(traces) < len(given):
        left_out.add("maps")
    if figure.get("frames") or any(map(layout.get, _CONTROLS)):
        left_out.add("controls and animation")
    for part in layout, layout.get("template", {}).get("layout", {}):
        for name in [name for name in part if name in _CONTROLS or _MAP_LAYOUT.fullmatch(name)]:
            del part[name]
    text = json.dumps(cleaned({"data": traces, "layout": layout}), separators=(",", ":"))
    note = f"Shown without its {', '.join(sorted(left_out))}. run.media has the whole figure."
    return text, note if left_out else ""
