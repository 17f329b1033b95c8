"""Settings and fixtures for the whole suite."""

import gc
import os
import runpy
import sys

import pytest

from tests.support import ROOT, stay_on_loopback

stay_on_loopback(os.environ)

UNSYNCED = ROOT / "tests" / "unsynced"

_frozen_modules = 0


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: takes seconds, so it runs only with --slow")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_runtest_logstart():
    """Keep libraries out of the collector's sight. With torch, one full collection takes 0.4 s."""
    global _frozen_modules
    if len(sys.modules) > _frozen_modules + 300:
        _frozen_modules = len(sys.modules)
        gc.collect()
        gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Keep the suite out of the user's cache folder, and free of their settings."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    for name in ("DISKREPLAY_DISK_CACHE", "DISKREPLAY_LEASE_SECONDS"):
        os.environ.pop(name, None)


@pytest.fixture(autouse=True, scope="session")
def unsynced():
    """Neither the tests nor the processes that they start wait for the disk."""
    runpy.run_path(str(UNSYNCED / "sitecustomize.py"))
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(UNSYNCED), os.environ.get("PYTHONPATH")])
    )


@pytest.fixture
def path(tmp_path):
    """Where a test's store goes."""
    return tmp_path / "store"


@pytest.fixture
def tiny(monkeypatch):
    """Chunks, segments and thresholds so small that a few dozen steps cross every boundary."""
    from tests.support import shrink

    shrink(monkeypatch.setattr)


@pytest.fixture
def unpaged(tiny, monkeypatch):
    """As `tiny`, but the commits hold the whole index, as they do in a small store."""
    monkeypatch.setattr("diskreplay.index.index.SMALL_BYTES", 2**20)
    monkeypatch.setattr("diskreplay.storage.pages.PAGE_RECORDS", 512)
