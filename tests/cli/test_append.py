import shutil

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.store.state import State
from tests.cli.contents import episodes_of
from tests.support import episode, fingerprint, need


def record(url, *starts, **options):
    with dr.open(url, **options) as buffer:
        for start in starts:
            buffer.add_episode(episode(start, 6), metadata={"start": start})
    return url


def firsts(url, **options):
    return [each["steps"]["action"][0] for each in episodes_of(url, **options).values()]


@pytest.fixture
def rig(tmp_path):
    return record(tmp_path / "rig", 0, 10)


@pytest.fixture
def master(run, rig):
    assert run("merge", rig, rig.with_name("master")).status == 0
    return rig.with_name("master")


@pytest.fixture
def append(run, master):
    def append(*sources, to=master):
        outcome = run("merge", *sources, to, "--append")
        assert outcome.status == 0, outcome.err
        return firsts(to)

    return append


def test_an_append_equals_a_merge_and_a_second_changes_no_file(run, rig, master, append, store):
    assert run("info", master, "--json").json["format"] == 2
    assert run("merge", rig, store, rig.with_name("both")).status == 0
    append(rig, store)
    assert episodes_of(master) == episodes_of(rig.with_name("both"))
    assert run("info", master, "--json").json["format"] == 3
    files = fingerprint(master)
    assert "Skipped 15 episodes" in run("merge", store, rig, master, "--append").out
    assert fingerprint(master) == files


def test_edits_on_either_side_bring_nothing_back(run, rig, master, append):
    append(record(rig, 20, 30))
    with dr.open(master) as buffer:
        buffer.delete_episodes([0, 2]), buffer.trim(1, 2), buffer.compact()
    with dr.open(rig) as buffer:
        buffer.update_episodes([0, 3], {"seen": True}), buffer.trim(2, 1, -2), buffer.compact()
    for url in (rig, master):
        assert run("fields", url, "--rename", "reward=gain", "--add", "day=1").status == 0
    assert append(rig) == [12, 30]
    with dr.open(rig) as buffer:
        buffer.drop_field("gain"), buffer.delete_episodes([2])
    assert append(rig) == [12, 30]


def test_a_take_is_known_though_the_master_lists_its_fields_in_another_order(run, rig, append):
    with dr.open(master := rig.with_name("other")) as buffer:
        buffer.add_episode(dict(reversed(episode(50, 6).items())))
    assert append(rig, to=master) == [50, 0, 10]
    assert run("fields", rig, "--drop", "reward", "--yes").status == 0
    assert run("delete", rig, "--episodes", 1, "--yes").status == run("compact", rig).status == 0
    assert append(rig, to=master) == [50, 0, 10]


def test_no_new_take_is_skipped(run, rig, append):
    dr.open(rig).close()
    assert run("checkpoints", rig, "--create", "two").status == 0
    twin = shutil.copytree(rig, rig.with_name("twin"))
    assert append(record(rig, 20, 20), record(twin, 30)) == [0, 10, 20, 20, 30]
    assert append(record(rig, 20, checkpoint="two"), twin) == [0, 10, 20, 20, 30, 20]


def test_equal_takes_of_two_copies_are_two_takes(rig, append):
    twin = shutil.copytree(rig, rig.with_name("twin"))
    assert append(record(rig, 20), record(twin, 20)) == [0, 10, 20, 20]
    assert append(twin, rig) == [0, 10, 20, 20]


def test_values_tell_takes_apart_where_no_birth_is_noted(rig, append, monkeypatch):
    monkeypatch.setattr(State, "note_birth", lambda state: None)  # As in release 2.0.
    twin = shutil.copytree(rig, rig.with_name("twin"))
    assert append(record(rig, 20)) == [0, 10, 20]
    with dr.open(record(twin, 30)) as buffer:
        buffer.trim(2, 1)
    assert append(twin, rig) == [0, 10, 20, 31]


