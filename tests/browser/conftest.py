import pytest
from playwright.sync_api import expect

from tests.browser.lab import TIMEOUT_MS, Lab, chromium

expect.set_options(timeout=TIMEOUT_MS / 2)


# Playwright keeps an event loop running in this thread, which other files' tests must not find.
@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def lab(browser, tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab")) as lab:
        yield lab
