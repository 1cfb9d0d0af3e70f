"""The shapes that drawing tools offer, as polygons in COCO's form: x, y, x, y and so on."""

from typing import Any

import numpy as np

from workbench.recipes.mask_rcnn.data.annotations import Broken, finite_numbers

_CORNERS = 64  # Of an ellipse, whose area is then right to 0.2%.


def polygon(xs: Any, ys: Any) -> list[float]:
    """Through the points with these coordinates."""
    xs, ys = finite_numbers(xs, "x coordinates"), finite_numbers(ys, "y coordinates")
    if len(xs) != len(ys):
        raise Broken(f"has {len(xs)} x and {len(ys)} y coordinates, which must be as many")
    return np.column_stack([xs, ys]).ravel().tolist()


def rectangle(left: float, top: float, right: float, bottom: float) -> list[float]:
    """Between any two opposite corners."""
    return polygon([left, right, right, left], [top, top, bottom, bottom])


def ellipse(x: float, y: float, across: float, down: float, angle: float = 0) -> list[float]:
    """With these radii, turned clockwise on the screen by `angle` radians."""
    turns = np.linspace(0, 2 * np.pi, _CORNERS, endpoint=False)
    points = (across * np.cos(turns) + 1j * down * np.sin(turns)) * np.exp(1j * angle)
    return polygon(x + points.real, y + points.imag)
