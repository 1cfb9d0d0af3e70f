"""A comparison's page, opened with no network. The notebook's panel draws with the same code."""

import contextlib
import csv
import math

import pytest
from playwright.sync_api import expect

import workbench as wb
from tests.browser.plots import drawn, wait_for_plot
from tests.widgets.records import MARKUP, make_record, make_scored

DRAWN = "plot.data.filter(line => line.meta == 'loss').map(line => line.name).join()"


@contextlib.contextmanager
def opened(browser, comparison, folder):
    """The comparison's page, which may make no request and no error."""
    address, problems = comparison.to_html(folder / "comparison.html").as_uri(), []
    with browser.new_context(offline=True, viewport={"width": 800, "height": 1400}) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(error.message))
        page.on("console", lambda line: line.type == "error" and problems.append(line.text))
        page.on("request", lambda request: request.url == address or problems.append(request.url))
        page.goto(address)
        yield page.locator("main")
    assert problems == []


@pytest.fixture(scope="module")
def sweep_page(browser, tmp_path_factory):
    rows = [
        ("nine", 0.3, {"width": 9, "rate": 1e-4, "kind": "relu"}),
        ("ten", 0.2, {"width": 10, "rate": 1e-2, "kind": MARKUP}),
        ("=1+1", 0.4, {"rate": 1e-3, "kind": "1e-3"}),
        ("diverged", math.nan, {"width": -100, "rate": 1.0, "kind": "relu"}),
    ]
    runs = [wb.Run(make_scored(name, 0.5, loss, config=config)) for name, loss, config in rows]
    with opened(browser, wb.compare(runs), tmp_path_factory.mktemp("sweep")) as page:
        yield page


@pytest.fixture
def sweep(sweep_page):
    yield sweep_page
    sweep_page.get_by_label("Filter runs").fill("")
    while (title := sweep_page.locator("th[aria-sort] button")).count():
        title.click()


def names(page):
    return page.locator(".wb-pick").evaluate_all("all => all.map(one => one.title)")


def test_the_winner_leads_and_numbers_sort_as_numbers_with_the_missing_last(sweep):
    assert names(sweep) == ["ten", "nine", "=1+1", "diverged"]
    expect(sweep.get_by_role("row").filter(has_text="winner")).to_contain_text("ten")
    expect(sweep.locator(".wb-banner")).to_contain_text(["lowest val_loss", "finite: diverged"])
    for title, expected in [
        ("config.width", ["diverged", "nine", "ten", "=1+1"]),
        ("config.width", ["ten", "nine", "diverged", "=1+1"]),
        ("last val_loss", ["ten", "nine", "=1+1", "diverged"]),
        ("last val_loss", ["=1+1", "nine", "ten", "diverged"]),
    ]:
        sweep.get_by_role("button", name=title).press("Enter")
        assert names(sweep) == expected


def test_the_filter_takes_words_and_tests(sweep):
    for text, expected in {
        "RELU": ["nine", "diverged"],
        "relu width > 0": ["nine"],
        "rate=1e-2": ["ten"],
        "width<10": ["nine", "diverged"],
        "last_val_loss>0.25": ["nine", "=1+1"],
        "kind!=relu": ["ten", "=1+1"],
        "width==9": ["nine"],
        "width=None": ["=1+1"],
        "wdth>1": [],
    }.items():
        sweep.get_by_label("Filter runs").fill(text)
        assert names(sweep) == expected, text
    expect(sweep.get_by_text('No column is called "wdth"')).to_be_visible()


def test_rows_pick_the_curves_by_key_and_by_click_and_the_names_stay_put(sweep):
    sweep.get_by_role("button", name="Select none").click()
    sweep.get_by_role("checkbox", name="ten").press("ArrowDown")
    sweep.page.keyboard.press("Space")
    wait_for_plot(sweep, "loss", f"{DRAWN} == 'nine'")
    sweep.locator(".wb-winner td").last.click()
    wait_for_plot(sweep, "loss", f"{DRAWN} == 'nine,ten'")
    assert sweep.locator(".wb-runs").evaluate("table => table.scrollLeft") > 100
    expect(sweep.get_by_role("checkbox", name="ten", checked=True)).to_be_in_viewport(ratio=1)


def test_each_setting_is_plotted_against_the_result_with_texts_as_text(sweep):
    points = "[plot.layout.xaxis.type, ...plot.data.map(set => [set.x, set.y])]"
    wait_for_plot(sweep, "setting config.rate", "plot.data[0].x.length == 2")
    ranked, unranked, winner = [[1e-4, 1e-3], [0.3, 0.4]], [[1], [0.5]], [[1e-2], [0.2]]
    assert drawn(sweep, "setting config.rate", points) == ["log", ranked, unranked, winner]
    assert drawn(sweep, "setting config.width", points)[0] == "linear"
    ticks = sweep.locator('[data-chart="setting config.kind"] .xtick')
    expect(ticks).to_have_text(["</scri…a$</a>", "1e-3", "relu"])
    assert drawn(sweep, "setting config.kind", "plot.data[0].x") == [2, 1]
    assert sweep.page.locator("img, a").count() == 0


def test_the_csv_has_the_rows_on_show_and_no_formula(sweep):
    sweep.get_by_label("Filter runs").fill("rate>=1e-3")
    with sweep.page.expect_download() as download:
        sweep.get_by_role("button", name="CSV").click()
    rows = csv.DictReader(download.value.path().read_text(encoding="utf-8-sig").splitlines())
    assert [(row["run"], row["config.kind"], row["config.width"]) for row in rows] == [
        ("ten", MARKUP, "10"),
        ("'=1+1", "'1e-3", ""),
        ("diverged", "relu", "-100"),
    ]


def test_many_long_names_and_a_damaged_run(browser, tmp_path):
    (tmp_path / "torn").mkdir()
    (tmp_path / "torn" / "run.json").touch()
    runs = [wb.Run(make_record(f"{MARKUP * 9} {n}.", epochs=1)) for n in range(700)]
    with pytest.warns(RuntimeWarning, match="Skipped torn"):
        comparison = wb.compare([*runs, tmp_path / "torn"])
    with opened(browser, comparison, tmp_path) as page:
        expect(page.locator(".wb-banner.wb-warn")).to_contain_text("Skipped torn")
        assert len(names(page)) == 100
        assert page.page.evaluate("document.documentElement.scrollWidth") <= 800
        page.get_by_label("Filter runs").fill("699.")
        page.get_by_role("button", name="Select first").click()
        wait_for_plot(page, "loss", f"{DRAWN}.endsWith(' 699.') && !{DRAWN}.includes(',')")
        line = drawn(page, "loss", "plot.data.find(line => line.meta == 'loss').x")
        assert line == list(range(2, 101, 2))
        assert page.page.locator("img, a").count() == 0
