"""What a large store keeps between draws gives the draws of a store that has just been opened."""

import numpy as np
import pytest

import diskreplay as dr
from tests.support import disk_use

pytestmark = pytest.mark.usefixtures("tiny")

SCHEMA = {"label": dr.Field((), "int64", mutable=True)}


def add(buffer, random, count):
    """Rounds of three streams. A step's `t` is its id, and few episodes are long."""
    for _ in range(count):
        t = int(buffer.stats()["added"]) + np.arange(3)
        steps = {"t": t, "group": t // 5 % 40, "label": t % 3, "terminated": random.random(3) < 0.3}
        buffer.add_batch(steps, priority=random.uniform(0.5, 2, 3), autoreset="disabled")


def change(buffer, random):
    some = random.choice(buffer.ids(), 4)
    [
        lambda: add(buffer, random, 3),
        lambda: add(buffer, random, 1),
        lambda: buffer.delete(some),
        lambda: buffer.update_priorities(some, random.uniform(0, 1e4, 4)),
        lambda: buffer.update(some, label=7),
    ][random.integers(5)]()


def draws(source):
    calls = (
        lambda: source.sample_sequences(6, 9),
        lambda: source.sample(6, offsets={"t": [-2, 2]}),
        lambda: source.sample_groups(2, "group", size=2),
        lambda: source.sample_groups(2, "label", size=3),
        lambda: source.sample_episodes(3)[-1],
    )
    found = [len(source), len(source.episodes)]
    for call in calls:
        try:
            found.append(call().ids.tolist())
        except dr.NotEnoughData as error:
            found.append(str(error))
    return found


@pytest.mark.slow
@pytest.mark.parametrize("sampler", [dr.Uniform(), dr.Prioritized()], ids=["uniform", "priority"])
@pytest.mark.parametrize("kind", ["writer", "follower"])
def test_draws_do_not_depend_on_what_was_kept_from_earlier_ones(kind, sampler, path, monkeypatch):
    monkeypatch.setattr("diskreplay.sampling.picker.Picker.TRIAL", 1)
    monkeypatch.setattr("diskreplay.sampling.picker.Picker.HOPELESS", 2)
    random = np.random.default_rng(0)
    with dr.open(path, capacity=240, schema=SCHEMA, sampler=sampler, flush_every=None) as buffer:
        add(buffer, random, 70)
        buffer.flush()
        source = buffer if kind == "writer" else dr.open(path, "r")
        chosen = buffer.episodes.ids()[::-2]
        options = {}, {"last": 100}, {"episodes": chosen}, {"episodes": chosen, "last": 40}
        kept = [source.view(seed=0, **each) for each in options]
        for turn in range(50):
            change(buffer, random)
            buffer.flush()
            source.refresh()
            for view, each in zip(kept, options, strict=True):
                each = each | (
                    {"episodes": np.intersect1d(chosen, buffer.episodes.ids())}
                    if "episodes" in each
                    else {}
                )
                view._draw_state.generator[0] = turn
                fresh = source.view(seed=0, **each)
                fresh._draw_state.generator[0] = turn
                assert draws(view) == draws(fresh)
                assert view.ids().tolist() == fresh.ids().tolist()


@pytest.mark.parametrize("view", [None, {"last": 60}, {"where": "length>2", "last": 90}], ids=str)
def test_a_store_or_a_view_keeps_its_groups_as_steps_come_and_go(view, path):
    random = np.random.default_rng(1)
    with dr.open(path, capacity=150, schema=SCHEMA, flush_every=None, seed=0) as buffer:
        add(buffer, random, 40)
        source = buffer.view(**view) if view else buffer
        for turn in range(150):
            change(buffer, random)
            if turn % 7 == 0:
                buffer.flush()
            ids = source.ids()
            for by, values in (("group", ids // 5 % 40), ("label", buffer.get(ids)["label"])):
                for n in (2, len(set(values))):
                    batch = source.sample_groups(n, by)
                    assert len(set(batch[by][:, 0])) == n
                    for row, value in zip(batch.ids, batch[by][:, 0], strict=True):
                        assert row[row >= 0].tolist() == ids[values == value].tolist()


def shares(values, expected):
    counts = np.array([np.count_nonzero(np.asarray(values) == each) for each in expected])
    assert counts.sum() == len(values)
    return counts / len(values)


def test_groups_and_episodes_are_equally_likely_whatever_their_sizes(path):
    with dr.open(path, seed=0) as buffer:
        for number in range(24):
            buffer.add_episode({"group": [number] * (1 + number % 4 * 3)})
        buffer.delete([2])
        firsts = [buffer.sample_groups(2, "group", size=4)["group"][1, 0] for _ in range(1500)]
        long = [number for number in range(2, 24) if number % 4]
        np.testing.assert_allclose(shares(firsts, long), 1 / 17, atol=0.02)
        drawn = [episode.id for episode in buffer.sample_episodes(2500)]
        np.testing.assert_allclose(shares(drawn, [0, *range(2, 24)]), 1 / 23, atol=0.015)


@pytest.mark.parametrize("opener", [dr.open, dr.open_many])
def test_sequences_keep_their_proportions_when_the_steps_that_start_none_outweigh_them(
    opener, path
):
    t = np.arange(60)
    priorities = np.where(t % 10 < 2, 1e-6 * (1 + t % 10 * 2), 1)
    with dr.open(path, sampler=dr.Prioritized(alpha=1, eps=0)) as buffer:
        buffer.extend({"t": t, "terminated": t % 10 == 9}, priority=priorities)
    with opener(path, seed=0) as source:
        starts = source.sample_sequences(20_000, 9)["t"][:, 0]
    np.testing.assert_allclose(shares(starts, t[t % 10 < 2]), [1 / 24, 3 / 24] * 6, atol=0.008)


@pytest.mark.parametrize("name", ["t", "label"])
def test_expire_removes_exactly_the_stale_steps_call_after_call(name, path):
    random = np.random.default_rng(2)
    with dr.open(path, capacity=200, schema=SCHEMA, flush_every=None) as buffer:
        for turn in range(60):
            add(buffer, random, 4)
            buffer.update(buffer.ids()[-12:], label=turn + random.integers(0, 40, 12))
            buffer.update(random.choice(buffer.ids(), 1), label=0)
            ids, below = buffer.ids(), {"t": turn * 8, "label": turn}[name] - random.integers(9)
            kept = ids[buffer.get(ids)[name] >= below]
            assert buffer.expire(name, below=below) == len(ids) - len(kept)
            assert buffer.ids().tolist() == kept.tolist()


def test_streams_that_were_used_once_are_forgotten_and_the_others_go_on(path):
    with dr.open(path, capacity=6, flush_every=None) as buffer:
        buffer.add(x=-1, stream="open")
        for number in range(300):
            buffer.add_episode({"x": [number] * 2}, stream=f"a stream with a long name, {number}")
        buffer.add(x=-2, stream="open")
        buffer.flush()
        table = dr.open(path, "r").episodes.table()
        assert table["id"].tolist() == [0, 298, 299, 300]
        assert table["stream"][:2].tolist() == ["open", "a stream with a long name, 297"]
        buffer.clear()
        buffer.compact()
    assert disk_use(path / "_log/commits") + disk_use(path / "_log/pages") < 4000


def test_a_stream_that_awaits_its_reset_is_not_forgotten(path):
    with dr.open(path, capacity=2) as buffer:
        for ends in (True, False, False):
            steps = {"x": np.arange(12), "terminated": [ends] * 12}
            added = buffer.add_batch(steps, autoreset="next_step") >= 0
            assert added.tolist() == [buffer.stats()["added"] != 12 or ends] * 12
        assert buffer.stats()["added"] == 24
