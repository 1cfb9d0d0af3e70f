#!/bin/sh
# Usage: sh scripts/install.sh EXTRA
# Creates .venv if it is missing, and installs this checkout into it with that extra.
set -eu

fail() {
    printf '%s\n' "$@" >&2
    exit 1
}

# Prints what is wrong with a Python, or nothing. Even Python 2 can run this.
objection() {
    "$1" -c '
import platform, sys
if sys.version_info < (3, 11):
    print("is Python %s, and the workbench needs 3.11 or later" % platform.python_version())
elif sys.platform == "darwin" and platform.machine() != "arm64":
    print("is an Intel build, and MLX needs an arm64 build on Apple silicon")
elif sys.platform == "darwin" and int(platform.mac_ver()[0].split(".")[0]) < 14:
    print("reports macOS %s, and MLX needs macOS 14 or later" % platform.mac_ver()[0])
' 2>/dev/null || echo "does not run"
}

find_python() {
    if [ -n "${PYTHON:-}" ]; then
        set -- "$PYTHON"
    else
        # The python3 that ships with macOS is too old, so look for a newer one beside it.
        set -- python3 python3.15 python3.14 python3.13 python3.12 python3.11
    fi
    for candidate; do
        if [ -z "$(objection "$candidate")" ]; then
            command -v "$candidate"
            return
        fi
    done
    fail "$1 $(objection "$1")." \
        "Install a current Python (python.org, or 'brew install python') and try again," \
        "or name one: make lab PYTHON=/path/to/python3"
}

if [ ! -e .venv/pyvenv.cfg ]; then
    python=$(find_python)
    if command -v uv >/dev/null; then
        uv venv --python "$python" .venv
    elif ! "$python" -m venv .venv; then
        rm -f .venv/pyvenv.cfg  # So that the next attempt starts again.
        fail "$python could not create .venv. On Debian or Ubuntu: apt install python3-venv"
    fi
fi

problem=$(objection .venv/bin/python)
[ -z "$problem" ] || fail ".venv/bin/python $problem." "Delete .venv and try again."

if command -v uv >/dev/null; then
    uv pip install --python .venv/bin/python --editable ".[$1]"
else
    .venv/bin/python -m pip --version >/dev/null 2>&1 || .venv/bin/python -m ensurepip
    .venv/bin/python -m pip install --disable-pip-version-check --editable ".[$1]"
fi

# MLX runs g++ for each fused CPU kernel, and the tests make hundreds. With its header precompiled,
# each takes a fraction of the time. Only for the tests: g++ never notices that this file is stale.
include=$(echo .venv/lib/python*/site-packages/mlx/include)
header=$include/mlx/backend/cpu/compiled_preamble.h
rm -f "$header.gch"
if [ "$1" = dev ] && [ "$(uname)" = Linux ]; then
    g++ -std=c++17 -O3 -w -fPIC -I "$include" -x c++-header "$header" -o "$header.gch" 2>/dev/null || :
fi
