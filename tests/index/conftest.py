import pytest


@pytest.fixture(autouse=True)
def little_slack(monkeypatch):
    """So that a few dozen removals make the index drop its dead records."""
    monkeypatch.setattr("diskreplay.index.index.SLACK", 8)
