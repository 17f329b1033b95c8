"""Settings and fixtures for the whole suite."""

import os

import pytest

from tests.support import stay_on_loopback

stay_on_loopback(os.environ)


@pytest.fixture
def path(tmp_path):
    """Where a test's store goes."""
    return tmp_path / "store"


@pytest.fixture
def tiny(monkeypatch):
    """Chunks, segments and thresholds so small that a few dozen steps cross every boundary."""
    from tests.support import shrink

    shrink(monkeypatch.setattr)
