"""Settings for the adapters' tests."""

import multiprocessing

import pytest


@pytest.fixture(autouse=True)
def forking():
    """Importing TorchRL makes "spawn" the default, and each loader worker then takes seconds."""
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("fork", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)
