"""Tagging, finding and trimming episodes."""

import pickle

import numpy as np
import pytest

import diskreplay as dr
from diskreplay import health
from tests.curation.conftest import everything, take


def test_metadata_merges_is_committed_and_is_undone_by_a_rewind(buffer, path):
    buffer.update_metadata({"robot": "g1", "fps": np.int64(30)})
    buffer.checkpoint("before")
    reader = dr.open(path, "r")
    buffer.update_metadata({"fps": None, "joints": ["a"], "never": None})
    buffer.update_episodes([1, 3], {"success": True, "take": None})
    buffer.metadata["joints"].append("not stored")
    assert reader.metadata == {"robot": "g1", "fps": 30}
    assert reader.refresh()
    assert reader.metadata == buffer.view(last=1).metadata == {"robot": "g1", "joints": ["a"]}
    assert [reader.episodes[n].metadata for n in (0, 1)] == [{"take": 0}, {"success": True}]
    buffer.close()
    with dr.open(path, checkpoint="before") as rewound:
        assert (rewound.metadata["fps"], rewound.episodes[1].metadata) == (30, {"take": 1})


def test_an_open_episode_keeps_its_tags_as_it_grows(path):
    with dr.open(path) as buffer:
        buffer.add(x=0, terminated=False)
        buffer.update_episodes(0, {"note": "slow"})
        buffer.add(x=1, terminated=True)
        assert buffer.episodes[0].metadata == {"note": "slow"}


def test_metadata_for_a_take_with_no_steps_warns_of_what_it_replaces(buffer):
    with pytest.warns(UserWarning, match=r"episode 4 had.*'take': 4"):
        buffer.end_episode(metadata={"take": 5})
    assert buffer.episodes[4].metadata == {"take": 5}


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda b: b.update_episodes([1, 99], {"a": 1}), "no episode 99"),
        (lambda b: b.update_episodes([1], {"a": {1, 2}}), "must be JSON"),
        (lambda b: b.update_episodes([1], ["a"]), "dict with text keys"),
        (lambda b: b.update_metadata({1: 2}), "dict with text keys"),
        (lambda b: b.trim(99), "no episode 99"),
        (lambda b: b.trim(2, 3, -2), "none of the 5 steps"),
        (lambda b: b.trim(2, 0.5), "whole number"),
        (lambda b: b.episodes.find("success"), "not a condition"),
        (lambda b: b.episodes.find("take==1"), 'with one "="'),
        (lambda b: b.episodes.find("take=>1"), 'with ">="'),
        (lambda b: b.view(where="take=< .5"), 'with "<="'),
        (lambda b: b.view(steps="tick<>1"), 'with "!="'),
        (lambda b: b.view(where={"take": 1}), "not a condition"),
    ],
)
def test_a_bad_call_names_its_cause_and_changes_nothing(buffer, edit, cause):
    before = repr(buffer.episodes.table())
    with pytest.raises(dr.Error, match=cause):
        edit(buffer)
    assert (repr(buffer.episodes.table()), buffer.metadata) == (before, {})


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("success=true", [1]),
        ("success=True", [1]),
        ("success = TRUE", [1]),
        ("success!=true", [3]),
        ("length>12", [1, 3]),
        ("length>=12", [1, 3, 4]),
        (["length<=12", "return>0"], [2, 4]),
        ("return=93", [3]),
        ("ended=terminated", [0, 1, 2, 3, 4]),
        ("stream=0", [0, 1, 2, 3]),  # The last one's metadata has that key.
        ("stream=left", [4]),
        ("task~bottle", [0, 2, 4]),
        ("task=open the door", [1, 3]),
        ("task<p", [1, 3]),
        ("tick>=300", [3, 4]),
        ("obs/count=200", [2]),
        ("labels~slow", [3]),
        ("labels~2", [3]),
        ("code=007", [1]),
        ("code=7", [3]),
        ('code="7"', [3]),
        ("note=a=b<c", [1]),
        ("note>3", []),
        ("take=__import__('os').getpid()", []),
        ([], [0, 1, 2, 3, 4]),
    ],
)
def test_conditions(buffer, where, expected):
    buffer.update_episodes(1, {"success": True, "code": "007", "note": "a=b<c"})
    buffer.update_episodes(3, {"success": False, "labels": ["slow", 2], "code": "7"})
    buffer.update_episodes(4, {"stream": "left"})
    assert buffer.episodes.find(where).tolist() == expected
    assert buffer.view(where=where).episodes.ids().tolist() == expected
    assert buffer.view(episodes=[1, 2]).episodes.find(where).tolist() == sorted(
        {1, 2} & {*expected}
    )


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("gain>.25", [0, 1, 2]),
        ("gain=.5", [0]),
        ("gain!=.5", [1, 2]),
        ("gain<+2.", [0]),
        ("gain>=1_000", [1, 2]),
        ("gain<inf", [0, 1]),
        ("gain>1e6", [2]),  # Which is too large for a float16.
        ("gain=1e6", []),
        ("take=007", [1]),
        ("name=007", [0]),
        ("name>007", [1, 2]),
        ("name=<pad>", [2]),
    ],
)
def test_a_number_need_not_be_spelt_as_in_json(path, condition, expected):
    with dr.open(path) as buffer:
        gain, name = np.array([0.5, 1000, np.inf], np.float16), ["007", "7", "<pad>"]
        buffer.extend({"gain": gain, "take": [6, 7, 8], "name": name, "terminated": [True] * 3})
        assert buffer.episodes.find(condition).tolist() == expected
        assert buffer.view(steps=condition).ids().tolist() == expected


def test_a_float32_equals_its_short_spelling(path):
    with dr.open(path) as buffer:
        buffer.add(gain=np.float32(0.1))
        assert buffer.episodes.find(["gain=0.1", "gain<=0.1"]).tolist() == [0]


