import re
import shutil
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest

from diskreplay.viewer import Viewer
from tests.cli.runner import run
from tests.support import missing, need

__all__ = ["run"]

# A refusal by the server, and advice on the way that these tests read pixels.
HARMLESS = re.compile("Failed to load resource|willReadFrequently")
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture
def serve(monkeypatch):
    """Starts viewers that follow without delay, and closes them."""
    monkeypatch.setattr("diskreplay.viewer.watcher._PAUSE", 0.01)
    with ExitStack() as stack:
        yield lambda stores, **options: stack.enter_context(Viewer(stores, **options))


@pytest.fixture(scope="package")
def browser():
    chromium = shutil.which("chromium") or missing("chromium")
    with need("playwright.sync_api").sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture
def pixel_ratio():
    return 1


@pytest.fixture
def page(browser, serve, pixel_ratio):
    """Fails the test on a script error, a breach of the policy, or a request to another host."""
    size, faults = {"width": 1280, "height": 900}, []
    page = browser.new_page(viewport=size, device_scale_factor=pixel_ratio, has_touch=True)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: HARMLESS.search(line.text) or faults.append(line.text))
    page.on("request", lambda r: urlsplit(r.url).hostname == "127.0.0.1" or faults.append(r.url))
    yield page
    page.close()
    assert faults == []
