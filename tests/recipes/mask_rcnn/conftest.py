import warnings

import pytest


@pytest.fixture(autouse=True)
def quiet_pycocotools():
    """It sets off a deprecation in NumPy with each mask that it decodes."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=DeprecationWarning, module="pycocotools")
        yield
