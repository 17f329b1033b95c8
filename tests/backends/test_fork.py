import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.slow
@pytest.mark.parametrize("place", ["disk", "bucket"])
def test_workers_sample_after_their_parent_however_they_start(place, path, request, monkeypatch):
    url = path
    if place == "bucket":
        server = request.getfixturevalue("moto_server")
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
        monkeypatch.setenv("DISKREPLAY_DISK_CACHE", "0")  # So that every draw makes requests.
        url = server.new_url()
    command = [
        sys.executable,
        "-W",
        "ignore::DeprecationWarning",
        "-m",
        "tests.backends.forking",
        url,
    ]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert (result.stderr, result.stdout) == ("", "4 different draws\n")
