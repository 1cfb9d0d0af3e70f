import tempfile

import psutil
import pytest

from tests.supervisor.jobs import processes_in, until


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Each test works in a folder of its own, and must leave no process and no job behind."""
    work, temporary = tmp_path / "work", tmp_path / "temporary"
    work.mkdir(), temporary.mkdir()
    monkeypatch.chdir(work)
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    yield work
    try:
        until(lambda: not processes_in(work), seconds=20)
    finally:
        psutil.wait_procs([process for process in processes_in(work) if not process.kill()])
    assert not list(temporary.glob("workbench-job-*"))
