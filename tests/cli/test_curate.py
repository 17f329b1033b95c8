"""`tag`, `trim`, `fields` and `rewrite`, and choosing episodes with `--where`."""

import numpy as np
import pytest
import zarr

import diskreplay as dr
from tests.codecs.scenes import assert_like, scene, take
from tests.support import episode, fingerprint, need


def lengths(path):
    with dr.open(path, "r") as buffer:
        return [each.size for each in buffer.episodes]


def everything(path):
    with dr.open(path, "r") as buffer:
        return buffer.get(buffer.ids())


def test_tags_are_json_or_text_and_select_for_other_commands(run, store, tmp_path):
    tags = "success=True", "who=two words", 'joints=["a", 1]', "odd=null"
    assert run("tag", store, *tags, "--where", "length>9", "--episodes", "8-11").lines == [
        f"Tagged 3 episodes in {store}"
    ]
    chosen = "--where", "success=True"
    rows = run("episodes", store, *chosen, "--json").json
    assert [row["metadata"] for row in rows] == [
        {"k": k, "success": True, "who": "two words", "joints": ["a", 1]} for k in (9, 10, 11)
    ]
    assert run("stats", store, *chosen, "--json").json["fields"]["action"]["min"] == 900
    assert run("split", store, tmp_path / "a", tmp_path / "b", *chosen).status == 0
    assert sorted(lengths(tmp_path / "a") + lengths(tmp_path / "b")) == [10, 11, 12]
    assert run("delete", store, *chosen, "--yes").status == 0
    assert lengths(store) == [*range(1, 10), 13]


@pytest.mark.parametrize(
    ("command", "status", "cause"),
    [
        ("tag a=1", 2, "say which episodes"),
        ("tag a --episodes 1", 2, "not NAME=VALUE"),
        ("tag a=1 --where k", 2, "not a condition"),
        ("tag a=1 --where k=99", 1, "meets the conditions"),
        ("delete --where kk=1 --yes", 1, "the keys are"),
        ("trim", 2, "say what to trim"),
        ("trim --head 1 --idle obs", 2, "say what to trim"),
        ("trim --head 1 --tail 1 --yes", 1, "no step would be left of episodes 0, 1;"),
        ("trim --head 1 --where length>1", 1, "pass --yes"),
        ("trim --idle nope", 1, "no field 'nope'"),
        ("fields --drop reward", 1, "pass --yes"),
        ("fields --drop reward --rename action=obs --yes", 1, "already a field 'obs'"),
        ("fields --add x=null", 1, "'x' holds None"),
    ],
)
def test_a_refused_edit_touches_no_file(run, store, command, status, cause):
    before = fingerprint(store)
    name, *arguments = command.split()
    outcome = run(name, store, *arguments)
    assert (outcome.status, cause in " ".join(outcome.err.split())) == (status, True), outcome.err
    assert fingerprint(store) == before


def test_trim_says_what_would_go_and_asks(run, store):
    outcome = run(
        "trim", store, "--head", 2, "--tail", 1, "--where", "length>10", answer=lambda: "y"
    )
    assert "This trims 9 of the 91 steps" in outcome.err
    assert lengths(store) == [*range(1, 11), 8, 9, 10]
    assert everything(store)["action"][-10:].tolist() == list(range(1202, 1212))


@pytest.mark.parametrize(
    ("options", "is_lost"),
    [("--tail 1", True), ("--head 1", False), ("--tail 1 --ended terminated", False)],
)
def test_trim_names_the_episodes_that_would_lose_their_terminal_step(run, store, options, is_lost):
    said = run("trim", store, "--where", "length>9", *options.split()).err
    assert "This trims 4 of" in said
    assert ("terminal step" in said, "of episodes 9, 12," in said) == (is_lost, is_lost)


