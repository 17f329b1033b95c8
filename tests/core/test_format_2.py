"""The stores of format version 2 open whole and repeat their draws. These tests never change."""

import json
import struct
import zipfile

import numpy as np
import pytest
import zarr

import diskreplay as dr
from diskreplay import health
from diskreplay.connectors import CountCuriosity
from tests.core import frozen_2 as frozen
from tests.server.support import framed, replies
from tests.support import fingerprint, need

need("av"), need("simplejpeg")


DRAWS = json.loads(frozen.DRAWS.read_text())
KEPT = [*range(20), *range(23, 36), *range(40, 70)]  # Of "cameras", after its trim.
either_mode = pytest.mark.parametrize("mode", ["r", "a"])


@pytest.fixture
def stored(tmp_path):
    """Gives a store's folder by its name, and unpacks it the first time."""

    def unpack(name):
        if not (tmp_path / name).exists():
            with zipfile.ZipFile(frozen.ARCHIVE) as archive:
                members = [each for each in archive.namelist() if each.startswith(f"{name}/")]
                archive.extractall(tmp_path, members)
        return tmp_path / name

    return unpack


def assert_same(name, found, given):
    """Decoders differ a little. A picture's neighbours are 23 levels from it."""
    if name.endswith(("wrist", "top")):
        assert np.abs(found.astype(int) - given).mean() < 3, name
    else:
        assert np.array_equal(found, given), name


def assert_holds(buf, times, step_at):
    batch = buf.get(buf.ids())
    assert batch.ids.tolist() == times
    for row, t in enumerate(times):
        given = dr.Batch(step_at(t))
        for name in buf.schema:
            found = batch[name][row]
            found = found[: batch.lengths[name][row]] if name in batch.lengths else found
            assert_same(name, np.asarray(found), given[name])


@either_mode
@pytest.mark.parametrize(("name", "checkpoint"), frozen.CASES)
def test_each_repeats_the_known_draws(stored, name, checkpoint, mode):
    before, expected = fingerprint(stored(name)), DRAWS[f"{name} {checkpoint} {mode}"]
    found = frozen.draws(stored(name).parent, name, checkpoint, mode)
    assert found.keys() == expected.keys()
    for key, values in expected.items():
        assert found[key] == (pytest.approx(values) if "weights" in key else values), key
    assert health.verify(stored(name)).ok
    assert mode == "a" or fingerprint(stored(name)) == before


@either_mode
@pytest.mark.parametrize("name", ["cameras", "closed"])
def test_codecs_and_edits_are_as_they_were_made(stored, name, mode):
    def step_at(t):
        fills = {"lab": "east" if t < 60 else "west", "gain": [0.5, 2], "value": t / 4}
        return frozen.edited_step(t) | fills | {"score": -1 if t in (5, 65) else 7}

    with dr.open(stored(name), mode) as buf:
        assert len(buf.schema) == 18
        assert {field: buf.schema[field].compression for field in frozen.CODECS} == frozen.CODECS
        assert_holds(buf, KEPT, step_at)
        assert buf.metadata == frozen.METADATA and buf.checkpoints == {"raw": {"edits": 0}}
        assert buf.episodes.find("success=true").tolist() == [0, 2]
        assert [each.ended for each in buf.episodes] == ["terminated", "cut", "terminated", "open"]
        edges = buf.get([23, 35], offsets={"action": [-1, 1]})["action"]
        assert edges.tolist() == [[23, 24], [34, 35]]
    with dr.open(stored(name), mode, checkpoint="raw") as buf:
        assert len(buf.schema) == 13 and buf.metadata == {}
        assert_holds(buf, list(range(60)), lambda t: frozen.raw_step(t) | {"value": t / 4})


def test_plain_zarr_reads_the_closed_one(stored):
    group = zarr.open_group(stored("closed"), mode="r")
    rows = np.flatnonzero(group["_index/live"][:])
    rows = rows[group["_index/id"][:][rows].argsort()]
    assert group["_index/id"][:][rows].tolist() == KEPT
    assert group.attrs["diskreplay"]["paths"] == {"task": "note", "spare": "spare~2"}
    for part in frozen.camera_obs(0):
        given = [frozen.camera_obs(t)[part] for t in KEPT]
        assert_same(part, group[f"obs/{part}"].oindex[rows], given)


