import pytest

import workbench as wb
from workbench.engine.adoption import adopting
from workbench.engine.devices.device import logger


@pytest.fixture
def adopted(tmp_path):
    """A block that runs as a script does under `workbench run`, with this process's BLAS."""
    return adopting("script", tmp_path / "runs", knows_us=True)


@pytest.fixture
def stored(tmp_path):
    """Opens the stored runs, oldest first."""

    def age(folder):
        _, day, time, *number = folder.name.split("-")
        return day, time, list(map(int, number))

    return lambda: [wb.load_run(f) for f in sorted((tmp_path / "runs").glob("*"), key=age)]


@pytest.fixture
def said(caplog):
    """What the workbench has told the user. It keeps that out of the script's own log."""
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)
