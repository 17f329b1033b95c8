"""Adding, dropping and renaming fields in place."""

import shutil

import numpy as np
import pytest
import zarr

import diskreplay as dr
from diskreplay import health
from tests.codecs.scenes import assert_like, scene
from tests.curation.conftest import LENGTHS, everything, take
from tests.stores import commits, flip
from tests.support import disk_use, fingerprint, need

SCALAR = dr.Field((), "int64")


def shards(path):
    return {
        name: digest
        for name, digest in fingerprint(path).items()
        if name[0] != "_" and "/c." in name
    }


def in_every_form(buffer, path):
    """The store as its writer and a reader see it, and after compaction, more steps and a close."""
    yield buffer
    with dr.open(path, "r") as reader:
        yield reader
    buffer.delete_episodes([2])
    buffer.compact()
    yield buffer
    buffer.close()
    assert health.verify(path).ok
    with dr.open(path) as again:
        yield again


@pytest.mark.parametrize(
    ("field", "fill", "expected"),
    [
        (dr.Field((), "float32"), 0, 0.0),
        (dr.Field((2, 2), "int16"), 7, [[7, 7], [7, 7]]),
        (dr.Field((3,), "float32"), [1, 2.5, 3], [1, 2.5, 3]),
        (dr.Field((), bool), True, True),
        (dr.Field((), str), "día 2", "día 2"),
        (dr.Field((), str), 0, ""),
        (dr.Field((None,), "int8"), [4, 5], [4, 5]),
        (dr.Field((2,), "int32", mutable=True), 3, [3, 3]),
    ],
)
def test_a_constant_field_writes_no_shard_and_later_steps_may_leave_it_out(
    buffer, path, field, fill, expected
):
    buffer.compact()
    before = shards(path)
    buffer.add_field("new", field, fill=fill)
    assert shards(path) == before
    buffer.add_episode(take(5, 20))
    for _ in range(3):
        step = {
            name: column[-1] for name, column in everything(buffer).items() if "obs" not in name
        }
        obs = {"state": np.zeros(2, np.float32), "count": 0}
        buffer.add({k: v for k, v in step.items() if k != "new"}, obs=obs, next_obs=obs)
    buffer.flush()
    for source in in_every_form(buffer, path):
        assert everything(source)["new"].tolist() == [expected] * len(source)
        assert source.stats()["raw_bytes"] > 0


def test_later_steps_may_have_other_values_than_the_fill(buffer, path):
    buffer.add_field("day", SCALAR, fill=1)
    buffer.add_episode(take(5, 20) | {"day": [2] * 20})
    buffer.flush()
    for source in in_every_form(buffer, path):
        batch = source.sample_sequences(50, 4, pad=True)
        assert np.array_equal(batch["day"], (1 + (batch["tick"] >= 500)) * batch.mask)
    group = zarr.open_group(path, mode="r")
    live = group["_index/live"][:]
    assert np.array_equal(group["day"][:][live], 1 + (group["tick"][:][live] >= 500))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        (dr.Field((3,), "float32"), lambda tick: [tick, 1, 2]),
        (dr.Field((), str), lambda tick: "é" * (tick % 9)),
        (dr.Field((None,), "int16"), lambda tick: [tick] * (tick % 4)),
        (dr.Field((), "int64", mutable=True), lambda tick: tick + 1),
    ],
)
def test_a_function_fills_a_field_of_any_kind(buffer, path, field, value):
    def function(episode):
        assert list(episode) == ["tick"]
        return [value(tick) for tick in episode["tick"].tolist()]

    buffer.add_field("new", field, fill=function, fields=["tick"])
    if not field.mutable:
        with pytest.raises(dr.SchemaError, match="'new' is missing"):
            buffer.add_episode(take(5, 3))
    for source in in_every_form(buffer, path):
        for step_id in source.ids()[::3]:
            step = source.get([step_id])
            assert step["new"].tolist() == [value(int(step["tick"][0]))]


def counts(episode):
    return np.append(episode["obs/count"], episode["next_obs/count"][-1])


def test_a_new_part_of_obs_gets_its_next_obs(buffer, path):
    buffer.trim(1, 2, -3)
    with pytest.raises(dr.SchemaError, match="needs one more"):
        buffer.add_field("obs/twice", SCALAR, fill=lambda episode: episode["tick"])
    buffer.add_field("obs/twice", SCALAR, fill=lambda episode: 2 * counts(episode))
    buffer.add_field("obs/seven", SCALAR, fill=7)
    for source in in_every_form(buffer, path):
        batch = everything(source)
        assert np.array_equal(batch["obs"]["twice"], 2 * batch["tick"])
        assert np.array_equal(batch["next_obs"]["twice"], 2 * batch["tick"] + 2)
        assert set(batch["obs/seven"]) == set(batch["next_obs/seven"]) == {7}


