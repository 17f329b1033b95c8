"""A trim that says how the shortened episode ends."""

import numpy as np
import pytest

import diskreplay as dr
from diskreplay import health
from diskreplay.formats import export_dataset
from tests.codecs.scenes import scene
from tests.support import cli, need


def take(start, length, ending="truncated"):
    ticks, is_last = np.arange(start, start + length, dtype="f4"), np.arange(length) == length - 1
    flags = {name: is_last & (name == ending) for name in ("terminated", "truncated")}
    return {"obs": ticks, "next_obs": ticks + 1, "reward": np.ones(length, "f4"), **flags}


def assert_ends(buffer, episode_id, ticks, ended):
    episode = buffer.episodes.get(episode_id)
    assert episode.ended == ended
    for name, expected in take(ticks[0], len(ticks), ended).items():
        assert np.array_equal(episode[name], expected), name
    batch = buffer.get(episode.ids[-2:], n_step=3, gamma=0.5)
    assert batch["terminated"].tolist() == [ended == "terminated"] * 2
    assert batch.discounts.tolist() == ([0, 0] if ended == "terminated" else [0.25, 0.5])


@pytest.mark.parametrize("ended", ["terminated", "truncated", "cut"])
@pytest.mark.parametrize("was", ["terminated", "truncated", "open"])
@pytest.mark.parametrize("stop", [6, 9])
def test_flags_returns_and_readers_all_agree(path, tiny, was, ended, stop):
    with dr.open(path) as buffer:
        buffer.extend(take(100, 4))
        ids = buffer.extend(take(0, 9, was))
        buffer.checkpoint("before")
        with dr.open(path, "r") as reader:
            reader.get(ids)
            buffer.trim(1, 2, stop, ended=ended)
            reader.refresh()
            assert_ends(reader, 1, range(2, stop), ended)
        buffer.extend(take(stop, 3))
        assert_ends(buffer, 1, range(2, stop), ended)
        assert np.array_equal(buffer.episodes.get(1).ids, ids[2:stop])
        buffer.compact()
    assert health.verify(path).ok
    with dr.open(path, "r") as buffer:
        assert_ends(buffer, 0, range(100, 104), "truncated")
        assert_ends(buffer, 1, range(2, stop), ended)
        assert_ends(buffer, 2, range(stop, stop + 3), "truncated")
    with dr.open(path, "r", checkpoint="before") as buffer:
        assert np.array_equal(buffer.get(ids)["terminated"], take(0, 9, was)["terminated"])


def test_video_is_unchanged_and_a_store_of_version_2_stays_so(path):
    need("av")
    with dr.open(path, compression="h264") as buffer:
        ids = buffer.extend(take(0, 12) | {"camera": scene(12)})
        buffer.flush()
        before = buffer.get(ids[:6])["camera"]
        buffer.trim(0, 0, 6, ended="terminated")
        assert np.array_equal(buffer.get(ids[:6])["camera"], before)
        assert buffer._store().run(lambda state: state.format) == 2


def test_the_command_ends_each_and_an_export_shows_it(path, tmp_path):
    with dr.open(path, max_bytes="64MB") as buffer:
        for start in 0, 10, 20:
            buffer.extend(take(start, 5))
    cli("trim", path, "--tail", 2, "--ended", "terminated", "--yes")
    export_dataset(path, tmp_path / "out.npz", "npz")
    with np.load(tmp_path / "out.npz") as file:
        assert file["terminated"].tolist() == [False, False, True] * 3
        assert not file["truncated"].any()
    assert health.verify(path).ok


@pytest.mark.parametrize("ended, why", [("truncated", "needs a field"), ("open", "ended must")])
def test_a_refusal_changes_nothing(path, ended, why):
    with dr.open(path) as buffer:
        buffer.extend({"obs": np.arange(5), "done": np.zeros(5, bool)})
        with pytest.raises(dr.UsageError, match=why):
            buffer.trim(0, 0, 3, ended=ended)
        assert len(buffer) == 5
        buffer.trim(0, 0, 3, ended="terminated")
        assert buffer.episodes.get(0)["done"].tolist() == [False, False, True]
