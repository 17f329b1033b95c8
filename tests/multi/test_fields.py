"""Sets of stores that agree only in some fields."""

import pickle

import numpy as np
import pytest

import diskreplay as dr

CHOSEN = ["obs/state", "action", "reward"]


def record(url, start, dtype, **more):
    values = np.arange(start, start + 7) / 3
    obs = {"state": values.astype(dtype), **{name: np.zeros((7, n)) for name, n in more.items()}}
    with dr.open(url) as buffer:
        steps = {"obs": obs, "action": np.arange(start, start + 6), "reward": np.ones(6)}
        buffer.add_episode(steps, metadata={"start": start})
    return url


def state_of(actions):
    return np.where(actions < 100, (actions / 3).astype(np.float32), actions / 3)


@pytest.fixture
def days(tmp_path):
    return record(tmp_path / "d/0", 0, "f4", wrist=2), record(tmp_path / "d/1", 100, "f8", top=1)


@pytest.fixture(params=["many", "mix", "nested"])
def both(request, days):
    if request.param == "many":
        return dr.open_many(days, fields=CHOSEN)
    first, second = (dr.open(day, "r") for day in days)
    if request.param == "nested":
        first, second = dr.mix([first], fields=["obs", *CHOSEN]), dr.open_many(days[1])
    return dr.mix([first, second], fields=CHOSEN)


def test_metadata_is_merged_and_what_is_disputed_goes_to_the_episodes(days):
    for url, metadata in zip(
        days, [{"fps": 30, "arms": [1]}, {"fps": 50, "lab": "b"}], strict=True
    ):
        with dr.open(url) as buffer:
            buffer.update_metadata(metadata)
    with dr.open_many(days, fields=CHOSEN) as many, dr.open(days[1]) as writer:
        mixed = dr.mix([writer, many], fields=CHOSEN)
        mixed.metadata["arms"].append(2)
        assert many.metadata == many.view(last=1).metadata == {"arms": [1], "lab": "b"}
        assert mixed.metadata == mixed.view(last=2).metadata == many.metadata
        table = many.episodes.table()
        rates = [30 if store == str(days[0]) else 50 for store in table["store"]]
        assert [each["fps"] for each in table["metadata"]] == rates
        assert [each.metadata["fps"] for each in many.episodes] == rates
        assert many.episodes.find("fps=50").tolist() == table["id"][np.equal(rates, 50)].tolist()
        writer.update_metadata({"lab": None})
        many.refresh()
        assert many.metadata == {"arms": [1]}


def test_names_and_offsets_may_come_from_iterators(days):
    with dr.open(days[0]) as buffer:
        mixed = dr.mix([buffer, buffer])
        batches = mixed.batches(4, fields=iter(["action"]), offsets={"action": iter([0, 1])})
        assert [next(batches)["action"].shape for _ in range(3)] == [(4, 2)] * 3
        batches.close()
        assert list(mixed.sample_sequences(4, 2, fields=iter(["reward"]))) == ["reward"]
        assert list(mixed.sample_groups(2, "action", fields=iter(["reward"]))) == ["reward"]
        assert list(mixed.statistics(np.array(["action", "reward"]))) == ["action", "reward"]
        buffer.add_episode(buffer.episodes[0])
        twice = {"fill": lambda episode: 2 * episode["action"], "fields": iter(["action"])}
        buffer.add_field("twice", dr.Field((), "int64"), **twice)
        assert buffer.get(buffer.ids())["twice"].tolist() == [0, 2, 4, 6, 8, 10] * 2


def test_every_call_gives_the_chosen_fields_at_the_widest_type(both):
    assert {name: field.dtype for name, field in both.schema.items()} == {
        "obs/state": np.float64,
        "action": np.int64,
        "reward": np.float32,
    }
    batches = [
        both.sample(64, n_step=2),
        both.get(both.ids()[:2]),
        both.sample_sequences(8, 3),
        both.view(where="start=0").view(last=4).get(both.ids()[5:6]),
        next(both.batches(8)),
        pickle.loads(pickle.dumps(both)).sample(8),
        *both.sample_episodes(4),
        *both.episodes,
    ]
    for batch in batches:
        assert (set(batch), set(batch["obs"])) == ({"obs", "action", "reward"}, {"state"})
        np.testing.assert_array_equal(batch["obs/state"], state_of(batch["action"]), strict=True)
    assert len({action < 100 for action in batches[0]["action"]}) == 2
    stacked = both.sample(16, stack=2, offsets={"action": [-1, 0]})
    np.testing.assert_array_equal(stacked["obs/state"], state_of(stacked["action"]), strict=True)
    assert both.statistics()["obs/state"]["max"] == 35
    with pytest.raises(dr.UsageError, match="no field 'obs/wrist'"):
        both.sample(1, fields=["obs/wrist"])


@pytest.mark.parametrize("kind", ["many", "mix"])
def test_the_chosen_fields_must_agree(days, tmp_path, kind):
    def opened(urls, fields):
        if kind == "many":
            return dr.open_many(urls, fields=fields)
        return dr.mix([dr.open(url, "r") for url in urls], fields=fields)

    with pytest.raises(dr.SchemaError, match=r"d/1: there is no field 'obs/wrist'"):
        opened(days, "obs/wrist")
    with pytest.raises(dr.SchemaError, match="'obs/wrist' is float64"):
        opened(days, ["obs"])
    with pytest.raises(dr.SchemaError, match="int32"):
        opened([days[0], record(tmp_path / "whole", 0, "i4")], CHOSEN)
    with pytest.raises(dr.UsageError, match="one or more"):
        opened(days, [])


def test_a_wider_store_that_appears_later_widens_the_set(tmp_path):
    record(tmp_path / "0", 0, "f4")
    with dr.open_many(tmp_path, fields=CHOSEN) as many:
        assert many.sample(4)["obs/state"].dtype == np.float32
        record(tmp_path / "1", 100, "f8", top=3)
        many.refresh()
        assert (len(many), many.get(many.ids()[:1])["obs/state"].dtype) == (12, np.float64)