@pytest.mark.parametrize("codec", ["h264", "jpeg", "delta"])
def test_pictures_can_be_added_under_any_codec(buffer, path, codec):
    need("av"), need("simplejpeg")
    frames, field = scene(500), dr.Field((48, 64, 3), "uint8", compression=codec)
    buffer.add_field("obs/camera", field, fill=lambda episode: frames[counts(episode)])
    buffer.add_field("grey", field, fill=100)
    first = buffer.episodes[3]["obs/camera"]
    for source in in_every_form(buffer, path):
        episode = source.episodes[3]
        assert_like(episode["obs/camera"], frames[episode["tick"]])
        assert_like(episode["grey"], np.full_like(first, 100))
        assert np.array_equal(episode["next_obs/camera"][:-1], first[1:])
        assert np.array_equal(episode["obs/camera"], first)


def test_a_field_can_be_replaced_from_its_own_values(buffer, path):
    groups = buffer.sample_groups(2, "task")
    buffer.add_field(
        "task", dr.Field((), str), fill=lambda e: [f"take {e.id}"] * e.size, replace=True
    )
    buffer.add_field("tick", dr.Field((), "float32"), fill=lambda e: e["tick"] / 2, replace=True)
    assert groups.size == 2 and buffer.sample_groups(5, "task").size == 5
    for source in in_every_form(buffer, path):
        batch = everything(source)
        assert np.array_equal(batch["tick"] * 2, batch["obs/count"])
        assert batch["task"].tolist() == [f"take {number}" for number in batch.episode_ids]


def test_a_rename_and_a_drop_write_no_shard_and_zarr_is_told_the_paths(buffer, path):
    buffer.annotate("score", lambda episode: episode["tick"] + 1)
    buffer.compact()
    before, old = shards(path), everything(buffer)
    buffer.rename_field("obs/state", "obs/arm/joints")
    buffer.rename_field("score", "value")
    buffer.drop_field("obs/count")
    buffer.drop_field("task")
    buffer.add_field("task", SCALAR, fill=4)
    buffer.add_field("score", SCALAR, fill=5)
    assert shards(path) == before
    for source in in_every_form(buffer, path):
        batch = everything(source)
        at = old.ids.searchsorted(batch.ids)
        assert list(batch["obs"]) == list(batch["next_obs"]) == ["arm"]
        assert np.array_equal(batch["next_obs/arm/joints"], old["next_obs/state"][at])
        assert np.array_equal(batch["value"], old["score"][at])
        assert (set(batch["task"]), set(batch["score"])) == ({4}, {5})
    group = zarr.open_group(path, mode="r")
    paths = group.attrs["diskreplay"]["paths"]
    assert paths == {
        "obs/arm/joints": "obs/state",
        "value": "score",
        "task": "task~2",
        "score": "score~2",
    }
    assert "obs/count" not in group and "task" not in group
    live = group["_index/live"][:]
    assert "score" not in group  # Its array has the values of `value`.
    assert np.array_equal(group[paths["obs/arm/joints"]][:, 0][live], group["tick"][:][live])
    assert set(group[paths["score"]][:][live]) == {5}
    assert not any(name.startswith(("obs/count", "task/")) for name in shards(path))


def test_an_open_episode_goes_on_after_a_rename_and_is_cut_when_obs_changes(path):
    with dr.open(path) as buffer:
        buffer.add(obs={"a": 0, "b": 0}, next_obs={"a": 1, "b": 1})
        buffer.rename_field("obs/a", "obs/z")
        buffer.add(obs={"z": 1, "b": 1}, next_obs={"z": 2, "b": 2})
        buffer.drop_field("obs/b")
        buffer.add(obs={"z": 2}, next_obs={"z": 3})
        assert [(episode.size, episode.ended) for episode in buffer.episodes] == [
            (2, "cut"),
            (1, "open"),
        ]


