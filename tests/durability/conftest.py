import os

import pytest


@pytest.fixture
def no_sync(monkeypatch):
    """For tests that write thousands of files, and to which a sync makes no difference."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
