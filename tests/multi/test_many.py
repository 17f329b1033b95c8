"""Reading several stores as one."""

import numpy as np
import pytest

import diskreplay as dr
from tests.multi.stores import assert_drawn_in_proportion, fill
from tests.support import episode

ALL = [*range(4), *range(100, 130), *range(200, 209)]


@pytest.fixture
def folder(tmp_path, tiny):
    fill(tmp_path / "a", 0, [4])
    fill(tmp_path / "b", 100, [10, 20])
    fill(tmp_path / "c", 200, [3, 3, 3])
    dr.open(tmp_path / "empty").close()
    return tmp_path


def id_of(many):
    return dict(zip(many.get(many.ids())["action"].tolist(), many.ids().tolist(), strict=True))


def test_ids_are_distinct_and_lead_to_their_steps(folder):
    many = dr.open_many(folder)
    ids = many.ids()
    assert len(many) == len(set(ids.tolist())) == len(ALL)
    order = np.random.default_rng(0).permutation(len(ids))
    batch = many.get(ids[order])
    assert batch["action"].tolist() == np.array(ALL)[order].tolist()
    assert batch.ids.tolist() == ids[order].tolist()
    assert many.locate(ids[5]) == (str(folder / "b"), 1)
    assert many.get([])["obs"].shape == (0, 2)
    assert many.schema == dr.open(folder / "a", "r").schema


@pytest.mark.parametrize("gone", [-1, 99, 77 << 52, 3 << 52])
def test_an_id_of_no_step_is_a_key_error(folder, gone):
    many = dr.open_many(folder)
    for call in (many.get, many.priorities):
        with pytest.raises(KeyError, match=str(gone)):
            call([0, gone])
    assert many.update_priorities([gone, 0], [2.0, 3.0]) == 1
    assert gone not in many.episodes


@pytest.mark.parametrize(
    "window", [{"n_step": 3, "gamma": 0.5}, {"stack": 3}, {"offsets": {"action": [-1, 0, 2]}}]
)
def test_windows_are_those_of_each_store_alone(folder, window):
    many = dr.open_many(folder, seed=0)
    batch = many.sample(40, **window)
    stores = {url: dr.open(url, "r") for url in many.urls}
    for row, step in enumerate(batch.ids):
        url, own = many.locate(step)
        alone = stores[url].get([own], **window)
        for name in alone:
            np.testing.assert_array_equal(batch[name][row], alone[name][0])
        assert batch.discounts[row] == alone.discounts[0]
        assert all((batch.valid[name][row] == alone.valid[name]).all() for name in alone.valid)
        assert many.locate(batch.episode_ids[row]) == (url, alone.episode_ids[0])


def test_every_step_is_equally_likely_whatever_its_store(folder):
    with dr.open(folder / "b") as buffer:
        buffer.delete(buffer.ids()[3:15])
    live = [value for value in ALL if not 103 <= value < 115]
    drawn = dr.open_many(folder, seed=0).sample(20_000)["action"]
    assert_drawn_in_proportion(drawn, dict.fromkeys(live, 1))


@pytest.mark.parametrize("sampler", [dr.Uniform(), dr.Prioritized(), dr.Epochs()])
@pytest.mark.parametrize("n", [1, 3000])
def test_a_store_counts_for_its_eligible_steps_only(folder, sampler, n):
    many = dr.open_many(folder, sampler=sampler, seed=1)
    length, starts = (4, [0, *range(100, 107), *range(110, 127)]) if n > 1 else (19, [110, 111])
    calls = 1 if n > 1 else 300
    drawn = np.concatenate([many.sample_sequences(n, length)["action"] for _ in range(calls)])
    assert (np.diff(drawn) == 1).all()
    assert_drawn_in_proportion(drawn[:, 0], dict.fromkeys(starts, 1))


@pytest.mark.parametrize("normalize", ["buffer", "batch"])
def test_priorities_and_weights_span_the_stores(folder, normalize):
    sampler = dr.Prioritized(alpha=0.5, beta=0.7, eps=0, normalize=normalize)
    many = dr.open_many(folder, sampler=sampler, seed=0)
    raw = np.array([50.0 if value < 100 else value % 7 + 1.0 for value in ALL])
    raw[-1] = 0.25
    assert many.update_priorities(many.ids(), raw) == len(ALL)
    assert many.priorities(many.ids()).tolist() == raw.tolist()
    masses = dict(zip(ALL, raw**0.5, strict=True))
    assert_drawn_in_proportion(many.sample(20_000)["action"], masses)
    batch = many.sample(8)
    drawn = np.array([masses[value] for value in batch["action"]])
    least = 0.5 if normalize == "buffer" else drawn.min()
    np.testing.assert_allclose(batch.weights, (least / drawn) ** 0.7, rtol=1e-6)


