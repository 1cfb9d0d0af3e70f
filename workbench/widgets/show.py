"""Chooses and displays the panel for an object. `workbench.display` imports this on first use."""

import weakref

from IPython import get_ipython
from IPython.display import display

from workbench.engine.training.front import Front
from workbench.records.autoplacement import Autoplacement
from workbench.records.check import Check
from workbench.records.comparison import Comparison
from workbench.records.memory import MemoryEstimate
from workbench.records.plain import plain
from workbench.records.plan import Plan
from workbench.records.profile import Profile, ProfilePair
from workbench.records.rate_search import RateSearch
from workbench.records.rows import Rows
from workbench.records.run import Run, controls_of
from workbench.widgets import state
from workbench.widgets.comparison import comparison_html, comparison_panel
from workbench.widgets.dashboard import Dashboard
from workbench.widgets.live import RunPanel
from workbench.widgets.panel import Panel
from workbench.widgets.report import write_comparison, write_report
from workbench.widgets.results import AutoplacePanel, CheckPanel, ProfilePanel
from workbench.widgets.saved import rows_html, text_html

__all__ = ["follow", "show", "write_comparison", "write_report"]

# Each panel of a run, with the execution of the cell that last showed it.
_shown: "weakref.WeakKeyDictionary[RunPanel, str]" = weakref.WeakKeyDictionary()


def show(thing: object) -> None:
    """Display the panel of `thing` in the current cell."""
    if isinstance(thing, Front):
        _show_front(thing)
    elif isinstance(thing, Run):
        _show_run(thing)
    elif isinstance(thing, Rows):
        display({"text/plain": repr(thing), "text/html": rows_html(thing)}, raw=True)
    elif isinstance(thing, Comparison):
        comparison_panel(thing).show(repr(thing), comparison_html(thing))
    else:
        text = repr(thing)
        html = rows_html(thing.ops) if isinstance(thing, Plan) else text_html(text)
        _widget_of(thing).show(text, html)


def _widget_of(result: object) -> Panel:
    match result:
        case Plan():
            hardware = state.hardware_state(result.hardware)
            return Panel("plan", plan=state.plan_state(result), hardware=hardware)
        case MemoryEstimate():
            hardware = state.hardware_state(result.hardware)
            return Panel("estimate", estimate=state.estimate_state(result), hardware=hardware)
        case RateSearch():
            hardware = state.hardware_state(result.hardware)
            return Panel("rate_search", rate_search=plain(vars(result)), hardware=hardware)
        case Profile() | ProfilePair():
            return ProfilePanel(result).widget
        case Check():
            return CheckPanel(result).widget
        case Autoplacement():
            return AutoplacePanel(result).widget
    raise TypeError(f"There is no panel for {type(result).__name__}.")


def follow(front: Front) -> None:
    """Show the run that is beginning, unless this cell already does."""
    if not _shown_here(front.run):
        _present(Dashboard(front, front.run))


def _show_front(front: Front) -> None:
    own = [panel for panel in _shown if isinstance(panel, Dashboard) and panel.front is front]
    for panel in own:
        if panel.stays and _shown[panel] == _cell():
            panel.stays = False  # This cell's `fit` has drawn it already.
            return
    _present(next((panel for panel in own if not panel.stays), None) or Dashboard(front))


def _show_run(run: Run) -> None:
    if not _shown_here(run):
        front = getattr(controls_of(run), "front", None)
        _present(Dashboard(front, run) if front and front.run is run else RunPanel(run))


def _shown_here(run: Run | None) -> bool:
    return any(panel.run is run and cell == _cell() for panel, cell in list(_shown.items()))


def _present(panel: RunPanel) -> None:
    _shown[panel] = _cell()
    panel.show()


def _cell() -> str:
    """An identity for this execution of the current cell."""
    return get_ipython().get_parent().get("header", {}).get("msg_id", "")
