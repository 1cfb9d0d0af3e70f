"""Random views of a photograph, so that a small set goes further."""

import numpy as np
from PIL import Image, ImageEnhance

from workbench.recipes.mask_rcnn.config import Config
from workbench.recipes.mask_rcnn.data.samples import Instance, Sample, bounds, compress

_MOST_ZOOM, _MOST_STRETCH, _MOST_COLOUR = 1.4, 1.15, 1.3  # Factors, up or down.
_LEAST_VISIBLE = 0.25  # Of an object's area.


def random_view(sample: Sample, config: Config, rng: np.random.Generator) -> Sample:
    """A square of `config.window` pixels from the zoomed image, with the objects that it shows."""

    def factor(most: float) -> float:
        return most ** rng.uniform(-1, 1)

    side, size = config.window, np.array([sample.width, sample.height])
    scale = config.image_size / size.max() * factor(_MOST_ZOOM)
    scaled = (size * scale * factor(_MOST_STRETCH) ** np.array([0.5, -0.5])).round().clip(1)
    shown = np.minimum(scaled, side)
    start = rng.uniform(0, scaled - shown)
    source = np.minimum(np.array([start, start + shown]) * size / scaled, size)
    columns, rows = shown.astype(int).tolist()

    def cut(image: Image.Image) -> Image.Image:
        return image.resize((columns, rows), Image.Resampling.BILINEAR, tuple(source.flat))

    def padded(image: Image.Image) -> np.ndarray:
        return np.asarray(image.crop((0, 0, side, side)))

    image = cut(Image.fromarray(sample.pixels()).convert("RGB"))
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        image = enhancer(image).enhance(factor(_MOST_COLOUR))
    instances = []
    for instance in sample.instances:
        whole = instance.mask()
        mask = padded(cut(Image.fromarray(whole * 255))) > 127
        if mask.any():
            # A sliver is too little to learn from, and is not background either.
            is_sliver = mask.sum() < _LEAST_VISIBLE * whole.sum() * (scaled / size).prod()
            runs = compress(mask)
            instances.append(
                Instance(instance.label, bounds(runs), runs, instance.crowd or bool(is_sliver))
            )
    return Sample(side, side, lambda: padded(image), instances)