def test_a_bad_priority_changes_no_store(folder):
    many = dr.open_many(folder)
    with pytest.raises(dr.UsageError, match="finite"):
        many.update_priorities(many.ids()[[0, -1]], [5.0, np.nan])
    assert set(many.priorities(many.ids())) == {1.0}


@pytest.mark.parametrize("sampler", [dr.Uniform(), dr.Prioritized(), dr.Epochs()])
def test_without_replacement_no_step_comes_twice(folder, sampler):
    many = dr.open_many(folder, sampler=sampler, seed=0)
    for _ in range(5):
        assert len(set(many.sample(30, replace=False).ids.tolist())) == 30
    assert sorted(many.sample(len(ALL), replace=False)["action"]) == ALL
    with pytest.raises(dr.NotEnoughData, match="only 43"):
        many.sample(len(ALL) + 1, replace=False)


def test_a_pass_visits_every_step_once_and_new_stores_join_the_next(folder):
    many = dr.open_many(folder, sampler=dr.Epochs(), seed=0)
    first = many.sample(20)["action"].tolist()
    assert len({value // 100 for value in first}) > 1
    fill(folder / "d", 300, [2])
    fill(folder / "a", 4, [1])
    many.refresh()
    assert sorted(first + many.sample(len(ALL) - 20)["action"].tolist()) == ALL
    assert sorted(many.sample(len(ALL) + 3)["action"]) == sorted([*ALL, 4, 300, 301])


def test_a_refused_draw_leaves_the_random_sequence_alone(folder):
    a, b = dr.open_many(folder, seed=3), dr.open_many(folder, seed=3)
    with pytest.raises(dr.NotEnoughData, match="21 consecutive"):
        a.sample_sequences(4, 21)
    assert a.sample(9).ids.tolist() == b.sample(9).ids.tolist()


def test_padded_sequences_stay_in_their_store(folder):
    batch = dr.open_many(folder, seed=0).sample_sequences(200, 6, pad=True, across_episodes=True)
    expected = batch["action"][:, :1] + np.arange(6)
    assert (batch.mask == np.isin(expected, ALL)).all()
    assert (batch["action"] == expected * batch.mask).all()
    assert (batch.ids[~batch.mask] == -1).all()
    assert set(batch["action"][batch["is_first"]]) == {0, 100, 110, 200, 203, 206}


def test_a_group_gathers_its_members_from_every_store(tmp_path):
    members = {"a": [("x", [1]), ("y", [2, 2])], "b": [("z", [3]), ("x", [4, 4, 4]), ("x", [5])]}
    for name, steps in members.items():
        with dr.open(tmp_path / name, schema={"tokens": dr.Field((None,), "int32")}) as buffer:
            for prompt, tokens in steps:
                buffer.add(prompt=prompt, tokens=tokens)
    many = dr.open_many(tmp_path, seed=0)
    batch = many.sample_groups(3, "prompt")
    rows = {prompts[0]: row for row, prompts in enumerate(batch["prompt"])}
    assert batch["tokens"][rows["x"]].tolist() == [[1, 0, 0], [4, 4, 4], [5, 0, 0]]
    assert batch.lengths["tokens"][rows["y"]].tolist() == [2, 0, 0]
    assert batch["prompt"][rows["z"]].tolist() == ["z", "", ""]
    assert batch.ids[rows["z"]].tolist() == [1 << 52, -1, -1]
    assert batch.weights.tolist() == [1, 1, 1]
    drawn = many.sample_groups(900, "prompt", replace=True)["prompt"][:, 0]
    assert_drawn_in_proportion(drawn, dict.fromkeys("xyz", 1))


def test_nested_fields_come_back_nested(tmp_path):
    for value in (0, 1):
        with dr.open(tmp_path / str(value)) as buffer:
            buffer.add(obs={"pair": (value, value + 0.5)})
    many = dr.open_many(tmp_path)
    pair = many.get(many.ids())["obs"]["pair"]
    assert isinstance(pair, tuple) and pair[1].tolist() == [0.5, 1.5]


def test_episodes_have_distinct_ids_and_are_equally_likely(folder):
    many = dr.open_many(folder, seed=0)
    table, episodes = many.episodes.table(), list(many.episodes)
    assert len(many.episodes) == len(set(table["id"].tolist())) == 6
    assert table["length"].tolist() == [each.size for each in episodes] == [4, 10, 20, 3, 3, 3]
    assert table["store"].tolist() == [str(folder / name) for name in "abbccc"]
    assert table["id"].tolist() == many.episodes.ids().tolist() == [each.id for each in episodes]
    last = many.episodes.get(episodes[-1].id, fields=["action"])
    assert list(last) == ["action"] and last.id in many.episodes
    assert many.get(last.ids)["action"].tolist() == [206, 207, 208]
    drawn = many.sample_episodes(600)
    assert_drawn_in_proportion([each.id for each in drawn], dict.fromkeys(table["id"].tolist(), 1))
    assert {(e.id, e["action"][0]) for e in drawn} == {(e.id, e["action"][0]) for e in episodes}


@pytest.mark.parametrize("sampler", [dr.Uniform(), dr.Prioritized(), dr.Epochs()])
def test_views_narrow_every_call(folder, sampler):
    many = dr.open_many(folder, sampler=sampler, seed=0)
    newest = many.view(last=4)
    assert_drawn_in_proportion(newest.sample(900)["action"], dict.fromkeys([127, 128, 129, 208], 1))
    with pytest.raises(KeyError):
        newest.get([id_of(many)[3]])
    chosen = many.view(episodes=many.episodes.ids()[[0, 4]])
    assert set(chosen.sample(200)["action"]) == {0, 1, 2, 3, 203, 204, 205}
    assert len(chosen.episodes) == 2 and len(chosen.view(last=2)) == 2
    with pytest.raises(dr.UsageError, match="across_episodes"):
        chosen.sample_sequences(1, 2, across_episodes=True)
    with pytest.raises(dr.UsageError, match="no episode 99"):
        many.view(episodes=[99])


def test_connectors_run_on_the_whole_batch_and_can_read(folder):
    class Compare:
        def bind(self, reader):
            self.reader = reader

        def __call__(self, batch):
            batch["same"] = self.reader.get(batch.ids)["action"] == batch["action"]
            assert "same" not in self.reader.sample(1)
            return batch

    many = dr.open_many(folder, seed=0, refresh_every=0)
    many.use(Compare())
    assert next(many.batches(16))["same"].all() and many.view(last=5).sample(2)["same"].all()
    assert "same" not in many.get(many.ids())
    with pytest.raises(dr.UsageError, match="only reads"):
        many.use(Compare(), on="add")


def test_a_seeded_view_draws_by_its_seed_alone(folder):
    first, second = dr.open_many(folder, seed=1), dr.open_many(folder, seed=2)
    draws = [each.view(seed=s).sample(9).ids.tolist() for s in (5, 6) for each in (first, second)]
    assert draws[0] == draws[1] != draws[2] == draws[3]
    first.view(seed=5).close()
    assert first.sample(1, n_step=2, gamma=0.5).gamma == 0.5


def test_stats_add_up(folder):
    many = dr.open_many(folder)
    many.sample(7)
    stats = many.stats()
    assert [stats[name] for name in ("stores", "steps", "episodes", "sampled")] == [4, 43, 6, 7]
    assert stats["bytes"] == sum(dr.open(url, "r").stats()["bytes"] for url in many.urls)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"obs": np.zeros((2, 3), "f4"), "next_obs": np.zeros((2, 3), "f4")}, "obs"),
        ({"action": np.zeros(2, "i4")}, "action"),
        ({"extra": np.zeros(2)}, "extra"),
    ],
)
def test_stores_whose_schemas_differ_are_refused_by_field(folder, change, named):
    many = dr.open_many(folder, refresh_every=None)
    with dr.open(folder / "odd") as buffer:
        buffer.extend(episode(0, 2) | change)
    for call in (many.refresh, lambda: dr.open_many(folder)):
        with pytest.raises(dr.SchemaError, match=f"field '{named}' .*/a, .*/odd"):
            call()
    assert len(many) == len(ALL)


