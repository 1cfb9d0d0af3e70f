"""The head trains alone, and then with the last stages. All follows from the step's number."""

from collections.abc import Callable

import mlx.core as mx
import mlx.optimizers as optim

import workbench as wb
from workbench.recipes.images.config import Config
from workbench.recipes.images.model import PictureNet

_WARM_UP = 0.1  # Of the steps after the unfreezing.


def head_steps(config: Config, steps: int) -> int:
    """How many of a run's `steps` train the head alone."""
    return max(1, round(config.head_share * steps))


def make_optimizer(config: Config, steps: int) -> optim.Optimizer:
    """Adam for the head and for the backbone, whose rate rises from zero at the unfreezing."""
    frozen = head_steps(config, steps)
    warm_up = max(1, round(_WARM_UP * (steps - frozen)))
    head_rate = optim.cosine_decay(config.head_rate, steps)
    decay = optim.cosine_decay(config.backbone_rate, max(1, steps - frozen))

    def backbone_rate(step: mx.array) -> mx.array:
        since = step.astype(mx.float32) - frozen
        return mx.clip((since + 1) / warm_up, 0, 1) * decay(mx.maximum(since, 0))

    # The backbone's moments start late, past their bias correction. A short memory mends that soon.
    groups: list[optim.Optimizer] = [
        optim.Adam(rate, betas=[0.9, 0.99], bias_correction=True)
        for rate in (head_rate, backbone_rate)
    ]
    return optim.MultiOptimizer(groups, [lambda path, _: path.startswith("head.")])


def unfreezing(model: PictureNet, config: Config, steps: int) -> Callable[[object], None]:
    """The callback that ends the head's phase. A checkpoint remembers what is frozen."""
    is_done = False

    def unfreeze(event: object) -> None:
        nonlocal is_done
        # Only once, so that a layer frozen from the dashboard stays so.
        if isinstance(event, wb.StepFinished) and not is_done:
            is_done = event.step >= head_steps(config, steps)
            if is_done:
                model.unfreeze_stages(config.tuned_stages)

    return unfreeze
