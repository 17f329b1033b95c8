"""The bonuses of several curiosities add up. Each scores an unseen observation with its `coeff`."""

import pytest

import diskreplay as dr
from diskreplay.connectors import CountCuriosity

BETWEEN = {
    "nothing": lambda batch: batch,
    "a dict": lambda batch: dict(batch),
    "a new batch": lambda batch: dr.Batch(batch),
}


def use_two(buf, on="sample", between=BETWEEN["nothing"]):
    buf.use(CountCuriosity(1), on)
    buf.use(between, on)
    buf.use(CountCuriosity(10), on, name="second")


def scores(batch):
    return set(batch["reward"].flat), set(batch["intrinsic_reward"].flat)


@pytest.mark.parametrize("between", BETWEEN)
@pytest.mark.parametrize("stored", [{}, {"intrinsic_reward": 500.0}])
def test_on_sample_both_count_and_a_stored_bonus_does_not(path, between, stored):
    with dr.open(path) as buf:
        buf.add(obs=0, reward=100, **stored)
        use_two(buf, between=BETWEEN[between])
        for batch in (buf.sample(3), buf.sample_sequences(3, 1), *buf.sample_episodes(2)):
            assert scores(batch) == ({111}, {11})


@pytest.mark.parametrize("between", BETWEEN)
def test_on_add_both_are_stored_and_adding_a_scored_batch_doubles_nothing(path, between):
    with dr.open(path) as buf:
        use_two(buf, "add", BETWEEN[between])
        buf.add(obs=0, reward=100)
        buf.extend(CountCuriosity(0)(buf.get(buf.ids())))
        assert len(buf) == 2 and scores(buf.get(buf.ids())) == ({100}, {11})


def test_a_mixs_curiosity_adds_to_its_sources(tmp_path):
    with dr.open(tmp_path / "a") as a, dr.open(tmp_path / "b") as b:
        for source in (a, b):
            source.add(obs=0, reward=100, intrinsic_reward=500.0)
            source.use(CountCuriosity(1))
        mixed = dr.mix([a, b], [1, 1])
        mixed.use(CountCuriosity(10))
        assert scores(mixed.sample(4)) == ({111}, {11})


def test_called_by_hand_two_add_up_and_one_does_not_add_to_itself():
    one, other = CountCuriosity(1), CountCuriosity(10)
    assert other(one({"obs": [0]}))["intrinsic_reward"].tolist() == [11]
    assert one(one({"obs": [0]}))["intrinsic_reward"].tolist() == [1]
