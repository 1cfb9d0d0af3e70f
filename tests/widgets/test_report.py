import json
import re
import time

import pytest

from tests.widgets.records import MARKUP, add_steps, make_record, make_record_named
from workbench.errors import WorkbenchError
from workbench.records.plan import Hardware
from workbench.records.record import RunRecord
from workbench.records.run import Run
from workbench.widgets.state import progress_state


def state_in(path):
    page = path.read_text(encoding="utf-8")
    return json.loads(re.search(r'id="state">(.*?)</script>', page)[1])


@pytest.mark.parametrize("text", [MARKUP, "<!--<script>", "{state} 数字 \u2028 \udcff"])
def test_any_text_arrives_whole_and_never_as_markup(tmp_path, text):
    path = Run(make_record_named(text)).to_html(tmp_path / "new folder" / "report.html")
    assert state_in(path)["progress"]["name"] == text
    page = path.read_text(encoding="utf-8")
    assert "<img" not in page
    assert page.count("<script") == page.count("</script>") == 3


def test_a_run_with_nothing_in_it_or_with_no_finite_value(tmp_path):
    empty = RunRecord("empty", Hardware("CPU"), {})
    assert state_in(Run(empty).to_html(tmp_path / "a.html"))["curves"]["lines"] == []
    add_steps(empty, loss=[float("nan"), float("inf")], learning_rate=[1, float("nan")])
    assert state_in(Run(empty).to_html(tmp_path / "b.html"))["progress"]["step"] == 2


def test_the_figures_of_a_live_run(tmp_path):
    record = make_record(seconds_per_step=0.01)
    record.status, record.total_steps = "running", 1000
    add_steps(record, seconds_per_step=0.1, batch_size=5, loss=[1.0] * 100)
    progress = state_in(Run(record).to_html(tmp_path / "report.html"))["progress"]
    assert (progress["step"], progress["epoch"]) == (400, 4)
    assert (progress["rate"], progress_state(record)["left"]) == pytest.approx((50, 60))
    assert (progress["left"], progress["taken"][:4]) == (None, time.strftime("%Y"))


def test_a_path_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    for path in (tmp_path, tmp_path / "file" / "report.html"):
        with pytest.raises(WorkbenchError, match="Cannot write the report to"):
            Run(make_record()).to_html(path)
