import re

import pytest

import diskreplay as dr
from tests.support import episode, python

PROGRAM = """if True:
    import contextlib, os, resource, sys, diskreplay as dr
    from diskreplay.backends.remote import driver
    from tests.backends.steps import check
    driver.FIRST_WAIT = 0.001
    resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
    for _ in "before anything that a draw needs is loaded", "and after":
        buffer, twin = (dr.open(sys.argv[1], "r", seed=0) for _ in range(2))
        taken = []
        with contextlib.suppress(OSError):
            while True:
                taken.append(os.dup(0))
        try:
            buffer.sample(8)
        except dr.StorageError as error:
            print(error)
        list(map(os.close, taken))
        assert (check(buffer.sample(8)).ids == twin.sample(8).ids).all()
"""


@pytest.mark.slow
@pytest.mark.parametrize("place", ["disk", "bucket"])
def test_with_no_descriptor_free_a_draw_names_the_file_and_changes_nothing(
    place, path, request, monkeypatch
):
    url = str(path)
    if place == "bucket":
        server = request.getfixturevalue("moto_server")  # It keeps no connection open.
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
        url = server.new_url()
    with dr.open(url) as buffer:
        buffer.extend(episode(0, 40))
    first, second = python(PROGRAM, url).splitlines()
    assert "Too many open files" in first
    assert re.search(rf"could not read {url}/\w+/c\.0", second)
