"""Drawing from several sources in fixed shares."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import diskreplay as dr
from tests.multi.stores import assert_drawn_in_proportion, fill
from tests.support import episode


@pytest.fixture
def small(tmp_path):
    with dr.open(fill(tmp_path / "small", 0, [2, 3]), seed=0) as buffer:
        yield buffer


@pytest.fixture
def large(tmp_path):
    fill(tmp_path / "large" / "a", 100, [10])
    fill(tmp_path / "large" / "b", 200, [30])
    return dr.open_many(tmp_path / "large", seed=0)


def test_each_batch_has_the_shares_whatever_the_sizes(small, large):
    mixed = dr.mix([small, large], [3, 1])
    drawn = mixed.sample(8000, n_step=2)["action"]
    assert_drawn_in_proportion(drawn[:6000], dict.fromkeys(range(5), 1))
    assert_drawn_in_proportion(drawn[6000:], dict.fromkeys([*range(100, 110), *range(200, 230)], 1))
    assert (mixed.sample_sequences(4, 2)["action"][:, 0] < 100).tolist() == [1, 1, 1, 0]
    assert [each["action"][0] < 100 for each in mixed.sample_episodes(4)] == [1, 1, 1, 0]


def test_shares_that_do_not_divide_a_batch_even_out(small, large):
    mixed = dr.mix([small, small.view(last=1), large], [0.9, 0, 0.1])
    counts = [(mixed.sample(3)["action"] >= 100).sum() for _ in range(100)]
    assert sum(counts) == 30 and max(counts) == 1


def test_ids_are_distinct_and_lead_back_to_each_source(small, large):
    mixed = dr.mix([small, dr.mix([large])])
    assert len(mixed) == len(set(mixed.ids().tolist())) == 45
    assert len(mixed.episodes) == 4 and mixed.stats()["stores"] == 3
    batch = mixed.sample(10, replace=False)
    assert mixed.get(batch.ids)["action"].tolist() == batch["action"].tolist()
    assert mixed.update_priorities(batch.ids, batch["action"]) == 10
    assert small.priorities(small.ids()).tolist() == [0, 1, 2, 3, 4]
    assert sorted(large.priorities(large.ids()))[-5:] == sorted(batch["action"][5:])
    for each in mixed.sample_episodes(6):
        assert mixed.episodes[each.id].ids.tolist() == each.ids.tolist()


def test_each_source_keeps_its_sampler_and_weights(tmp_path, small):
    with dr.open(tmp_path / "ranked", sampler=dr.Prioritized(1, 1, eps=0), seed=0) as ranked:
        ranked.extend(episode(100, 2), priority=[1, 4])
        batch = dr.mix([small, ranked]).sample(4000)
    assert_drawn_in_proportion(batch["action"][2000:], {100: 1, 101: 4})
    assert batch.weights.tolist() == np.where(batch["action"] == 101, 0.25, 1).tolist()


def test_groups_of_unequal_width_are_padded(tmp_path):
    sources = [dr.open(tmp_path / name) for name in "ab"]
    for source, members in zip(sources, (1, 3), strict=True):
        source.extend({"prompt": ["p"] * members, "score": [1.0] * members})
    batch = dr.mix(sources).sample_groups(2, "prompt")
    assert batch["prompt"].tolist() == [["p", "", ""], ["p"] * 3]
    assert batch["score"].tolist() == batch.mask.tolist() == (batch.ids >= 0).tolist()
    assert batch.mask.sum(axis=1).tolist() == [1, 3]


def test_when_one_source_falls_short_no_other_is_drawn_from(tmp_path, large):
    once, twin = (dr.open(fill(tmp_path / n, 0, [9], max_uses=1, seed=1)) for n in ("x", "y"))
    with pytest.raises(dr.NotEnoughData, match="source 2 "):
        dr.mix([once, large, dr.open(tmp_path / "empty")]).sample(6)
    assert large.stats()["sampled"] == 0
    assert dr.mix([once]).sample(4).ids.tolist() == twin.sample(4).ids.tolist()
    assert len(once) == 5


def test_a_mix_follows_its_sources(tmp_path, small, large):
    mixed = dr.mix([small, small.view(last=1), large], [1, 1, 0])
    small.extend(episode(50, 1))
    assert mixed.sample(2)["action"][1] == 50
    before = mixed.ids()
    values = mixed.get(before)["action"]
    fill(tmp_path / "large" / "c", 300, [2])
    mixed.refresh()
    assert len(mixed) == len(before) + 2
    assert mixed.get(before)["action"].tolist() == values.tolist()


def test_views_keep_the_ids(small, large):
    mixed = dr.mix([small, large])
    newest = mixed.view(last=8)
    assert mixed.get(newest.ids())["action"].tolist() == [1, 2, 3, 4, 109, 227, 228, 229]
    batch = mixed.view(episodes=mixed.episodes.ids()[-1:]).sample(20)
    assert batch["action"].min() >= 200
    assert mixed.get(batch.ids)["action"].tolist() == batch["action"].tolist()


def test_a_seeded_view_repeats_and_gives_each_source_its_own_sequence(small):
    first, second = (dr.mix([small, small]).view(seed=4).sample(40)["action"] for _ in range(2))
    assert first.tolist() == second.tolist() and first[:20].tolist() != first[20:].tolist()


def test_flushing_commits_the_writers(small, large):
    small.extend(episode(50, 1))
    dr.mix([small, large]).flush()
    assert len(dr.open(small.url, "r")) == 6


class Count:
    def bind(self, reader):
        self.reader = reader

    def __call__(self, batch):
        return {**batch, "others": self.reader.sample(batch.size)["reward"]}


def test_connectors_of_the_sources_and_of_the_mix_both_run(small, large):
    mixed = dr.mix([small, large])
    mixed.use(Count())
    copy = pickle.loads(pickle.dumps(mixed))
    assert copy.sample(4)["others"].shape == (4,)
    small.use(lambda batch: {**batch, "reward": batch["reward"] * 0 - 1})
    batch = mixed.sample(4)
    assert (batch["reward"] < 0).tolist() == [1, 1, 0, 0] and batch["others"].min() >= 0
    small.use(lambda batch: {**batch, "bonus": batch["reward"]})
    with pytest.raises(dr.SchemaError, match="'bonus'"):
        mixed.sample(4)


def test_mixes_of_the_same_sources_can_run_side_by_side(small, large):
    def draw(mixed):
        return sum(mixed.sample(2).size for _ in range(100))

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(draw, [dr.mix([small, large]), dr.mix([large, small])])) == [200, 200]


def test_sources_whose_schemas_differ_are_refused_by_field(tmp_path, small):
    with dr.open(tmp_path / "odd") as odd:
        odd.extend(episode(0, 2) | {"action": [0.5, 1.5]})
        with pytest.raises(dr.SchemaError, match=r"'action' is int64.*float64"):
            dr.mix([small, odd])


@pytest.mark.parametrize("shares", [[1], [1, -1], [0, 0], [1, np.nan], [1, np.inf], "ab", 0.5])
def test_bad_shares_are_refused(small, shares):
    with pytest.raises(dr.UsageError, match="share"):
        dr.mix([small, small], shares)


def test_what_is_not_a_list_of_open_stores_is_refused(small):
    for sources in ([], small, "path", [small, "path"]):
        with pytest.raises(dr.UsageError, match="mix takes"):
            dr.mix(sources)


def test_closing_a_mix_leaves_its_sources_open(small):
    with dr.mix([small]) as mixed:
        pass
    with pytest.raises(dr.UsageError, match="closed"):
        mixed.sample(1)
    assert len(small) == 5


def test_shuffled_rows_make_any_slice_a_fair_one(tmp_path):
    with dr.open(tmp_path / "a", seed=0) as first, dr.open(tmp_path / "b", seed=1) as second:
        first.extend(episode(0, 10))
        second.extend(episode(100, 20))

        def shuffled():
            return dr.mix([first.view(seed=1), second.view(seed=2)], [3, 1], shuffle=True)

        both = shuffled()
        batches = [both.sample(8) for _ in range(500)]
        is_second = np.array([batch["action"] >= 100 for batch in batches])
        assert (is_second.sum(axis=1) == 2).all() and np.abs(is_second.mean(0) - 0.25).max() < 0.07
        assert all((both.get(batch.ids)["action"] == batch["action"]).all() for batch in batches)
        assert shuffled().sample(8).ids.tolist() == batches[0].ids.tolist()
        sizes = [each.size for each in both.view(last=120).sample_episodes(80)]
        assert sizes.count(20) == 20 and sizes != sorted(sizes)
