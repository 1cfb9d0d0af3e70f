import numpy as np

from workbench.records.plain import plain


def test_keys_of_any_type_and_numpys_numbers_become_json():
    value = {(1, 2): np.float64(0.5), None: [np.int32(3), float("nan")], 4: {True: np.ones(1)}}
    assert plain(value) == {"(1, 2)": 0.5, "None": [3, "NaN"], "4": {"True": [1.0]}}