def test_a_key_that_no_episode_has_warns_and_lists_the_others(buffer):
    with pytest.warns(UserWarning, match="'sucess'; the keys are .*length.*take, task"):
        assert not len(buffer.episodes.find("sucess=true"))


@pytest.mark.parametrize("follows", [False, True])
@pytest.mark.filterwarnings("ignore:no episode has the key")
def test_a_view_follows_new_steps_tags_trims_and_eviction(path, tiny, follows):
    chance, tags = np.random.default_rng(0), {}
    with dr.open(path, capacity=150, flush_every=None) as buffer:
        source = dr.open(path, "r") if follows else buffer
        wheres = {
            "good=true": lambda episode: tags.get(episode.id),
            "length>6": lambda episode: episode.size > 6,
            "return>3": lambda episode: episode["reward"].sum() > 3,
            "reward=1": lambda episode: episode["reward"][0] == 1,
            "ended=open": lambda episode: episode.ended == "open",
        }
        views = {where: source.view(where=where) for where in wheres}
        for _ in range(120):
            count, action = chance.integers(1, 6), chance.random()
            steps = {
                "reward": chance.integers(0, 2, count),
                "terminated": chance.random(count) < 0.1,
            }
            buffer.extend(steps, stream=int(chance.integers(2)))
            chosen = int(chance.choice(buffer.episodes.ids()))
            if action < 0.3:
                tags[chosen] = bool(chance.random() < 0.7)
                buffer.update_episodes(chosen, {"good": tags[chosen]})
            elif action < 0.4 and buffer.episodes[chosen].size > 2:
                buffer.trim(chosen, 1, -1)
            buffer.flush()
            source.refresh()
            episodes = list(buffer.episodes)
            for where, test in wheres.items():
                expected = sorted(i for each in episodes if test(each) for i in each.ids.tolist())
                assert views[where].ids().tolist() == expected, where
        copy = pickle.loads(pickle.dumps(views["good=true"]))
        assert copy.ids().tolist() == views["good=true"].ids().tolist()


def test_a_filtered_view_keeps_its_samplers_proportions(path):
    with dr.open(path, sampler=dr.Prioritized(alpha=1, eps=0), seed=0) as buffer:
        ids = buffer.extend({"x": np.arange(6000), "terminated": np.arange(6000) % 2 == 1})
        buffer.update_priorities(ids, 1 + ids % 4)
        buffer.update_episodes([10, 1501, 2999], {"rare": True})
        drawn = buffer.view(where="rare=true").sample(20_000).ids
    members = np.array([20, 21, 3002, 3003, 5998, 5999])
    shares = (drawn[:, None] == members).mean(axis=0)
    np.testing.assert_allclose(shares, (1 + members % 4) / 17, atol=0.012)


def test_sets_of_stores_are_searched_and_filtered(tmp_path):
    for number in range(2):
        with dr.open(tmp_path / str(number)) as buffer:
            for each in range(3):
                buffer.add_episode(take(3 * number + each, 4), metadata={"good": each == number})
    with dr.open_many(tmp_path) as many:
        for source in many, dr.mix([dr.open(url, "r") for url in many.urls]):
            found = [source.episodes[each] for each in source.episodes.find("good=true")]
            assert [episode["tick"][0] for episode in found] == [0, 400]
            assert set(source.view(where="good=true").sample(200)["tick"] // 100) == {0, 4}


@pytest.mark.parametrize("episode_id", [1, 4], ids=["sealed", "in the tail"])
@pytest.mark.parametrize(("start", "stop"), [(2, -3), (3, None), (0, 4), (-5, 99), (None, None)])
def test_a_trimmed_episode_is_a_whole_one(buffer, path, episode_id, start, stop):
    old = buffer.episodes[episode_id]
    ticks = old["tick"][start:stop]
    buffer.trim(episode_id, start, stop)
    for compacts in False, True:
        buffer.compact() if compacts else None
        with dr.open(path, "r", seed=0) as reader:
            episode = reader.episodes[episode_id]
            assert np.array_equal(episode.ids, old.ids[start:stop])
            assert episode.ended == ("terminated" if ticks[-1] == old["tick"][-1] else "cut")
            assert np.array_equal(episode["next_obs/count"], ticks + 1)
            batch = reader.get(episode.ids, offsets={"tick": [-2, 3]})
            assert np.array_equal(
                batch["tick"], (ticks[:, None] + [-2, 3]).clip(ticks[0], ticks[-1])
            )
            assert episode_id in [each.id for each in reader.sample_episodes(60)]
    assert health.verify(path).ok


def test_trimming_the_head_leaves_an_episode_open_and_trimming_its_end_cuts_it(path):
    with dr.open(path) as buffer:
        buffer.extend({"obs": np.arange(6), "next_obs": np.arange(1, 7)})
        buffer.trim(0, 2)
        buffer.add(obs=6, next_obs=7)
        buffer.trim(0, 0, -1)
        buffer.add(obs=7, next_obs=8)
        found = [(episode["obs"].tolist(), episode.ended) for episode in buffer.episodes]
        assert found == [([2, 3, 4, 5], "cut"), ([7], "open")]


def test_a_trim_mends_lost_ends_but_never_joins_steps_across_a_gap(buffer):
    ids = buffer.episodes[1].ids
    buffer.delete(ids[[0, 10, -1]])
    buffer.trim(1)
    assert 1 not in [each.id for each in buffer.sample_episodes(60)]
    assert len(buffer.get(ids[[1, -2]], n_step=3, stack=3).ids) == 2
    with pytest.raises(KeyError):
        buffer.get(ids[9:10], n_step=3)
    assert len(everything(buffer).ids) == 77
