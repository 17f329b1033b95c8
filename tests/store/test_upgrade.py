"""A store that release 1.0 wrote becomes format 2 in one step, and only at a writer's hands."""

import json
import shutil

import pytest

import diskreplay as dr
from diskreplay import health
from tests.core import frozen
from tests.store.test_kills import kills
from tests.stores import commits
from tests.support import fingerprint

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

TIMES = {None: [*range(50, 100), *range(102, 200)], "early": list(range(120))}


@pytest.fixture
def store(path):
    shutil.unpack_archive(frozen.ARCHIVE, path)
    return path


def newest_format(path):
    """What release 1.0 reads first. It refuses the store if this is not 1."""
    content = commits(path)[-1].read_bytes()
    return json.loads(content[44:][: int.from_bytes(content[8:12], "little")])["format"]


def assert_holds(buffer, times):
    assert buffer.ids().tolist() == times
    batch = buffer.get(times)
    assert batch["action"].tolist() == times
    assert batch["value"].tolist() == [t / 4 * (t < 120) for t in times]
    assert buffer.priorities(times).tolist() == [1 + t % 4 for t in times]


def assert_is_whole(path):
    assert health.verify(path).ok
    for checkpoint, times in TIMES.items():
        with dr.open(path, "r", checkpoint=checkpoint) as reader:
            assert_holds(reader, times)


def test_readers_leave_it_as_it_is(store):
    before = fingerprint(store)
    assert_is_whole(store)
    assert fingerprint(store) == before and newest_format(store) == 1


def test_a_writer_upgrades_it_on_opening_and_an_open_reader_follows(store):
    with dr.open(store, "r") as reader, dr.open(store, flush_every=None):
        assert newest_format(store) == 2
        reader.refresh()
        assert_holds(reader, TIMES[None])
    assert json.loads((store / "zarr.json").read_text())["attributes"]["diskreplay"]["format"] == 2
    assert_is_whole(store)


@pytest.mark.slow
@pytest.mark.parametrize(("checkpoint", "is_paged"), [(None, False), (None, True), ("early", True)])
def test_a_kill_at_each_stage_leaves_one_format_or_the_other(
    checkpoint, is_paged, store, tmp_path, monkeypatch
):
    if is_paged:  # As a large store is.
        monkeypatch.setattr("diskreplay.index.index.SMALL_BYTES", 2**11)
        monkeypatch.setattr("diskreplay.storage.pages.PAGE_RECORDS", 8)
        monkeypatch.setattr("diskreplay.storage.pages.FILE_PAGES", 8)
    copy, formats = tmp_path / "copy", set()

    def upgrade(url):
        dr.open(url, checkpoint=checkpoint, flush_every=None).close()

    for _ in kills(store, copy, lambda: copy, upgrade):
        formats.add(version := newest_format(copy))
        assert health.verify(copy).ok
        with dr.open(copy, flush_every=None) as buffer:
            assert_holds(buffer, TIMES[checkpoint if version == 2 else None])
        with dr.open(copy, checkpoint="early", flush_every=None) as buffer:
            assert_holds(buffer, TIMES["early"])
    assert formats == {1, 2} and (copy / "_log/pages").exists() == is_paged