def test_trim_removes_idle_ends_and_keeps_pauses(run, path, monkeypatch):
    monkeypatch.setattr("diskreplay.store.scan.BLOCK_BYTES", 48)
    arm = [[0, 0.01, 0, 1, 1, 2, 2, 2.01], [5, 6, 7], [3, 3, np.nan, np.nan]]
    with dr.open(path) as buffer:
        for values in arm:
            buffer.add_episode({"arm": np.stack([values, np.zeros(len(values))], 1)})
    assert run("trim", path, "--idle", "arm", "--tolerance", 0.1, "--yes").status == 0
    np.testing.assert_array_equal(everything(path)["arm"][:, 0], [0, 1, 1, 2, 5, 6, 7, 3, np.nan])


@pytest.mark.parametrize("block_bytes", [56, 2**24])
def test_trim_keeps_a_movement_that_is_slower_than_the_tolerance(
    run, path, monkeypatch, block_bytes
):
    monkeypatch.setattr("diskreplay.store.scan.BLOCK_BYTES", block_bytes)
    creep = np.concatenate([np.zeros(30), np.arange(1, 201) * 0.005, np.ones(40)])
    slight = [0, 0, 0, 0.004, 0.008, 0.012, 0.012, 0.012]
    with dr.open(path) as buffer:
        for joint in creep, 5 - creep, slight:
            buffer.add_episode({"joint": joint})
    assert run("trim", path, "--idle", "joint", "--tolerance", 0.011, "--yes").status == 0
    # Of the steps that are within the tolerance of either end's value, the innermost one stays.
    moving = np.arange(2, 199) * 0.005
    assert lengths(path) == [197, 197, 4]
    np.testing.assert_allclose(everything(path)["joint"], [*moving, *(5 - moving), *slight[2:6]])


def test_fields_drops_renames_and_adds_in_one_commit(run, store):
    before = everything(store)
    edits = "--drop", "reward", "--rename", "action=reward", "--add", "day=2", "--add", "lab=east"
    outcome = run("fields", store, *edits, "--add", "offset=[0.5, 1]", "--yes")
    assert "This drops 'reward' from all 91 steps" in outcome.err
    assert outcome.lines[-3:] == ["day int64 scalar", "lab str scalar", "offset float32 2"]
    after = everything(store)
    assert np.array_equal(after["reward"], before["action"])
    assert (after["day"][0], after["lab"][-1], after["offset"][5].tolist()) == (2, "east", [0.5, 1])


def test_an_added_number_keeps_every_digit(run, store):
    adding = "--add", "began=1700000000.25", "--add", "place=[37.774929, 0]", "--add", "gain=0.1"
    assert run("fields", store, *adding).status == 0
    found = everything(store)
    assert (found["began"][0].item(), found["place"][0].tolist()) == (1700000000.25, [37.774929, 0])
    assert found["gain"].dtype == np.float32


def test_stats_gives_each_element(run, store):
    obs = everything(store)["obs"]
    found = run("stats", store, "--json", "--elements").json["elements"]["obs"]
    np.testing.assert_allclose(found["q90"], np.quantile(obs, 0.9, axis=0))
    assert any(
        line.startswith("obs[1] -1,212 ") for line in run("stats", store, "--elements").lines
    )


def test_rewrite_selects_casts_and_gives_each_field_its_own_path(run, store, tmp_path):
    with dr.open(store) as buffer:
        buffer.update_metadata({"robot": "g1"})
        buffer.rename_field("action", "count")
    options = "--where", "k>=10", "--fields", "obs,count", "--cast", "obs=float16"
    new = tmp_path / "new"
    assert run("rewrite", store, new, *options).status == 0
    with dr.open(new, "r") as buffer:
        assert list(buffer.schema) == ["obs", "count", "next_obs", "terminated", "truncated"]
        assert (buffer.metadata, buffer.schema["next_obs"].dtype) == ({"robot": "g1"}, np.float16)
        found = [(each.size, each.ended, each.metadata["k"]) for each in buffer.episodes]
        assert found == [(11, "truncated", 10), (12, "cut", 11), (13, "terminated", 12)]
        assert np.array_equal(buffer.episodes[0]["next_obs"], episode(1000, 11)["next_obs"])
    assert "count" in zarr.open_group(new, mode="r")
    assert run("rewrite", store, tmp_path / "bad", "--cast", "count=int8").refused("cannot hold")
    assert run("rewrite", store, tmp_path / "bad", "--resize", "obs=2x2").refused("not a picture")
    assert not (tmp_path / "bad").exists()