def test_a_take_is_known_along_a_chain_of_merges(run, rig, master, append):
    daily, other = rig.with_name("daily"), record(rig.with_name("other"), 50)
    assert run("merge", record(rig, 20), daily).status == 0
    append(other, to=daily)
    assert append(record(daily, 60), rig, other) == [0, 10, 20, 50, 60]
    assert append(rig, other, daily) == [0, 10, 20, 50, 60]
    assert append(master, to=rig) == [0, 10, 20, 50, 60]


def test_a_take_stays_the_same_through_a_split(run, rig, master, append):
    parts = rig.with_name("train"), rig.with_name("test")
    assert run("split", record(rig, 20), *parts).status == 0
    assert append(*parts) == append(rig) == [0, 10, 20]
    assert run("split", master, *(halves := [f"{part}-2" for part in parts])).status == 0
    assert append(*halves) == [0, 10, 20]


@pytest.mark.parametrize(
    "options",
    [
        ["--cast", "action=int16"],
        ["--fields", "action,cam"],
        ["--resize", "cam=16x16"],
        ["--compression", "delta"],
        ["--derive-next-obs"],
    ],
)
def test_a_rig_that_is_rewritten_every_day_brings_each_take_once(run, tmp_path, options):
    need("simplejpeg"), need("PIL")
    rig, master = tmp_path / "rig", tmp_path / "master"
    dr.open(master).close()
    for day in (0, 10, 20):
        with dr.open(rig, compression="jpeg") as buffer:
            counts, frames = np.arange(day, day + 5), np.full((5, 32, 32, 3), day, np.uint8)
            buffer.add_episode({"obs": counts / 2, "action": counts, "cam": frames})
            buffer.compact()
        assert run("rewrite", rig, tmp_path / f"day-{day}", *options).status == 0
        assert run("merge", tmp_path / f"day-{day}", master, "--append").status == 0
    assert firsts(master) == [0, 10, 20]
    assert run("info", tmp_path / "day-20", "--json").json["format"] == 2


def test_each_import_makes_new_takes_and_they_are_appended_once(run, rig, append):
    dataset, imported = rig.with_name("takes.npz"), rig.with_name("imported")
    assert run("export", rig, dataset, "--format", "npz", "--episodes", 1).status == 0
    assert run("import", dataset, imported).status == 0
    assert append(imported) == append(imported, rig) == [0, 10, 10]


def test_an_open_episode_waits_until_it_ends(run, rig, master, append):
    with dr.open(rig) as buffer:
        buffer.extend(episode(20, 3, "cut"))
        buffer.flush()
        assert "Left out 1 open episode" in run("merge", rig, master, "--append").out
        assert firsts(master) == [0, 10]
        buffer.extend(episode(23, 3))
        buffer.flush()
        append(rig)
    assert episodes_of(master)[2]["steps"]["action"] == list(range(20, 26))
    assert append(rig) == [0, 10, 20]


def test_an_append_does_not_continue_an_open_episode(rig, master, append):
    with dr.open(master) as buffer:
        buffer.extend(episode(17, 3, "cut"))
    assert append(record(rig, 20)) == [0, 10, 17, 20]


def test_the_history_follows_rewinds_and_copies(run, rig, master, append, tiny):
    assert run("checkpoints", master, "--create", "empty").status == 0
    for start in range(20, 80, 10):
        append(record(rig, start))
    assert run("delete", master, "--episodes", "0-6", "--yes").status == 0
    assert run("compact", master).status == run("copy", master, f"{master}-2").status == 0
    assert append(rig, to=f"{master}-2") == [70]
    assert run("checkpoints", master, "--rewind", "empty", "--yes").status == 0
    assert append(rig) == list(range(0, 80, 10))
    assert run("checkpoints", master, "--rewind", "before-rewind", "--yes").status == 0
    assert append(rig) == [70]
    assert run("verify", master, f"{master}-2").status == 0


