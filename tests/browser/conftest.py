import pytest
from playwright.sync_api import expect

from tests.browser.lab import TIMEOUT_MS, Lab, chromium
from workbench.widgets.report import write_report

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


@pytest.fixture
def open_report(browser, tmp_path):
    """Opens a record's report, and fails the test on any request or error of the page."""
    contexts, problems = [], []

    def open_report(record, **options):
        address = write_report(record, tmp_path / "report.html").as_uri()
        contexts.append(browser.new_context(offline=True, **options))
        page = contexts[-1].new_page()
        page.on("pageerror", lambda error: problems.append(error.message))
        page.on("console", lambda line: line.type == "error" and problems.append(line.text))
        page.on("request", lambda request: request.url == address or problems.append(request.url))
        page.goto(address)
        return page.locator("main")

    yield open_report
    for context in contexts:
        context.close()
    assert problems == []
