"""Which code a run came from: its script or notebook, and the git commit."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

_GIT_SECONDS = 2


def provenance() -> dict[str, Any]:
    """The "script", the "git_commit" and whether tracked files differ from it, where known."""
    file = script()
    folder = Path(file).parent if file and os.path.isfile(file) else Path()
    return {"script": file} | _git(folder)


def script() -> str | None:
    main = vars(sys.modules["__main__"])
    # JupyterLab and VS Code each name the notebook in its kernel.
    names = (main.get(name) for name in ("__session__", "__vsc_ipynb_file__", "__file__"))
    return next(map(str, filter(None, names)), None)


def _git(folder: Path) -> dict[str, Any]:
    unknown = {"git_commit": None, "git_dirty": None}
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"]
    try:
        folder = folder.resolve()
        # On a Mac without the developer tools, calling git opens a dialog that offers them.
        if not any((above / ".git").exists() for above in (folder, *folder.parents)):
            return unknown
        status = subprocess.run(
            command, cwd=folder, capture_output=True, timeout=_GIT_SECONDS, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return unknown
    lines = status.stdout.decode(errors="replace").splitlines()
    commit = lines[0].removeprefix("# branch.oid ")
    if commit == "(initial)":
        return unknown
    return {"git_commit": commit, "git_dirty": any(line[0] != "#" for line in lines)}
