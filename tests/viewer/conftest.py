from contextlib import ExitStack

import pytest

from diskreplay.viewer import Viewer


@pytest.fixture
def serve(monkeypatch):
    """Starts viewers that follow without delay, and closes them."""
    monkeypatch.setattr("diskreplay.viewer.watcher._PAUSE", 0.01)
    with ExitStack() as stack:
        yield lambda stores, **options: stack.enter_context(Viewer(stores, **options))
