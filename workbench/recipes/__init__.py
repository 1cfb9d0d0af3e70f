"""Worked models, built on the public interface alone. They need the `examples` extra.

A recipe is a module with a `train` function. It takes the options that apply to it (`data`,
`target`, `large`, `epochs`, `steps`, `resume`), passes any other keyword to `wb.Trainer`, and
returns an `Outcome`.
"""

import importlib
from dataclasses import dataclass
from types import ModuleType

import workbench as wb

RECIPES = {
    "mnist": "a CNN on handwritten digits",
    "images": "a pretrained ResNet-18, on a folder of pictures for each class",
    "keywords": "a CNN on spoken words",
    "heat": "a physics-informed network for the heat equation",
    "bayesian": "regression with predictive intervals, on a table",
    "mask-rcnn": "Mask R-CNN, on shapes or a COCO folder",
}


@dataclass(frozen=True)
class Outcome:
    """What a recipe trained, the name of its data, and its figures on held-out data."""

    trainer: "wb.Trainer"
    run: "wb.Run"
    data: str
    figures: dict[str, float]


def load_recipe(name: str) -> ModuleType:
    """Import one of `RECIPES`. Each is imported on first use, with the packages that it needs."""
    try:
        return importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
    except ModuleNotFoundError as error:
        if (error.name or "workbench").startswith("workbench"):
            raise
        raise wb.WorkbenchError(
            f"The {name} recipe needs the package {error.name!r}. Install the workbench with its "
            "examples extra: pip install '.[examples]' in a clone."
        ) from error
