"""Metadata whose checksums hold, and which says impossible things."""

import hashlib
import json
import random
import resource
import shutil
import struct
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import diskreplay as dr
from diskreplay import health
from diskreplay.index import records
from diskreplay.view import store_of
from tests.stores import SCHEMA, add_rounds, commits, forge, in_child, ticks_in
from tests.support import fingerprint

pytestmark = [
    pytest.mark.usefixtures("unpaged"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]

HUGE = 10**15


@pytest.fixture
def store(path, monkeypatch):
    """Its newest commit is a snapshot, with segments, a tail and a checkpoint."""
    buffer = dr.open(path, schema=SCHEMA, sampler=dr.Prioritized(), flush_every=None)
    add_rounds(buffer, 0, 6)
    buffer.checkpoint("early")
    add_rounds(buffer, 6, 5)
    buffer.delete([7])
    with monkeypatch.context() as patch:
        patch.setattr("diskreplay.store.writing.committer.FOLD_WHILE_OPEN", (0, 0))
        buffer.flush()
    store_of(buffer).close(commit=False)
    return path


def cap_memory():
    with suppress(FileNotFoundError):
        in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**29,) * 2)


def setting(route, value):
    def change(header, blobs):
        *parents, last = route
        is_ledger = route[0].startswith("ledger/")
        top = node = {route[0]: json.loads(blobs[route[0]].tobytes())} if is_ledger else header
        for key in parents:
            node = node[key]
        node[last] = value
        if is_ledger:
            blobs[route[0]] = json.dumps(top[route[0]]).encode()

    return change


def record(table, dtype, name, value):
    def change(header, blobs):
        blobs[f"{table}/added"].view(dtype)[name][1] = value

    return change


def rewrite_header(file, change):
    content = file.read_bytes()
    end = 44 + int.from_bytes(content[8:12], "little")
    change(header := json.loads(content[44:end]))
    text = json.dumps(header).encode()
    prefix = struct.pack("<8sI32s", content[:8], len(text), hashlib.sha256(text).digest())
    file.write_bytes(prefix + text + content[end:])


def assert_refused(store, why):
    def work():
        cap_memory()
        for mode in "ra":
            with pytest.raises(dr.CorruptionError, match=f"{commits(store)[-1].name}.*{why}"):
                dr.open(store, mode)
        assert not health.repair(store, confirm=bool).ok
        assert health.verify(store).ok
        assert len(ticks_in(store)) >= 20

    assert in_child(work) == 0


