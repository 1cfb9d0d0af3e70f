"""`workbench board` in a real browser, over a process that is training."""

import signal

import pytest
from playwright.sync_api import expect

from tests.board.serving import board
from tests.browser.plots import wait_for_plot
from tests.widgets.elsewhere import stored, supervisor, training
from tests.widgets.records import MARKUP
from workbench.records.store import supervision


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("board")
    (home / "runs").mkdir()
    with board(home / "runs", home) as server:
        server.runs = home / "runs"
        yield server


@pytest.fixture
def page(browser):
    """A narrow, dark one."""
    errors, look = [], {"viewport": {"width": 600, "height": 900}, "color_scheme": "dark"}
    with browser.new_context(**look) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error.stack))
        yield page
    assert errors == []


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def test_a_new_run_appears_is_controlled_and_shows_its_crash(page, server):
    page.goto(server.address)
    expect(page.locator("main")).to_contain_text("no runs here yet")
    assert "token" not in page.url
    stored(server.runs, "yesterday")
    page.get_by_role("checkbox").wait_for()
    button(page, "Select all").click()
    with training(server.runs, name=MARKUP) as child:
        expect(page.locator("tbody tr").first).to_contain_text("running")
        # Its folder sorts first, which moves the other run's index, and must not move the pick.
        expect(page.get_by_role("checkbox", checked=True)).to_have_attribute(
            "aria-label", "yesterday"
        )
        page.get_by_role("link", name="Open").first.click()
        expect(page.locator(".wb-run")).to_have_text(MARKUP)
        expect(page.locator(".wb")).to_have_css("background-color", "rgb(20, 22, 26)")
        button(page, "head on cpu").click()
        wait_for_plot(page.locator("main"), "loss", "plot.layout.shapes?.length == 1")
        assert page.evaluate("document.documentElement.scrollWidth") == 600

        page.get_by_label("Learning rate").fill("fast")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("'fast' is not a learning rate")
        button(page, "Pause").click()
        expect(page.locator(".wb-status")).to_have_text("paused")

        page.get_by_role("tab", name="Profile").click()
        child.send_signal(signal.SIGSTOP)
        with page.expect_response(lambda response: response.request.method == "POST"):
            button(page, "Profile").click()
        page.reload()
        expect(button(page, "head on cpu")).to_have_attribute("aria-pressed", "true")
        page.get_by_role("tab", name="Profile").click()
        expect(button(page, "Working…")).to_be_visible()
        child.send_signal(signal.SIGCONT)
        expect(page.locator(".wb-sentences")).to_be_visible()
        expect(button(page, "Working…")).to_have_count(0)

        child.send_signal(signal.SIGSEGV)
        child.wait()
    expect(page.locator(".wb-status")).to_have_text("crashed")
    expect(page.locator(".wb-error pre")).to_contain_text('File "<string>"')
    expect(page.locator(".wb-supervise")).to_contain_text("workbench run train.py")
    expect(button(page, "Stop")).to_have_count(0)


def test_a_supervised_script_shows_its_output_and_a_lost_board(page, server, tmp_path):
    folder = stored(server.runs, "main.py", "running", loop="script")
    (folder / supervision.OUTPUT).write_text(f"1%\r\x1b[32m99%\x1b[0m\n{MARKUP}\n")
    with supervisor(tmp_path / "own", folder, "It is being resumed."):
        page.goto(f"{server.address}&run={folder.name}")
        expect(page.locator("header")).to_contain_text("It is being resumed.")
        expect(page.locator(".wb-limits")).to_contain_text("wb.Trainer")
        expect(button(page, "Pause")).to_be_disabled()
        expect(button(page, "Stop")).to_be_enabled()
        page.get_by_role("tab", name="Output").click()
        expect(page.get_by_role("log")).to_have_text(f"99%\n{MARKUP}")
        page.context.set_offline(True)
        expect(page.locator(".wb-status")).to_have_text("disconnected")
        expect(button(page, "Stop")).to_be_disabled()
