import mlx.core as mx
import pytest


@pytest.fixture(autouse=True, scope="module")
def on_the_cpu():
    with mx.stream(mx.cpu):
        yield
