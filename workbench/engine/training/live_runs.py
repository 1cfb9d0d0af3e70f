"""The runs that are under way in this process, whichever trainer they belong to."""

import weakref

from workbench.records.events import Signal
from workbench.records.run import Run, record_of

# Sent when one of them begins, pauses, goes on or ends.
changed = Signal()
_runs: "weakref.WeakValueDictionary[str, Run]" = weakref.WeakValueDictionary()


def add(run: Run) -> None:
    record, status = record_of(run), ""

    def follow() -> None:
        nonlocal status
        if record.status != status:
            status = record.status
            if not record.live:
                record.changed.disconnect(follow)
                _runs.pop(record.id, None)
            changed.send()

    _runs[record.id] = run
    record.changed.connect(follow)
    follow()


def by_id() -> dict[str, Run]:
    return dict(_runs)
