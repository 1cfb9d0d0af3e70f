"""How a trainer or a record finds its panel. Jupyter and plotly load here, on first use."""

import importlib
import sys
from types import ModuleType
from typing import Any


def panels() -> ModuleType:
    """The module that draws panels and reports."""
    return importlib.import_module("workbench.widgets.show")


def in_notebook() -> bool:
    """Whether this code runs in a Jupyter kernel, rather than a script or a terminal."""
    ipython = sys.modules.get("IPython")
    return getattr(ipython and ipython.get_ipython(), "kernel", None) is not None


class HasPanel:
    """Shows as a panel in a notebook, and as text anywhere else."""

    def _ipython_display_(self) -> None:
        if in_notebook():
            panels().show(self)
        else:
            print(self)


def plotly_figure(content: dict[str, Any]) -> Any:
    """A figure of that data and layout. What this release of plotly lacks is left out."""
    return importlib.import_module("plotly.graph_objects").Figure(content, skip_invalid=True)


def data_frame(columns: dict[str, Any]) -> Any:
    """A pandas frame of `columns`. pandas is optional, so it too loads on first use."""
    try:
        import pandas
    except ImportError as error:
        raise ImportError("to_pandas() needs pandas. Run `pip install pandas`.") from error
    return pandas.DataFrame(columns)
