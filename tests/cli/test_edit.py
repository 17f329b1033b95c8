import numpy as np
import pytest

import diskreplay as dr
from tests.cli.contents import episodes_of
from tests.support import disk_use, episode, fingerprint

EDITS = [
    "delete --episode 5",
    "delete --all",
    "checkpoints --delete kept",
    "checkpoints --rewind kept",
    "checkpoints --create kept",
]


@pytest.fixture
def kept(store):
    """The store, with a checkpoint from before its last episode."""
    with dr.open(store) as buffer:
        buffer.checkpoint("kept", metadata={"updates": 7})
        buffer.add_episode(episode(5000, 9))
    return store


def test_deleting_an_episode_leaves_the_others_and_a_wrong_id_leaves_all(run, store):
    files, before = fingerprint(store), episodes_of(store)
    for wrong in ("14", "5,14"):
        assert run("delete", store, "--episode", wrong, "--yes").refused("no episode 14")
        assert fingerprint(store) == files
    outcome = run("delete", store, "--episode", 5, "--yes")
    assert "deletes 6 of the 91 steps" in outcome.err and outcome.status == 0
    del before[5]
    assert episodes_of(store) == before


def test_steps_ranges_and_listed_episodes_are_deleted(run, store):
    short = run("episodes", store, "--max-length", 3, "--ids").out.strip()
    assert run("delete", store, "--episodes", short, "--ids", "4-7,90", "--yes").status == 0
    with dr.open(store, "r") as buffer:
        assert buffer.ids().tolist() == list(range(8, 90))
    assert run("delete", store, "--all", "--yes").lines == [f"Deleted 82 steps from {store}"]
    assert episodes_of(store) == {}


@pytest.mark.parametrize("edit", EDITS)
def test_destroying_needs_a_yes(run, kept, edit):
    (command, *options), files = edit.split(), fingerprint(kept)
    for answer in (None, lambda: "n", lambda: ""):
        outcome = run(command, kept, *options, answer=answer)
        assert outcome.status == 1 and outcome.err.startswith("This ")
        assert fingerprint(kept) == files
    assert run(command, kept, *options, answer=lambda: "y").status == 0
    assert fingerprint(kept) != files


def test_a_yes_does_not_cover_steps_added_while_it_was_awaited(run, store):
    def add_then_agree():
        with dr.open(store) as buffer:
            buffer.add_episode(episode(5000, 9))
        return "y"

    assert "changed meanwhile" in run("delete", store, "--all", answer=add_then_agree).err
    assert len(episodes_of(store)) == 14


@pytest.mark.parametrize("edit", [*(f"{edit} --yes" for edit in EDITS), "compact"])
def test_edits_create_no_store_and_give_way_to_a_writer(run, kept, edit):
    command, *options = edit.split()
    empty = kept.with_name("empty")
    empty.mkdir()
    for typo in (empty, empty / "store"):
        assert run(command, typo, *options).refused("no diskreplay store")
    assert list(empty.iterdir()) == []
    with dr.open(kept):
        files = fingerprint(kept)
        assert run(command, kept, *options).refused("has a writer")
        assert fingerprint(kept) == files


def test_compacting_frees_space_and_changes_no_step(run, path):
    random = np.random.default_rng(0)
    with dr.open(path) as buffer:
        for _ in range(10):
            buffer.add_episode({"obs": random.integers(256, size=(20, 2048), dtype=np.uint8)})
    run("delete", path, "--episodes", "2-4", "--yes")
    size, before = disk_use(path), episodes_of(path)
    assert run("compact", path).status == 0
    assert size - disk_use(path) > 0.9 * 60 * 2048
    assert episodes_of(path) == before


@pytest.mark.parametrize("evicts", [False, True])
def test_checkpoints_are_listed_rewound_to_and_deleted(run, store, request, evicts):
    def listed(*options):
        entries = run("checkpoints", kept, *options, "--yes", "--json").json
        return [(entry["name"], entry["steps"]) for entry in entries]

    if evicts:
        with dr.open(store) as buffer:
            buffer.resize(1000)
    kept = request.getfixturevalue("kept")
    whole = episodes_of(kept)
    assert run("checkpoints", kept, "--json").json[0]["metadata"] == {"updates": 7}
    assert listed("--rewind", "kept") == [("kept", 91), ("before-rewind", 100)]
    assert list(episodes_of(kept)) == list(range(13))
    assert listed("--create", "new")[-1] == ("new", 91)
    plan = run("checkpoints", kept, "--rewind", "new").err
    assert "This rewinds" in plan and ("replacing the one of 100" in plan) == evicts
    listed("--rewind", "before-rewind")
    assert episodes_of(kept) == whole
    older = [] if evicts else [("before-rewind-1", 100)]
    assert sorted(listed("--delete", "new", "--delete", "kept")) == [("before-rewind", 91), *older]


def test_wrong_names_and_wrong_usage_change_nothing(run, kept):
    files = fingerprint(kept)
    for options in ("--rewind typo", "--delete kept --delete typo"):
        assert run("checkpoints", kept, *options.split(), "--yes").refused("no checkpoint 'typo'")
    assert run("checkpoints", kept, "--create", "").refused("1 to 200")
    for wrong in ("delete", "delete --all --ids 1", "checkpoints --rewind kept --delete kept"):
        command, *options = wrong.split()
        assert run(command, kept, *options, "--yes").status == 2
    assert fingerprint(kept) == files
