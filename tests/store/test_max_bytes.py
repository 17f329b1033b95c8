"""A store that is held to a size."""

import errno
import shutil
from functools import cache

import numpy as np
import pytest

import diskreplay as dr
from diskreplay import health
from diskreplay.backends import local

LIMIT = 1_000_000
RAGGED = {"tokens": dr.Field((None,), "uint8", compression="zstd")}


@cache
def noise():
    frames = np.random.default_rng(0).integers(256, size=(6600, 1000), dtype="u1")
    frames[1500:4500, 100:] = 0
    return frames


def steps(start, stop, is_ragged=False):
    """Frames are noise, except that from 1,500 to 4,500 only a tenth of each is."""
    count = np.arange(start, stop + 1)
    frames = noise()[count]
    if is_ragged:
        tokens = [frame[: 200 + each % 800] for each, frame in zip(count, frames, strict=True)]
        return {"tokens": tokens[:-1], "count": count[:-1], "terminated": count[:-1] % 50 == 49}
    return {
        "obs": frames[:-1],
        "next_obs": frames[1:],
        "count": count[:-1],
        "terminated": count[:-1] % 50 == 49,
    }


def open_new(path, is_ragged=False, **options):
    schema = RAGGED if is_ragged else {"obs": dr.Field((1000,), "uint8", compression="zstd")}
    return dr.open(path, max_bytes=LIMIT, schema=schema, seed=0, flush_every=None, **options)


def segment_sizes(path):
    sizes = {}
    for file in path.rglob("c.*"):
        if not file.relative_to(path).parts[0].startswith("_"):
            key = file.name.split(".")[1]
            sizes[key] = sizes.get(key, 0) + file.stat().st_size
    return list(sizes.values())


def counts(buffer):
    return buffer.get(buffer.ids(), fields="count")["count"].tolist()


@pytest.mark.parametrize("is_ragged", [False, True])
def test_it_stays_within_a_segment_of_the_size_as_compressibility_changes(path, is_ragged):
    lengths = []
    with open_new(path, is_ragged) as buf:
        for start in range(0, 6500, 50):
            buf.extend(steps(start, start + 50, is_ragged))
            sizes = segment_sizes(path)
            assert max(sizes, default=0) <= LIMIT / 8 and sum(sizes) <= LIMIT + max(
                sizes, default=0
            )
            if buf.stats()["evicted"]:
                assert sum(sizes) > LIMIT - LIMIT / 8
                lengths.append(len(buf))
        assert counts(buf) == list(range(6500 - len(buf), 6500))
    assert max(lengths) > 1.5 * min(lengths) and health.verify(path).ok
    assert abs(sum(segment_sizes(path)) - LIMIT) <= LIMIT / 8


@pytest.mark.slow
@pytest.mark.parametrize("is_ragged", [False, True])
def test_neither_reopening_nor_a_crash_nor_the_kind_of_call_changes_a_result(tmp_path, is_ragged):
    unbroken, broken = (open_new(tmp_path / name, is_ragged) for name in "ab")
    for turn, start in enumerate(range(0, 5200, 130)):
        given = steps(start, start + 130, is_ragged)
        unbroken.extend(given)
        for row in range(130):
            broken.add({name: column[row] for name, column in given.items()})
        draws = [buf.sample(16, fields="count")["count"].tolist() for buf in (unbroken, broken)]
        assert draws[0] == draws[1] and len(unbroken) == len(broken)
        if turn > 2 and turn % 3 == 0:
            broken.checkpoint("last")
            url, crashed = broken.url, shutil.copytree(broken.url, tmp_path / str(turn))
            broken.close()
            ways = [(crashed, {}), (url, {"checkpoint": "last"}), (url, {"cache": 0})]
            url, options = ways[turn // 3 % 3]
            broken = dr.open(url, flush_every=None, **options)
    assert unbroken.stats()["evicted"] > 1000
    unbroken.close(), broken.close()


def test_what_only_checkpoints_hold_is_reported_and_does_not_count(path):
    with open_new(path) as buf:
        buf.extend(steps(0, 1400))
        buf.checkpoint("early")
        assert buf.stats()["pinned_bytes"] == 0
        buf.extend(steps(4500, 6000))
        buf.flush()
        pinned = buf.stats()["pinned_bytes"]
        assert (
            LIMIT * 7 / 8 < pinned <= LIMIT
            and LIMIT * 7 / 8 < sum(segment_sizes(path)) - pinned <= LIMIT
        )


def test_a_size_can_be_given_later_or_changed_and_deleting_makes_room(path):
    for start in range(0, 1500, 100):
        with dr.open(path, cache=0) as buf:
            buf.extend(steps(start, start + 100))
    for size in (1_000_000, 600_000):
        with dr.open(path, max_bytes=size) as buf:
            sizes = segment_sizes(path)
            assert size - max(sizes) < sum(sizes) <= size and counts(buf)[-1] == 1499
    with dr.open(path) as buf:
        assert buf.max_bytes == 600_000
        oldest, *rest = buf.ids()
        buf.delete(rest)
        buf.extend(steps(4500, 4750))
        assert buf.ids()[0] == oldest
        buf.extend(steps(4750, 5900))
    assert (
        max(segment_sizes(path)) <= 600_000 / 8 and abs(sum(segment_sizes(path)) - 600_000) < 75_000
    )


def test_a_field_that_is_added_counts(path):
    with open_new(path) as buf:
        buf.extend(steps(0, 600))
        buf.add_field("more", dr.Field((1000,), "uint8"), fill=lambda episode: episode["obs"])
        buf.extend((given := steps(600, 700)) | {"more": given["obs"]})
    assert abs(sum(segment_sizes(path)) - LIMIT) <= LIMIT / 8


def test_a_full_disk_at_a_blocks_end_loses_no_step(path, monkeypatch):
    def refuse(*arguments):
        raise dr.StorageError(errno.ENOSPC, "No space left")

    with open_new(path) as buf:
        buf.extend(steps(0, 10))
        with monkeypatch.context() as patch:
            patch.setattr(local.LocalBackend, "create_all", refuse)
            buf.extend(steps(10, 400))
            with pytest.raises(dr.StorageError):
                buf.extend(steps(400, 410))
        buf.flush()
        buf.extend(steps(400, 600))
        assert (buf.get(buf.ids())["obs"] == steps(0, 600)["obs"]).all()
        buf.extend(steps(600, 1500))
    assert abs(sum(segment_sizes(path)) - LIMIT) <= LIMIT / 8 and health.verify(path).ok


def test_what_cannot_be_held_to_a_size_is_refused(path):
    with pytest.raises(dr.UsageError, match=r"oldest steps.*Reservoir"):
        dr.open(path, max_bytes="1GB", eviction=dr.Reservoir(), capacity=5)
    with pytest.raises(dr.UsageError, match="max_bytes"):
        dr.open(path, max_bytes=100)
    with dr.open(path, max_bytes="1MB") as buf:
        with pytest.raises(dr.UsageError, match="too small for steps of 800000 bytes"):
            buf.add(obs=np.zeros(100_000))
        buf.add(obs=np.zeros(10))