FORGERIES = {
    "steps": (setting(["index", "tables", "steps"], HUGE), "limit, 2147483647"),
    "episodes": (setting(["index", "tables", "episodes"], 2**31 - 1), "claims 2147483647 records"),
    "segments": (setting(["index", "tables", "segments"], 2**30), "limit, 16777216"),
    "position limit": (setting(["index", "counters", "limit"], HUGE), "limits"),
    "tail": (setting(["tail_half"], HUGE), "limit, 4194304"),
    "shape": (setting(["schema", "fields", "tick", "shape"], [HUGE]), "limit of 1 GiB"),
    "large shape": (setting(["schema", "fields", "tick", "shape"], [2**26]), "limit of 256 MiB"),
    "dtype": (setting(["schema", "fields", "tick", "dtype"], "object"), "cannot be stored"),
    "segment rows": (setting(["layout", "segment_rows"], 2**40), "limit, 65536"),
    "chunk rows": (setting(["layout", "arrays", "tick"], [None, 2**40, 2**40]), "limit"),
    "next segment": (setting(["layout", "next_shard", ""], HUGE), "limit, 16777216"),
    "path": (setting(["layout", "arrays", "../outside"], [None, 1, 16]), "belongs to no field"),
    "shard path": (setting(["ledger/segments", "0", 5, "/etc"], [[0, 1, "0" * 64]]), "/etc"),
    "shard name": (setting(["ledger/segments", "0", 5, "tick", 0, 0], "/../../x"), "limit"),
    "shard size": (setting(["ledger/segments", "0", 5, "tick", 0, 1], HUGE), "limit"),
    "pinned range": (setting(["ledger/checkpoints", "early", "segments"], [[0, HUGE]]), "limit"),
    "pinned chain": (setting(["ledger/checkpoints", "early", "commit"], HUGE), "limit"),
    "stream number": (setting(["ledger/streams", str(2**30)], "far"), "streams"),
    "pass": (setting(["draws", "pass", 2], 2**70), "limit"),
    "link": (record("steps", records.STEP, "after", 2**30), "not consistent"),
    "link to the dead": (record("steps", records.STEP, "after", 7), "not consistent"),
    "row": (record("steps", records.STEP, "row", HUGE), "not consistent"),
    "episode start": (record("episodes", records.EPISODE, "first", 32), "not consistent"),
    "stream end": (record("streams", records.STREAM, "last", 2**30), "not consistent"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FORGERIES)
def test_an_absurd_claim_is_refused_by_name_under_a_memory_cap_and_can_be_repaired(name, store):
    change, why = FORGERIES[name]
    forge(commits(store)[-1], change)
    assert_refused(store, why)


def test_a_part_that_claims_to_expand_without_bound_is_refused(store):
    def inflate(header):
        header["blobs"]["ledger/streams"][2] = 2**33

    rewrite_header(commits(store)[-1], inflate)
    assert_refused(store, "past the limit")


def test_a_header_that_claims_gigabytes_is_refused(store):
    with open(commits(store)[-1], "r+b") as file:
        file.write(b"DSKRPLAY\xff\xff\xff\xff")
    assert_refused(store, "the limit is 16777216")


def test_data_that_compresses_past_the_limit_is_still_written_readably(path, monkeypatch):
    monkeypatch.setattr("diskreplay.storage.commit.MAX_EXPANSION", 100)
    with dr.open(path, flush_every=None) as buffer:
        buffer.extend({"x": np.zeros((4, 10_000))})
        buffer.flush()
        with dr.open(path, "r") as reader:
            assert reader.get([3])["x"].shape == (1, 10_000)


@pytest.mark.slow
def test_random_changes_to_the_index_never_crash_the_process(store, tmp_path):
    chance, copy = random.Random(0), tmp_path / "copy"

    def scramble(header, blobs):
        name = chance.choice([name for name in blobs if not name.startswith(("ledger", "tail/v"))])
        blobs[name][chance.randrange(len(blobs[name]))] = chance.choice([0, 1, 9, 127, 255])
        if chance.random() < 0.2:
            header["index"]["counters"][chance.choice(records.COUNTERS)] = chance.randrange(-1, 40)

    def use():
        with suppress(dr.Error, KeyError), dr.open(copy, flush_every=None) as buffer:
            buffer.sample(16, stack=3, n_step=3)
            list(buffer.episodes)
            add_rounds(buffer, 11, 3)
            buffer.resize(5)

    def work():
        for _ in range(100):
            shutil.rmtree(copy, ignore_errors=True)
            forge(commits(shutil.copytree(store, copy))[-1], scramble)
            use()

    assert in_child(work) == 0


def test_a_reader_refuses_a_forged_delta(store):
    reader = dr.open(store, "r")
    with dr.open(store, flush_every=None) as buffer:
        buffer.delete([1])
        buffer.flush()

        def lead_astray(header, blobs):
            blobs["steps/changed"] = np.full(len(blobs["steps/changed"]), 127, np.uint8)

        forge(commits(store)[-1], lead_astray)
        with pytest.raises(dr.CorruptionError, match="not consistent"):
            reader.refresh()


def test_names_and_links_cannot_lead_a_writer_out_of_the_store(path, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    for name in ("zarr.json", "c.0", "precious"):
        (outside / name).write_text("mine")
    before = fingerprint(outside)
    with dr.open(path) as buffer:
        buffer.add({"..": {"outside": 1}})
    manifest = json.loads((path / "_index/zarr.json").read_text())
    manifest["attributes"]["mutable"] = ["../outside", str(outside), 7, "../outside/"]
    (path / "_index/zarr.json").write_text(json.dumps(manifest))
    (path / "_log/reserve").unlink()
    (path / "_log/reserve").symlink_to(outside / "precious")
    with dr.open(path) as buffer:
        buffer.add({"..": {"outside": 2}})
    (path / "_log/lock").unlink()
    (path / "_log/lock").symlink_to(outside / "precious")
    with pytest.raises(dr.Error, match="_log/lock"):
        dr.open(path)
    assert fingerprint(outside) == before
    assert health.verify(path).ok


def test_a_newer_format_is_refused_by_name_and_left_alone(store):
    rewrite_header(commits(store)[-1], lambda header: header.update(format=4))
    before = fingerprint(store)
    calls = dr.open, health.verify, lambda url: health.repair(url, confirm=bool)
    for call in (*calls, lambda url: dr.open(url, "r")):
        with pytest.raises(dr.UsageError, match=r"format version 4.*upgrade diskreplay"):
            call(store)
    assert fingerprint(store) == before