def test_disputed_facts_move_to_the_episodes(rig, master, append):
    for url, fps in (master, 30), (record(rig, 20), 10):
        with dr.open(url) as buffer:
            buffer.update_metadata({"fps": fps, "robot_type": "arm"})
    append(rig)
    assert [each["metadata"]["fps"] for each in episodes_of(master).values()] == [30, 30, 10]
    with dr.open(master, "r") as buffer:
        assert buffer.metadata == {"robot_type": "arm"}


def test_lossy_frames_arrive_unchanged_and_are_known_after_a_trim(run, tmp_path):
    need("av")
    rig, master, rng = tmp_path / "cameras", tmp_path / "all", np.random.default_rng(0)
    dr.open(master).close()
    with dr.open(rig, compression="h264") as buffer:
        buffer.add_episode({"obs": rng.integers(0, 256, (40, 32, 32, 3), np.uint8)})
        buffer.flush()
        assert run("merge", rig, master, "--append").status == 0
        assert episodes_of(master) == episodes_of(rig)
        buffer.trim(0, 7, -3), buffer.compact()
    assert "Appended 0" in run("merge", rig, master, "--append").out


def test_a_refusal_changes_no_file(run, rig, master):
    assert run("fields", record(rig, 20), "--add", "day=1").status == 0
    files = fingerprint(master)
    assert run("merge", rig, master, "--append").refused("'day'")
    assert run("merge", rig, master, "--append", "--fields", "obs").refused("leaves out")
    assert run("merge", master, master, "--append").refused("named twice")
    assert run("merge", rig, master.with_name("typo"), "--append").refused("no diskreplay store")
    assert fingerprint(master) == files
    assert run("merge", rig, master, "--append", "--fields", "obs,action,reward").status == 0
    assert firsts(master) == [0, 10, 20]


@pytest.mark.parametrize("fault", ["flip", "remove"])
def test_a_damaged_receipt_is_found_and_repair_forgets_its_takes(run, rig, master, append, fault):
    before = set(master.glob("_log/receipts/*"))
    append(record(rig, 20))
    (receipt,) = set(master.glob("_log/receipts/*")) - before
    receipt.write_bytes(receipt.read_bytes()[:-1]) if fault == "flip" else receipt.unlink()
    assert run("merge", rig, master, "--append").refused(receipt.name)
    assert receipt.name in run("verify", master).out
    assert run("repair", master, "--yes").status == run("verify", master).status == 0
    assert append(rig) == [0, 10, 20, 20]


def test_a_take_that_was_merged_while_open_is_new_only_if_it_goes_on(run, tmp_path):
    rig, daily, master = tmp_path / "rig", tmp_path / "daily", tmp_path / "master"
    with dr.open(rig) as buffer:
        buffer.extend({"x": [1, 2, 3]})
        buffer.flush()
        assert run("merge", rig, daily).status == run("merge", rig, master).status == 0
        buffer.end_episode()
    assert run("merge", rig, master, "--append").status == 0
    with dr.open(daily) as buffer:
        buffer.add_episode({"x": [4]})
    assert run("merge", daily, master, "--append").status == 0
    with dr.open(master, "r") as ours, dr.open(daily, "r") as theirs:
        assert ours.episodes[0]["x"].tolist() == [1, 2, 3] and len(ours.episodes) == 2
        assert ours.episodes[1]["x"].tolist() == list(theirs.episodes)[-1]["x"].tolist()


@pytest.mark.parametrize("options", [[], ["--fields", "obs,action,reward"]])
def test_a_master_that_has_gained_labels_and_constants_still_takes_new_takes(
    run, rig, master, options
):
    with dr.open(master) as buffer:
        buffer.add_field("subtask", dr.Field((), str, mutable=True), fill="")
        buffer.add_field("day", dr.Field((), int), fill=2)
        buffer.update([0], subtask="grasp")
    record(rig, 20)
    for _ in range(2):
        assert run("merge", rig, master, "--append", *options).status == 0
    with dr.open(master, "r") as buffer:
        steps = buffer.get(buffer.ids())
    assert steps["subtask"].tolist() == ["grasp"] + [""] * 17 and (steps["day"] == 2).all()
    assert firsts(master) == [0, 10, 20]
