import tempfile

import pytest


@pytest.fixture
def address():
    """Short, as a socket's path must be."""
    with tempfile.TemporaryDirectory(prefix="dr", dir="/tmp") as folder:
        yield f"{folder}/socket"
