import mlx.core as mx
import numpy as np
import pytest

from workbench.engine.arguments import real_number, whole_number
from workbench.errors import DataError, WorkbenchError


@pytest.mark.parametrize("value", [32, 32.0, np.int64(32), np.float32(32), mx.array(32)])
def test_whole_numbers_of_any_type_become_int(value):
    number = whole_number("batch_size", value)
    assert number == 32 and type(number) is int


@pytest.mark.parametrize(
    "value", [0, -1, 1.5, True, np.True_, "32", None, [32], float("nan"), float("inf"), 10**400]
)
def test_other_values_get_the_name_and_the_rule(value):
    with pytest.raises(DataError, match=r"batch_size=.*whole number of at least 1"):
        whole_number("batch_size", value, error=DataError)


def test_a_seed_keeps_all_its_bits():
    assert whole_number("seed", 2**64 - 1, minimum=0) == 2**64 - 1


def test_only_the_minimum_is_inclusive():
    assert real_number("split", 0, minimum=0, below=1) == 0.0
    with pytest.raises(WorkbenchError, match=r"split=1 .* of at least 0 and below 1"):
        real_number("split", 1, minimum=0, below=1)
    with pytest.raises(WorkbenchError, match=r"clip_norm=0 .* above 0"):
        real_number("clip_norm", 0, above=0)
