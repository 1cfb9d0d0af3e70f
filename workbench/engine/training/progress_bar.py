"""The progress bar of a run in a terminal."""

from itertools import islice
from time import monotonic

from tqdm import tqdm

from workbench.records.figures import is_monitor
from workbench.records.record import RunRecord

_REFRESH_SECONDS = 0.2
_MOST_LOGGED = 4


class ProgressBar:
    """Follows `record` until its run ends."""

    def __init__(self, record: RunRecord) -> None:
        self._record = record
        self._due = 0.0
        label = record.name + (" (simulated GPU)" if record.hardware.simulated else "")
        self._bar = tqdm(
            desc=label,
            total=record.total_steps,
            initial=record.step,
            unit="step",
            dynamic_ncols=True,
        )
        record.changed.connect(self._update)

    def _update(self) -> None:
        record = self._record
        if record.live and monotonic() < self._due:
            return
        self._due = monotonic() + _REFRESH_SECONDS
        figures = {k: v for k, v in record.values.latest.items() if not is_monitor(k)}
        figures |= {k: points.latest for k, points in islice(record.logged.items(), _MOST_LOGGED)}
        figures |= {k: v for k, v in record.last_epoch.items() if k.startswith("val_")}
        self._bar.set_postfix_str(
            ", ".join(f"{k} {v:.4g}" for k, v in figures.items()), refresh=False
        )
        self._bar.update(record.step - self._bar.n)
        if not record.live:
            record.changed.disconnect(self._update)
            self._bar.close()
