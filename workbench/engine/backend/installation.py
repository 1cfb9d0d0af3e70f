"""What is wrong with how Python and MLX are installed. It needs no MLX, which may fail to load."""

import functools
import importlib.metadata
import platform
import shutil
import subprocess
from dataclasses import dataclass

_BACKENDS = ("mlx-metal", "mlx-cuda-12", "mlx-cuda-13", "mlx-cpu")


@dataclass(frozen=True)
class Installation:
    """`packages` has the versions of MLX and of its backends, where they are installed."""

    system: str
    machine: str
    packages: dict[str, str]
    translated: bool = False
    virtual: bool = False

    @classmethod
    def here(cls) -> "Installation":
        versions = {name: version_of(name) for name in ("mlx", *_BACKENDS)}
        return cls(
            platform.system(),
            platform.machine(),
            {name: version for name, version in versions.items() if version},
            translated=_macos_flag("sysctl.proc_translated"),
            virtual=_macos_flag("kern.hv_vmm_present"),
        )


def version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _ask_macos(*command: str) -> bytes:
    if platform.system() != "Darwin":
        return b""
    try:
        return subprocess.run(command, capture_output=True, timeout=5).stdout.strip()
    except (OSError, subprocess.TimeoutExpired):
        return b""


def _macos_flag(name: str) -> bool:
    return _ask_macos("/usr/sbin/sysctl", "-n", name) == b"1"


@functools.cache
def compiler_problem() -> str:
    """Why MLX cannot build its fused CPU kernels, with the remedy, or "" if it can."""
    if platform.system() == "Darwin":
        # Every Mac has a g++, but without the developer tools it only offers to install them.
        found, remedy = bool(_ask_macos("xcode-select", "-p")), "Run `xcode-select --install`"
    else:
        found, remedy = bool(shutil.which("g++")), "Install g++"
    missing = "There is no C++ compiler, which MLX needs to compile a step that uses the CPU."
    return "" if found else f"{missing} {remedy}, and restart Python."


def problems(installed: Installation) -> list[str]:
    """Each reason why MLX may not load or may find no GPU, with its remedy."""
    on_mac, found = installed.system == "Darwin", []
    backends = {name: version for name, version in installed.packages.items() if name != "mlx"}
    version = installed.packages.get("mlx")
    requirement = "mlx" if on_mac else "'mlx[cpu]'"
    if on_mac and installed.translated:
        found.append("This is an Intel build of Python, run by Rosetta. Install an arm64 Python.")
    elif on_mac and installed.machine != "arm64":
        found.append("This Mac has an Intel processor, and MLX's GPU needs Apple silicon.")
    elif version is None:
        found.append(f"MLX is not installed. Run `pip install {requirement}`.")
    elif not backends:
        found.append(
            "No backend wheel of MLX is installed. Unless MLX was built from source, run "
            f"`pip install --force-reinstall {requirement}`."
        )
    found += [
        f"{name} is {theirs} and mlx is {version}. Run `pip install {name}=={version}`."
        for name, theirs in backends.items()
        if version and theirs != version
    ]
    if installed.virtual:
        found.append("macOS runs in a virtual machine, which may have a limited GPU or none.")
    return found
