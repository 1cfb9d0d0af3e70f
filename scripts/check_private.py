"""Fails if a module of the package uses another module's underscore names.

Usage: python scripts/check_private.py [FOLDER]
"""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

# A named tuple's public methods, which only look private.
PUBLIC = {"_asdict", "_fields", "_make", "_replace"}
# What `engine/backend` alone may use of MLX's and Python's internals.
INTERNALS = {"_current_frames", "_getframe", "_set_training_mode", "_split_dictionary"}


def is_own(node: ast.expr) -> bool:
    return ast.unparse(node) in ("self", "cls", "super()")


def foreign_uses(tree: ast.Module) -> Iterator[tuple[int, str]]:
    """The line and name of each import or attribute that the module does not define itself."""
    nodes = list(ast.walk(tree))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {node.attr for node in nodes if isinstance(node, ast.Attribute) and is_own(node.value)}
    for node in nodes:
        match node:
            case ast.ImportFrom(names=aliases):
                yield from ((node.lineno, alias.name) for alias in aliases)
            case ast.Attribute(attr=name) if name not in own:
                yield node.lineno, name
            case ast.Call(ast.Name("getattr" | "setattr"), [_, ast.Constant(str(name)), *_]):
                yield node.lineno, name


def main(folder: str = "workbench") -> int:
    found = [
        f"{path}:{line}: {name} is private to another module"
        for path in sorted(Path(folder).rglob("*.py"))
        for line, name in foreign_uses(ast.parse(path.read_bytes()))
        if name.startswith("_") and not name.endswith("__") and name not in PUBLIC
        if not (path.parent.name == "backend" and name in INTERNALS)
    ]
    print("\n".join(found) or "No module uses another's private names.")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
