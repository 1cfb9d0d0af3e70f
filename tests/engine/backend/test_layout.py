import mlx.core as mx
import mlx.nn as nn

from workbench.engine.backend import graph


def test_stale_bytes_in_the_heap_do_not_mislead_the_search_for_an_arrays_fields():
    model, formats, kept = nn.TransformerEncoder(2, 8, 2), set(), []
    for _ in range(100):
        model(mx.zeros((1, 3, 8)), None)  # Its graph is freed, and leaves pointers behind.
        for _ in range(20):
            kept.append(mx.zeros(3) + 1)
            formats.add(graph._layout.__wrapped__().format)
    assert formats == {graph._layout().format}