def test_a_reader_sees_an_edit_at_its_next_refresh_and_a_rewind_undoes_it(buffer, path):
    buffer.annotate("score", lambda episode: episode["tick"] + 1)
    buffer.checkpoint("before")
    reader, old = dr.open(path, "r"), everything(buffer)
    view = reader.view(episodes=[1])
    buffer.drop_field("task")
    buffer.drop_field("score")
    buffer.rename_field("tick", "clock")
    buffer.add_field("task", SCALAR, fill=lambda episode: episode["clock"] * 3)
    buffer.compact()
    assert everything(reader)["task"].tolist() == old["task"].tolist()
    assert reader.refresh()
    assert np.array_equal(everything(view)["task"], 3 * np.arange(100, 123))
    buffer.close()
    with dr.open(path, checkpoint="before") as rewound:
        for name in "task", "tick", "score":
            assert everything(rewound)[name].tolist() == old[name].tolist()
        rewound.add_episode(take(5, 20))
        rewound.add_field("clock", dr.Field((), str), fill="new")
    assert health.verify(path).ok
    with dr.open(path, checkpoint="before-rewind") as edited:
        assert np.array_equal(everything(edited)["task"], 3 * old["tick"])
    assert health.verify(path).ok


def fails(episode):
    if episode.id == 3:
        raise ZeroDivisionError
    return episode["tick"]


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda b: b.add_field("tick", SCALAR), "already a field 'tick'; replace=True"),
        (lambda b: b.add_field("tick/x", SCALAR), "clashes"),
        (lambda b: b.add_field("x", "int64"), "takes a dr.Field"),
        (lambda b: b.add_field("x", SCALAR, fill=0.5), "cannot hold"),
        (lambda b: b.add_field("x", dr.Field((2,), "int8"), fill=[1, 2, 3]), "shape"),
        (lambda b: b.add_field("x", SCALAR, fill=lambda e: [1]), "got 1 values for the 9 steps"),
        (lambda b: b.add_field("x", SCALAR, fill=fails), "^$"),
        (lambda b: b.add_field("x", SCALAR, fill=fails, fields=["nope"]), "no field 'nope'"),
        (lambda b: b.add_field("truncated", dr.Field((), bool)), "where episodes end"),
        (lambda b: b.add_field("next_obs/x", SCALAR), "same parts"),
        (lambda b: b.add_field("terminated", SCALAR, replace=True), "defines episodes"),
        (lambda b: b.drop_field("nope"), "no field 'nope'"),
        (lambda b: b.drop_field("terminated"), "where episodes end"),
        (lambda b: b.drop_field("next_obs/count"), "stored with 'obs/count'"),
        (lambda b: b.rename_field("tick", "reward"), "already a field 'reward'"),
        (lambda b: b.rename_field("tick", "truncated"), "where episodes end"),
        (lambda b: b.rename_field("tick", "obs/tick"), "same parts"),
        (lambda b: b.rename_field("obs/count", "count"), "into or out of"),
        (lambda b: b.rename_field("next_obs/count", "x"), "follows 'obs/count'"),
        (lambda b: b.rename_field("tick", "a/" * 17 + "b"), "nested more than 16"),
        (lambda b: b.rename_field("tick", ""), "1 to 200 bytes"),
        (
            lambda b: b.update(b.ids(), task="x"),
            r"add_field\('task', dr.Field\(\(\), 'str'\), fill=fn, replace=True",
        ),
        (lambda b: b.add_episode(take(5, 1) | {"x": [1]}), r"add_field\('x'"),
    ],
)
def test_a_bad_edit_names_its_cause_and_changes_nothing(buffer, path, edit, cause):
    schema, ticks = buffer.schema, everything(buffer)["tick"].tolist()
    with pytest.raises((dr.Error, ZeroDivisionError), match=cause):
        edit(buffer)
    buffer.close()
    with dr.open(path, "r") as reader:
        assert (reader.schema, everything(reader)["tick"].tolist()) == (schema, ticks)


def test_a_segment_that_lists_a_missing_shard_does_not_read_as_the_fill(buffer, path):
    buffer.add_field("day", SCALAR, fill=1)
    buffer.add_episode(take(5, 20))
    buffer.close()
    min((path / "day").glob("c.*")).unlink()
    with dr.open(path, "r") as reader, pytest.raises(dr.CorruptionError, match="day/c"):
        everything(reader)


def test_repair_keeps_edited_fields_and_those_that_only_a_checkpoint_has(buffer, path):
    buffer.compact()
    buffer.checkpoint("before")
    buffer.drop_field("task")
    buffer.add_field("day", SCALAR, fill=1)
    buffer.add_field("obs/twice", SCALAR, fill=lambda episode: 2 * counts(episode))
    buffer.close()
    file = path / "obs" / "state" / "c.1.0"
    file.write_bytes(file.read_bytes()[:-1])
    health.repair(path, confirm=lambda report: True)
    assert health.verify(path).ok
    with dr.open(path, "r") as now, dr.open(path, "r", checkpoint="before") as then:
        assert sum(LENGTHS) - 16 < len(now) == len(then) < sum(LENGTHS)
        batch = everything(now)
        assert np.array_equal(batch["next_obs/twice"], 2 * batch["tick"] + 2 * batch["day"])
        assert set(everything(then)["task"]) == {"pick the bottle", "open the door"}