def test_a_store_that_was_empty_is_checked_when_it_gets_steps(folder):
    many = dr.open_many(folder)
    with dr.open(folder / "empty") as buffer:
        buffer.add(other=1)
    for call in (many.refresh, lambda: many.sample(1)):
        with pytest.raises(dr.SchemaError, match="'obs'"):
            call()


def test_stores_with_different_samplers_need_one_to_be_chosen(folder):
    fill(folder / "d", 300, [2], sampler=dr.Prioritized())
    with pytest.raises(dr.UsageError, match="choose one with sampler="):
        dr.open_many(folder)
    assert dr.open_many(folder / "d").sampler == dr.Prioritized()
    assert len(dr.open_many(folder, sampler=dr.Uniform())) == len(ALL) + 2


@pytest.mark.parametrize(
    "option",
    [{"capacity": 5}, {"mode": "a"}, {"sampler": "uniform"}, {"refresh_every": -1}, {"seed": 0.5}],
)
def test_a_bad_option_is_refused_by_name(folder, option):
    with pytest.raises(dr.UsageError, match=next(iter(option))):
        dr.open_many(folder, **option)


def test_a_closed_set_says_so(folder):
    with dr.open_many(folder) as many:
        view = many.view(last=3)
    many.close()
    for call in (many.ids, many.refresh, view.ids):
        with pytest.raises(dr.UsageError, match="closed"):
            call()