@either_mode
@pytest.mark.parametrize(("name", "unit"), [("large", 1000), ("paged", 20)])
def test_a_paged_index_has_every_step_and_its_checkpoint(stored, name, unit, mode):
    def assert_steps(buf, t, priorities, values):
        batch = buf.get(buf.ids())
        assert np.array_equal(batch.ids, t) and np.array_equal(buf.priorities(t), priorities)
        assert np.array_equal(batch.episode_ids, t // 200 * 4 + t % 4)
        for field, column in (frozen.large_steps(t) | {"value": values}).items():
            assert np.array_equal(batch[field], column), field

    t = np.setdiff1d(np.arange(10 * unit + 20, 50 * unit + 20), 20 * unit + np.arange(1, 10))
    priorities = np.where((t >= 12 * unit) & (t < 40 * unit), 0.5, 1 + t % 5)
    priorities[np.isin(t, np.arange(15, 45) * unit)] = 500
    with dr.open(stored(name), mode) as buf:
        assert (buf.capacity, buf.sampler) == (40 * unit, dr.Prioritized(beta_steps=10))
        assert_steps(buf, t, priorities, np.where(t == 15 * unit, 9, t % 3 * (t < 40 * unit)))
        table = buf.episodes.table()
        for id, stream, metadata in zip(
            table["id"], table["stream"], table["metadata"], strict=True
        ):
            usual = {"day": 1} if id < 40 * unit // 50 else {}
            assert metadata == ({"odd": [1]} if id == 30 * unit // 50 else usual)
            assert stream == (0, 1, "two", "three")[id % 4]
    with dr.open(stored(name), mode, checkpoint="early") as buf:
        t = np.arange(40 * unit)
        assert_steps(buf, t, 1 + t % 5, t % 3)


@either_mode
def test_limits_and_a_connectors_state_are_kept(stored, mode):
    with dr.open(stored("online"), mode) as buf:
        assert (buf.max_bytes, buf.max_uses) == (frozen.MAX_BYTES, 2)
        assert buf.sampler == dr.Epochs(pool="20kB")
        oldest = DRAWS["online None r"]["oldest"][0]
        assert 0.7 < (935 - oldest) * 220 / frozen.MAX_BYTES < 1.125  # About 220 bytes a step.
        t = np.array([*range(oldest, 900), *range(910, 935)])  # Episode 90 was drawn twice.
        batch = buf.get(buf.ids())
        assert np.array_equal(batch.ids, t)
        for name, column in frozen.online_steps(t).items():
            assert np.array_equal(batch[name], column), name
        buf.use(CountCuriosity(field="room"))
        batch = buf.view(episodes=[91]).sample(10)
        visits = np.bincount(frozen.online_steps(np.arange(930))["room"])[batch["room"]]
        assert batch["intrinsic_reward"] == pytest.approx((visits + 1) ** -0.5)
        assert (91 in buf.episodes) == (mode == "r")  # That was its second use.


def test_an_actor_that_comes_back_is_told_which_calls_are_stored(stored):
    with dr.open(stored("online")) as buf, buf.serve() as server:
        client = buf.episodes.table()["stream"][-1].removeprefix("actor-").removesuffix("/0")
        report = replies(server.address, framed({"client": client}))
    assert json.loads(report[struct.calcsize("<4sQQ") :])["applied"] == 5


@either_mode
def test_a_reservoir_has_whole_episodes_and_names_its_sampler(stored, mode):
    with pytest.warns(UserWarning, match="Newest"), dr.open(stored("reservoir"), mode) as buf:
        assert (buf.eviction, buf.sampler, len(buf)) == (dr.Reservoir("episode"), dr.Uniform(), 30)
        for episode in buf.episodes:
            assert episode["action"].tolist() == list(range(5 * episode.id, 5 * episode.id + 5))
