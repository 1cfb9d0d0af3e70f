"""What only macOS needs, with its programs and calls stood in for."""

import asyncio
import fcntl
import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from tests.engine.plain import X, Y, fit, network, trainer_for
from workbench.engine.backend import installation
from workbench.engine.training import awake


@pytest.fixture
def assertions(monkeypatch, tmp_path):
    """A function that gives the arguments of each `caffeinate` that this process is running."""
    program = tmp_path / "caffeinate"
    program.write_text(f"#!{sys.executable} -S\nimport signal\nsignal.pause()\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(awake, "sys", SimpleNamespace(platform="darwin"))
    started, start = [], subprocess.Popen

    def record(command, **options):
        started.append(start(command, **options))
        return started[-1]

    monkeypatch.setattr(awake, "subprocess", SimpleNamespace(Popen=record))
    return lambda: [child.args[1:] for child in started if psutil.pid_exists(child.pid)]


def test_the_mac_stays_awake_just_while_a_run_trains(assertions):
    async def train():
        run = trainer_for(network()).start(X, Y, steps=10**6, verbose=False)
        seen = [assertions()]
        for control in (run.pause, run.resume, run.stop):
            control()
            while run.status == ("paused" if control == run.resume else "running"):
                await asyncio.sleep(0)
            seen.append(assertions())
        return seen

    held = [["-i", "-w", str(os.getpid())]]
    assert asyncio.run(train()) == [held, [], held, []]


def test_a_failed_run_lets_it_sleep_and_a_missing_program_stops_nothing(assertions, tmp_path):
    trainer = trainer_for(network())
    with pytest.raises(ZeroDivisionError):
        fit(trainer, callbacks=[lambda event: len(assertions()) / 0])
    assert assertions() == []
    (tmp_path / "caffeinate").unlink()
    assert fit(trainer).status == "finished"


@pytest.mark.parametrize("is_supported", [True, False])
def test_a_checkpoint_is_flushed_through_the_drives_cache(is_supported, monkeypatch, tmp_path):
    flushed = {"full": set(), "plain": set()}

    def full_sync(descriptor, command):
        assert command == fcntl.F_FULLFSYNC
        if not is_supported:
            raise OSError("not on this file system")
        flushed["full"].add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", full_sync)
    monkeypatch.setattr(os, "fsync", lambda file: flushed["plain"].add(os.fstat(file).st_ino))
    trainer_for(network()).save(tmp_path / "saved")
    written = {path.stat().st_ino for path in (tmp_path, *tmp_path.rglob("*"))}
    assert flushed["full" if is_supported else "plain"] == written


@pytest.mark.parametrize(("tools", "remedy"), [(b"", "xcode-select --install"), (b"/Tools", "")])
def test_the_g_plus_plus_of_a_mac_counts_only_with_the_developer_tools(tools, remedy, monkeypatch):
    monkeypatch.setattr(installation.platform, "system", lambda: "Darwin")
    monkeypatch.setattr(installation, "_ask_macos", lambda *command: tools)
    problem = installation.compiler_problem.__wrapped__()
    assert remedy in problem if remedy else not problem