def test_a_computed_field_survives_the_loss_of_every_commit(buffer, path):
    buffer.add_field("twice", SCALAR, fill=lambda episode: 2 * episode["tick"])
    buffer.close()
    shutil.rmtree(path / "_log" / "commits")
    health.repair(path, confirm=lambda report: True)
    with dr.open(path, "r") as reader:
        assert len(reader) == sum(LENGTHS)
        assert np.array_equal(everything(reader)["twice"], 2 * everything(reader)["tick"])


def test_compaction_frees_what_a_dropped_field_took(path):
    with dr.open(path) as buffer:
        buffer.extend(
            {"keep": np.arange(2000), "noise": np.random.default_rng(0).random((2000, 200))}
        )
        buffer.drop_field("noise")
        before = disk_use(path)
        buffer.compact()
        assert disk_use(path) < before - 3_000_000
        assert everything(buffer)["keep"].tolist() == list(range(2000))


def test_edits_work_in_a_bucket_and_for_reads_that_fetch_ahead(path, tiny):
    url = f"memory://{path.parent.name}"
    with dr.open(url, flush_every=None) as buffer:
        buffer.add_episode(take(0, 40))
        buffer.add_field("note", dr.Field((), str), fill="old")
        buffer.add_episode(take(1, 40) | {"note": ["new"] * 40})
        buffer.add_field("twice", SCALAR, fill=lambda episode: 2 * episode["tick"])
        buffer.rename_field("task", "goal")
    with dr.open(url, "r", sampler=dr.Epochs(pool="4kB")) as reader:
        batch = reader.sample(80)
    assert np.array_equal(batch["twice"], 2 * batch["tick"])
    assert np.array_equal(batch["note"] == "new", batch["goal"] == "open the door")


@pytest.mark.parametrize(("old", "new"), [("score", "score/mean"), ("score/mean", "score")])
@pytest.mark.parametrize("rewinds", [False, True])
def test_a_field_may_lie_in_or_around_a_mutable_one_that_is_gone(path, old, new, rewinds):
    with dr.open(path) as buffer:
        buffer.extend({"x": np.arange(4)})
        buffer.checkpoint("plain")
        buffer.annotate(old, lambda episode: episode["x"])
        if not rewinds:
            buffer.drop_field(old)
    with dr.open(path, checkpoint="plain" if rewinds else None) as buffer:
        buffer.annotate(new, lambda episode: -episode["x"])
        buffer.rename_field("x", "y")
    score = everything(dr.open(path, "r"))["score"]
    assert (score if new == "score" else score["mean"]).tolist() == [0, -1, -2, -3]
    group = zarr.open_group(path, mode="r")
    assert group[new][:][group["_index/live"][:]].tolist() == [0, -1, -2, -3]


def test_raw_bytes_follow_the_text_fields_as_they_change(path):
    with dr.open(path) as buffer:
        buffer.extend({"long": ["a" * 100] * 4, "short": ["b"] * 4})
        buffer.compact()
        assert buffer.stats()["raw_bytes"] == 404
        buffer.drop_field("long")
        assert buffer.stats()["raw_bytes"] == 4
        buffer.add_field("short", dr.Field((), str), fill="abc", replace=True)
        assert buffer.stats()["raw_bytes"] == 12


@pytest.mark.parametrize("byte", [-1, 60], ids=["a blob", "its header"])
@pytest.mark.parametrize("edit", ["add", "drop", "rename"])
def test_a_repaired_checkpoint_has_the_fields_that_it_had(path, edit, byte):
    with dr.open(path, flush_every=None) as buffer:
        buffer.extend({"x": np.arange(8), "y": -np.arange(8)})
        buffer.compact()
        buffer.extend({"x": [8, 9], "y": [-8, -9]})
        buffer.flush()
        buffer.checkpoint("before")
        pinned = commits(path)[-1]
        buffer.delete(buffer.ids()[:8])
        if edit == "add":
            buffer.add_field("z", SCALAR, fill=lambda episode: episode["x"])
        else:
            buffer.drop_field("x") if edit == "drop" else buffer.rename_field("x", "z")
    flip(pinned, byte)
    assert "before" in health.repair(path, confirm=lambda report: True).checkpoints
    steps = everything(dr.open(path, "r", checkpoint="before"))
    assert {name: column.tolist() for name, column in steps.items()} == {
        "x": list(range(10)),
        "y": list(range(0, -10, -1)),
    }
    assert health.verify(path).ok
