"""The JavaScript and CSS of the panels, and plotly's bundle, ready to send or to embed."""

import functools
import gzip
import importlib.resources
import re

STATIC = importlib.resources.files("workbench.widgets") / "static"

_IMPORT = re.compile(r'^import (\{[^}]*\}) from "\./([\w.-]+)";$', re.MULTILINE)
_EXPORT = re.compile(r"^export ((?:async )?(?:function|const|class) (\w+))", re.MULTILINE)


@functools.cache
def script(entry: str) -> str:
    """One expression whose value is the exports of the module `entry`.

    Neither a widget nor a single page can load a module by its relative path, so the modules are
    joined here, each in its own scope. They use only named imports and exported declarations.
    """
    bodies: dict[str, str] = {}

    def add(name: str) -> None:
        source = (STATIC / name).read_text(encoding="utf-8")
        for _, imported in _IMPORT.findall(source):
            if imported not in bodies:
                add(imported)
        exports = ", ".join(exported for _, exported in _EXPORT.findall(source))
        body = _EXPORT.sub(r"\1", _IMPORT.sub(r'const \1 = modules["\2"];', source))
        bodies[name] = f'modules["{name}"] = (() => {{\n{body}return {{ {exports} }};\n}})();\n'

    add(entry)
    joined = '"use strict";\nconst modules = {};\n' + "".join(bodies.values())
    return f'(() => {{\n{joined}return modules["{entry}"];\n}})()'


@functools.cache
def styles(*extra: str) -> str:
    """The CSS that every panel needs, followed by that of the `extra` files."""
    names = ("base.css", "panels.css", "health.css", "compare.css", *extra)
    return "".join((STATIC / name).read_text(encoding="utf-8") for name in names)


@functools.cache
def plotly_gzip() -> bytes:
    """The plotly.js that ships inside the plotly package, so that no network is needed."""
    bundle = importlib.resources.files("plotly") / "package_data" / "plotly.min.js"
    return gzip.compress(bundle.read_bytes(), compresslevel=4, mtime=0)
