"""What the store relies on, which every `Backend` must pass. Add a new one to `place`."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.backends.backend import Ranges, Upload
from diskreplay.backends.registry import open_backend
from tests.backends.steps import actions, noise
from tests.support import episode

CONTENT = noise(1, 700_000)[0].tobytes()


class Place(NamedTuple):
    url: str
    options: dict | None = None
    cache_dir: object = None


CLOUDS = [pytest.param(name, marks=pytest.mark.slow) for name in ("azurite", "gcs")]


@pytest.fixture(params=["local", "memory", "moto", "seaweed", "seaweed, no cache", *CLOUDS])
def place(request, tmp_path, monkeypatch):
    kind, _, variant = request.param.partition(", ")
    if variant:
        monkeypatch.setenv("DISKREPLAY_DISK_CACHE", "0")
    if kind == "local":
        return Place(str(tmp_path / "store"))
    if kind == "memory":
        return Place(f"memory://{uuid.uuid4().hex}")
    server = request.getfixturevalue(f"{kind}_server")
    return Place(server.new_url(), server.options, tmp_path / "cache")


@pytest.fixture
def backend(place):
    backend = open_backend(*place)
    backend.lock()
    yield backend
    backend.unlock()


def ranges(key, *bounds, size=None):
    return Ranges(key, "tag", size or len(CONTENT), np.array(bounds))


def test_an_object_reads_as_its_parts_joined(backend):
    backend.create("a/b", [b"one", b"", np.arange(2, dtype="<u2")])
    backend.create("a/empty", [])
    assert backend.read("a/b", 100) == b"one\0\0\1\0"
    assert backend.read("a/b", 2) == b"on"
    assert backend.read("a/empty", 100) == b""
    assert [bytes(each) for each in backend.load(["a/empty", "a/b"])] == [b"", b"one\0\0\1\0"]


def test_a_large_object_loads_whole(backend, monkeypatch):
    monkeypatch.setattr("diskreplay.backends.remote.bucket.PIECE_BYTES", 350_000)
    sizes = {"exact": 350_000, "twice": 700_000, "more": 350_001}
    for key, size in sizes.items():
        backend.create(key, [CONTENT[:size]])
    assert list(map(bytes, backend.load(list(sizes)))) == [CONTENT[:n] for n in sizes.values()]


def test_a_missing_object_is_named(backend):
    for call in (
        lambda: backend.read("a/gone", 1),
        lambda: list(backend.load(["a/gone"])),
        lambda: backend.map([ranges("a/gone", (0, 1))]),
    ):
        with pytest.raises(FileNotFoundError) as raised:
            call()
        assert raised.value.filename == "a/gone"


def test_a_create_never_replaces(backend):
    backend.create("key", [b"first"])
    with pytest.raises(FileExistsError):
        backend.create("key", [b"second"])
    created = []
    with pytest.raises(FileExistsError):
        backend.create_all([Upload("new", [b"1"]), Upload("key", [b"third"])], created)
    assert (created, backend.read("key", 9), backend.read("new", 9)) == (["new"], b"first", b"1")


def test_one_of_several_racing_creates_wins(backend, place):
    def create(number):
        try:
            open_backend(*place).create("key", [b"%d" % number])
        except FileExistsError:
            return None
        return b"%d" % number

    with ThreadPoolExecutor(3) as pool:
        assert list(filter(None, pool.map(create, range(3)))) == [backend.read("key", 9)]


def test_another_client_sees_each_change_at_once(backend, place):
    other = open_backend(*place)
    assert other.list("a") == {}
    backend.replace("a/key", [b"old and long"])
    assert (other.list("a"), other.read("a/key", 99)) == ({"a/key": 12}, b"old and long")
    backend.replace_all([Upload("a/key", [b"new"]), Upload("a/more", [b"1"])])
    assert (other.list("a"), other.read("a/key", 99)) == ({"a/key": 3, "a/more": 1}, b"new")
    backend.delete(["a/key", "a/never"])
    backend.delete([])
    assert other.list("a") == {"a/more": 1}
    with pytest.raises(FileNotFoundError):
        other.read("a/key", 99)


def test_a_listing_has_one_folder_at_any_depth(backend):
    sizes = {"a/1": 1, "a/2/deep": 2, "a/3 é+%41=&": 3, "ab/1": 4, "b": 5}
    backend.create_all([Upload(key, [bytes(size)]) for key, size in sizes.items()], [])
    assert backend.list("a") == {"a/1": 1, "a/2/deep": 2, "a/3 é+%41=&": 3}
    assert backend.list("a", after="a/2/deep") == {"a/3 é+%41=&": 3}
    assert backend.list("absent") == backend.list("b") == {}
    assert {key: size for key, size in backend.list().items() if key[0] != "_"} == sizes
    assert [backend.read(key, 9) for key in sizes] == [bytes(size) for size in sizes.values()]


def test_a_root_is_empty_until_something_lies_outside_one_folder(backend):
    backend.create("_log/note", [b"1"])
    assert backend.is_empty(but="_log")
    backend.create("_logs/note", [b"1"])
    assert not backend.is_empty(but="_log")


@pytest.mark.parametrize("tag", ["", "tag"], ids=["cold", "just written"])
def test_a_map_has_the_right_bytes_wherever_it_claims_to(backend, tag):
    backend.create_all([Upload("x", [CONTENT], tag), Upload("y", [CONTENT[::-1]], tag)], [])
    versions = set()
    for bounds in [(0, 9)], [(5, 9), (262_140, 262_150), (699_999, 700_000)], [(0, 700_000)]:
        for _ in range(2):
            found = backend.map([ranges("x", *bounds), ranges("y", *bounds)])
            for mapped, content in zip(found, [CONTENT, CONTENT[::-1]], strict=True):
                assert len(mapped.content) == len(content)
                assert all(any(a <= lo and hi <= b for a, b in mapped.bounds) for lo, hi in bounds)
                assert all(bytes(mapped.content[a:b]) == content[a:b] for a, b in mapped.bounds)
            versions.add(found[0].version)
    assert len(versions) == 1


def test_a_map_outlives_its_object(backend):
    backend.create_all([Upload("x", [CONTENT], "tag")], [])
    (mapped,) = backend.map([wanted := ranges("x", (0, len(CONTENT)))])
    backend.delete(["x"])
    backend.forget(wanted)
    assert bytes(mapped.content) == CONTENT
    with pytest.raises(FileNotFoundError):
        backend.map([wanted])


@pytest.mark.parametrize("is_lasting", [False, True])
def test_held_parts_are_mapped_with_any_others_and_outlive_their_hold(backend, is_lasting):
    backend.create("x", [CONTENT])
    spans = (5, 300_000), (299_000, 400_001), (650_000, 650_100)
    holds = [backend.hold([ranges("x", span)], is_lasting) for span in spans]
    backend.hold([ranges("gone", (0, 1))], is_lasting).wait()
    found = [backend.map([ranges("x", span)])[0] for span in (*spans, (390_000, 660_000))]
    for _ in spans:
        holds.pop(0).wait()
        found[::2] = backend.map([ranges("x", (0, 9))]) * 2
        for mapped in found:
            assert all(bytes(mapped.content[a:b]) == CONTENT[a:b] for a, b in mapped.bounds)


def test_a_map_of_an_object_cut_short_is_short(backend):
    backend.create("x", [CONTENT[:1000]])
    for bounds in (900, 1100), (600_000, 600_100):
        assert len(backend.map([ranges("x", bounds)])[0].content) != len(CONTENT)


def test_there_is_one_writer_at_a_time(backend, place):
    other = open_backend(*place)
    assert "process" in other.writer()
    with pytest.raises(dr.LockedError):
        other.lock()
    other.unlock()
    assert other.writer() is not None
    backend.unlock()
    assert other.writer() is None
    other.lock()
    with pytest.raises(dr.LockedError):
        open_backend(*place).lock()
    other.unlock()


def test_two_writers_take_turns_and_lose_nothing(place):
    def open_store(mode="a"):
        return dr.open(place.url, mode, storage_options=place.options, cache_dir=place.cache_dir)

    def try_to_open(_):
        try:
            return open_store()
        except dr.LockedError:
            return None

    for start in 0, 20:
        with ThreadPoolExecutor(2) as pool:
            (writer,) = (each for each in pool.map(try_to_open, range(2)) if each is not None)
        with writer:
            writer.extend(episode(start, 20))
    assert actions(open_store("r")) == list(range(40))