def test_rewrite_changes_pixels_only_when_asked(run, path, tmp_path):
    need("av"), need("simplejpeg"), need("PIL")
    depth = np.where(np.arange(64) < 32, 500, 3000).astype(np.uint16)[None, None].repeat(48, 1)
    with dr.open(path, compression="h264") as buffer:
        buffer.extend(take(20) | {"depth": depth.repeat(20, 0)})
    original = everything(path)["obs"]
    for name, options in {
        "same": ["--compression", "h264"],
        "exact": ["--compression", "obs=zstd"],
        "jpeg": ["--compression", "jpeg"],
        "small": ["--resize", "obs=24x32", "--resize", "depth=9x11", "--compression", "zstd"],
    }.items():
        assert run("rewrite", path, tmp_path / name, *options).status == 0
        assert lengths(tmp_path / name) == [20]
    for name in "same", "exact":
        assert np.array_equal(everything(tmp_path / name)["obs"], original)
    assert_like(everything(tmp_path / "jpeg")["obs"], scene(20))
    halved = scene(21).reshape(21, 24, 2, 32, 2, 3).mean((2, 4))
    assert_like(everything(tmp_path / "small")["next_obs"], halved[1:])
    assert set(everything(tmp_path / "small")["depth"].flat) == {500, 3000}


def test_merge_takes_the_fields_that_agree_and_the_widest_floats(run, tmp_path):
    days = [tmp_path / "monday", tmp_path / "tuesday"]
    for day, dtype, extra in zip(days, ("float32", "float64"), ("force", "torque"), strict=True):
        with dr.open(day) as buffer:
            buffer.update_metadata({"robot": day.name, day.name: True})
            buffer.add_episode({"x": np.full(3, 0.1, dtype), extra: [1, 2, 3]})
    assert run("merge", *days, tmp_path / "all").refused("--fields")
    assert run("merge", *days, tmp_path / "all", "--fields", "force").refused(
        "tuesday: there is no"
    )
    assert run("merge", *days, tmp_path / "all", "--fields", "x").status == 0
    with dr.open(tmp_path / "all", "r") as buffer:
        assert buffer.metadata == {"monday": True, "tuesday": True}
        assert [each.metadata["robot"] for each in buffer.episodes] == ["monday", "tuesday"]
        assert buffer.get(buffer.ids())["x"].tolist() == [float(np.float32(0.1))] * 3 + [0.1] * 3


def test_every_part_of_a_split_has_what_the_first_episode_said_of_the_dataset(run, store, tmp_path):
    with dr.open(store) as buffer:
        buffer.update_episodes(0, {"dataset": {"joints": ["a", "b"]}})
    assert run("split", store, tmp_path / "a", tmp_path / "b").status == 0
    for name in "ab":
        with dr.open(tmp_path / name, "r") as part:
            assert part.metadata == {"dataset": {"joints": ["a", "b"]}}


def test_a_copy_has_the_edits_and_the_checkpoint_from_before_them(run, store, tmp_path):
    with dr.open(store) as buffer:
        buffer.checkpoint("raw")
        buffer.update_metadata({"robot": "g1"})
        buffer.add_field("twice", dr.Field((), "int64"), fill=lambda each: 2 * each["action"])
        buffer.drop_field("action")
    assert (
        run("copy", store, tmp_path / "copy").status == run("verify", tmp_path / "copy").status == 0
    )
    with dr.open(tmp_path / "copy", "r", checkpoint="raw") as raw:
        assert np.array_equal(
            everything(tmp_path / "copy")["twice"], 2 * raw.get(raw.ids())["action"]
        )
    assert dr.open(tmp_path / "copy", "r").metadata == {"robot": "g1"}
