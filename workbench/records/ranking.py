"""Which run won, by what, and which runs could not take part."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from workbench.errors import WorkbenchError, suggest
from workbench.records.figures import mode_of
from workbench.records.rows import cell_text, counted
from workbench.records.summary import Summary
from workbench.records.text import shortened

EXTREME = {"min": "lowest", "max": "highest"}
_NAMED = 3


@dataclass(frozen=True)
class Ranking:
    """The runs in order of merit.

    Attributes:
        mode: "min" or "max", or `None` if nothing says which.
        ranked: The indices of the runs that can win, the winner first.
        verdict: A sentence that names the winner and what it goes by, or says why there is none.
        caveats: Reasons to doubt the winner, such as runs that were left out.
    """

    monitor: str
    mode: str | None
    ranked: tuple[int, ...]
    verdict: str
    caveats: tuple[str, ...] = ()


def rank(runs: Sequence[Summary], labels: Sequence[str], monitor: str | None, mode: str) -> Ranking:
    """Rank by each run's best value. What the user asks for and cannot have is an error."""
    figures = dict.fromkeys(name for run in runs for name in (*run.final, *run.extremes))
    name, caveats = _own_monitor(runs) if monitor is None else (monitor, [])
    chosen = direction(name, runs) if mode == "auto" else mode
    if name not in figures or chosen is None:
        problem = (
            f"nothing settles whether {name!r} is better low or high. Pass mode='min' or 'max'."
            if name in figures
            else f"no run has the figure {name!r}. Pass a monitor= that they have. "
            + (suggest(name, figures) if figures else "They have none yet.")
        )
        if monitor is not None:
            raise WorkbenchError(f"Cannot rank the runs by monitor={monitor!r}: {problem}")
        return Ranking(name, chosen, (), f"There is no winner: {problem}")

    scores: dict[int, float] = {}
    left_out: dict[str, list[str]] = {}
    for index, run in enumerate(runs):
        if obstacle := _obstacle(run, name):
            left_out.setdefault(obstacle, []).append(labels[index])
        else:
            scores[index] = run.extremes[name][chosen]
    caveats += [f"Not ranked, {why}: {_some(names)}." for why, names in left_out.items()]
    if not scores:
        verdict = f"There is no winner by {name!r}. Pass another monitor=, or other runs."
        return Ranking(name, chosen, (), verdict, tuple(caveats))

    ranked = sorted(scores, key=scores.__getitem__, reverse=chosen == "max")
    winner = ranked[0]
    verdict = (
        f"Winner: {shortened(labels[winner], 80)}, with the {EXTREME[chosen]} {name} at any "
        f"point of a run, {cell_text(scores[winner])}."
    )
    if mode == "auto" and mode_of(name) != chosen:
        verdict += f" That direction is the runs' own mode={chosen!r}."
    if tied := [labels[index] for index in ranked[1:] if scores[index] == scores[winner]]:
        verdict += f" It ties with {_some(tied)}."
    if runs[winner].status not in ("finished", "stopped"):
        verdict += f" Its status is {runs[winner].status}."
    return Ranking(name, chosen, tuple(ranked), verdict, tuple(caveats))


def direction(name: str, runs: Sequence[Summary]) -> str | None:
    """The mode that the runs stored for this figure, or else its name's. It never guesses."""
    stored = {run.mode for run in runs if run.monitor == name and run.mode}
    if len(stored) > 1:
        return None
    return stored.pop() if stored else mode_of(name)


def _own_monitor(runs: Sequence[Summary]) -> tuple[str, list[str]]:
    """The commonest monitor. The training loss comes last, as a run falls back on it unasked."""
    counts = Counter(run.monitor for run in runs if run.monitor in run.extremes)
    counts = counts or Counter(run.monitor for run in runs)
    name = max(counts, key=lambda name: (name != "loss", counts[name], name != "val_loss"))
    if len(counts) == 1:
        return name, []
    listed = ", ".join(f"{one} in {counted(count, 'run')}" for one, count in counts.most_common(5))
    return name, [f"The runs monitor different figures: {listed}. Pass monitor= to choose."]


def _obstacle(run: Summary, name: str) -> str:
    if run.status == "failed":
        return "having failed"
    if not math.isfinite(run.final.get(name, 0)):
        return f"with a last {name} that is not finite"
    return "" if name in run.extremes else f"with no {name}"


def _some(labels: Sequence[str]) -> str:
    named = ", ".join(shortened(label, 40) for label in labels[:_NAMED])
    return named + (f" and {len(labels) - _NAMED} more" if len(labels) > _NAMED else "")
