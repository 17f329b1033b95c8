"""What a rewind keeps of the state that it leaves, and what it does to those who are reading."""

import warnings

import numpy as np
import pytest

import diskreplay as dr
from tests.support import episode

SCHEMA = {"score": dr.Field((), "int64", mutable=True)}


def start(path, **options):
    with dr.open(path, schema=SCHEMA, sampler=dr.Prioritized(), **options) as buffer:
        buffer.add_episode(episode(0, 10))
        buffer.checkpoint("early")


def rewind(path, then=lambda buffer: None):
    with dr.open(path, checkpoint="early") as buffer:
        then(buffer)
        return list(buffer.checkpoints)


def actions(path, checkpoint):
    with dr.open(path, "r", checkpoint=checkpoint) as buffer:
        return buffer.get(buffer.ids())["action"].tolist()


@pytest.mark.parametrize("options", [{}, {"capacity": 5000}, {"max_uses": 1}], ids=str)
@pytest.mark.parametrize("limits", ["tiny", "real"])
def test_rewinding_again_keeps_what_the_first_rewind_left(path, options, limits, request):
    if limits == "tiny":
        request.getfixturevalue("tiny")
    start(path, **options)
    with dr.open(path) as buffer:
        buffer.add_episode(episode(10, 990))
    rewind(path)
    rewind(path, lambda buffer: buffer.update_priorities(buffer.sample(4).ids, 9))
    rewind(path, lambda buffer: buffer.compact())
    assert rewind(path) == ["early", "before-rewind"]
    assert actions(path, "before-rewind") == list(range(1000))


@pytest.mark.parametrize("options", [{}, {"capacity": 5000}], ids=str)
def test_so_does_rewinding_again_to_before_the_first_step(path, options):
    with dr.open(path, schema=SCHEMA, **options) as buffer:
        buffer.checkpoint("early")
        buffer.add_episode(episode(0, 990))
    assert rewind(path) == rewind(path) == ["early", "before-rewind"]
    assert actions(path, "before-rewind") == list(range(990))


@pytest.mark.parametrize("limit", [{"max_uses": 1}, {"max_bytes": "300kB"}], ids=str)
def test_so_does_rewinding_again_with_a_limit_that_the_checkpoint_lacks(path, limit):
    noise = np.random.default_rng(0).random((4000, 128))
    with dr.open(path, max_bytes="10MB") as buffer:
        buffer.extend({"action": np.arange(3010), "noise": noise[:3010]})
        buffer.checkpoint("early")
        buffer.extend({"action": np.arange(3010, 4000), "noise": noise[3010:]})
    for _ in range(2):
        dr.open(path, checkpoint="early", **limit).close()
    assert actions(path, "before-rewind") == list(range(4000))


def test_a_rewind_that_discards_nothing_makes_the_checkpoint_if_there_is_none(path):
    start(path)
    assert rewind(path) == ["early", "before-rewind"]


EDITS = {
    "add": lambda buffer: buffer.add_episode(episode(50, 1)),
    "delete": lambda buffer: buffer.delete([3]),
    "expire": lambda buffer: buffer.expire("action", below=2),
    "update": lambda buffer: buffer.update([3], score=1),
    "trim": lambda buffer: buffer.trim(0, 1),
    "tag": lambda buffer: buffer.update_episodes([0], {"good": True}),
    "metadata": lambda buffer: buffer.update_metadata({"fps": 30}),
    "rename": lambda buffer: buffer.rename_field("score", "grade"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_no_rewind_destroys_the_steps_or_edits_of_a_dataset(path, edit):
    start(path)
    rewind(path, lambda buffer: buffer.add_episode(episode(10, 5)))
    rewind(path, EDITS[edit])
    assert set(rewind(path)) == {"early", "before-rewind", "before-rewind-1", "before-rewind-2"}
    assert actions(path, "before-rewind-2") == list(range(15))


def test_equal_counts_on_another_branch_are_not_taken_for_the_same_state(path):
    start(path)
    rewind(path, lambda buffer: (buffer.update([1], score=1), buffer.checkpoint("one")))
    rewind(path, lambda buffer: buffer.update([1], score=2))
    dr.open(path, checkpoint="one").close()
    with dr.open(path, "r", checkpoint="before-rewind") as left:
        assert left.get([1])["score"] == [2]


@pytest.mark.parametrize("options", [{"capacity": 99}, {"max_bytes": "1MB"}, {"max_uses": 2}])
def test_a_store_that_evicts_keeps_only_the_newest(path, options):
    start(path, **options)
    for turn in range(6):
        rewind(path, lambda buffer, turn=turn: buffer.add_episode(episode(100 + turn, 1)))
    assert rewind(path) == ["early", "before-rewind"]
    assert actions(path, "before-rewind") == [*range(10), 105]


def test_the_fourth_kept_state_brings_a_warning_with_the_bytes(path):
    start(path)
    with warnings.catch_warnings(action="error"):
        for _ in range(3):
            rewind(path, EDITS["add"])
    with pytest.warns(UserWarning, match=r"4 earlier states.*pin [\d,]+ bytes.*delete_checkpoint"):
        rewind(path)


@pytest.mark.parametrize("kind", ["buffer", "set", "mix"])
def test_a_view_of_an_episode_never_passes_to_another_with_its_id(path, kind):
    start(path)
    with dr.open(path) as buffer:
        buffer.add_episode(episode(10, 5))
    reader = dr.open_many([path]) if kind == "set" else dr.open(path, "r")
    reader = dr.mix([reader]) if kind == "mix" else reader
    first, second = (reader.view(episodes=[each]) for each in reader.episodes.ids())
    rewind(path, lambda buffer: buffer.add_episode(episode(500, 7)))
    reader.refresh()
    assert (len(reader), len(second)) == (17, 0)
    assert first.get(first.ids())["action"].tolist() == list(range(10))
    dr.open(path, checkpoint="before-rewind").close()
    reader.refresh()
    assert second.get(second.ids())["action"].tolist() == list(range(10, 15))


@pytest.mark.parametrize("opening", [lambda p, **o: dr.open(p, "r", **o), dr.open_many])
@pytest.mark.parametrize("fate", ["replaced", "deleted"])
def test_a_reader_is_told_that_its_checkpoint_has_gone(path, tiny, fate, opening):
    with dr.open(path, capacity=40) as buffer:
        buffer.extend({"x": np.arange(40)})
        buffer.compact()
        buffer.checkpoint("latest")
        reader = opening(path, checkpoint="latest")
        buffer.extend({"x": np.arange(100)})
        buffer.checkpoint("latest") if fate == "replaced" else buffer.delete_checkpoint("latest")
    with pytest.raises(dr.UsageError, match=f"has {fate} checkpoint 'latest'.*open it again"):
        reader.sample(64)
