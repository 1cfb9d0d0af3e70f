"""`workbench doctor`: what is installed, whether each device trains, and what it refuses."""

import dataclasses
import json
import platform
import sys
from collections import Counter
from typing import Any

from workbench.doctor.supervisor import FAULTS, MLX, STAND_IN, TRAINING, Result, supervise
from workbench.engine.backend import assumptions, blas, installation
from workbench.engine.devices.device import devices

_PACKAGES = ("numpy", "jupyterlab", "ipykernel", "ipywidgets", "anywidget", "plotly")
# -P keeps a file in the user's folder, such as their own `random.py`, from hiding a module.
_WORKER = (sys.executable, "-P", "-m", "workbench.doctor.worker")
_SECONDS = 180


def main(as_json: bool) -> int:
    """Print the report. Returns 1 if something crashed or computed a wrong result."""
    report = describe(supervise(_WORKER, _SECONDS))
    print(json.dumps(report) if as_json else as_text(report))
    return 0 if report["ok"] else 1


def describe(results: list[Result]) -> dict[str, Any]:
    """This machine and the worker's results, as plain JSON."""
    installed = installation.Installation.here()
    versions = {
        "mlx-workbench": installation.version_of("mlx-workbench"),
        **installed.packages,
        "python": platform.python_version(),
        **{name: installation.version_of(name) for name in _PACKAGES},
    }
    return {
        "ok": not any(result.outcome in FAULTS for result in results),
        "versions": versions,
        "platform": platform.platform(),
        "blas": blas.describe(),
        "devices": [dataclasses.asdict(device) for device in devices()],
        "problems": [
            *installation.problems(installed),
            *filter(None, [installation.compiler_problem()]),
        ],
        "tested_mlx": list(assumptions.TESTED_VERSIONS),
        "assumptions": [dataclasses.asdict(r) for r in results if r.device == MLX],
        "training": [dataclasses.asdict(r) for r in results if r.probe == TRAINING],
        "probes": [
            dataclasses.asdict(r) for r in results if r.probe != TRAINING and r.device != MLX
        ],
        "differences": _differences(results),
    }


def _differences(results: list[Result]) -> list[dict[str, str]] | None:
    """Where the real GPU does not do what the stand-in does. `None` without a real GPU."""
    assumed = {result.probe: result for result in results if result.device == STAND_IN}
    pairs = [(r, assumed[r.probe]) for r in results if r.device == "gpu" and r.probe in assumed]
    if not pairs:
        return None
    return [
        {"probe": real.probe, "gpu": real.outcome, STAND_IN: other.outcome, "message": real.message}
        for real, other in pairs
        if real.outcome.replace("imprecise", "works") != other.outcome
    ]


def as_text(report: dict[str, Any]) -> str:
    versions = (f"{name} {version or 'missing'}" for name, version in report["versions"].items())
    sections = {
        "Versions": [", ".join(versions), report["platform"], f"BLAS: {report['blas']}"],
        "Devices": [*map(_device_line, report["devices"]), *report["problems"]],
        "Training": [f"{r['device']}: {r['outcome']}. {r['message']}" for r in report["training"]],
        f"Assumptions about MLX (tested with {', '.join(report['tested_mlx'])})": [
            f"holds: {r['probe']}" if r["outcome"] == "works" else f"{r['outcome']}: {r['message']}"
            for r in report["assumptions"]
        ],
        "Ops and types": _probe_lines(report["probes"]),
        "The GPU against the stand-in": _difference_lines(report["differences"]),
    }
    blocks = ["\n  ".join([title, *lines]) for title, lines in sections.items()]
    ending = "No fault found." if report["ok"] else "Faults found: attach `--json` to a report."
    return "\n\n".join([*blocks, ending])


def _device_line(device: dict[str, Any]) -> str:
    memory = f", {device['memory_bytes'] / 2**30:.0f} GB" if device["memory_bytes"] else ""
    state = "" if device["available"] else "unavailable. "
    return f"{device['device']}: {state}{device['description']}{memory}"


def _probe_lines(probes: list[dict[str, str]]) -> list[str]:
    counts: dict[str, Counter[str]] = {}
    for probe in (probe for probe in probes if probe["device"]):
        counts.setdefault(probe["device"], Counter())[probe["outcome"]] += 1
    lines = [
        f"{device}: " + ", ".join(f"{outcome} ({count})" for outcome, count in outcomes.items())
        for device, outcomes in counts.items()
    ]
    return lines + [
        f"{probe['device']} {probe['probe']}: {probe['outcome']}. {probe['message']}".strip()
        for probe in probes
        if probe["outcome"] in (*FAULTS, "imprecise")
    ]


def _difference_lines(differences: list[dict[str, str]] | None) -> list[str]:
    if differences is None:
        return ["Not compared: there is no GPU here."]
    return [
        f"{row['probe']}: {row['gpu']} on the GPU, {row[STAND_IN]} on the stand-in. "
        f"{row['message']}".strip()
        for row in differences
    ] or ["The GPU refuses just what the stand-in does."]
