"""Users' data, in whatever form they have it, as batches of MLX arrays."""

from workbench.engine.data.feeds import (
    evaluation_feed,
    prediction_feed,
    single_batch,
    training_feeds,
)

__all__ = ["evaluation_feed", "prediction_feed", "single_batch", "training_feeds"]
