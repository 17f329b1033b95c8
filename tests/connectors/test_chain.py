"""When connectors run, what they are shown, and what happens when one fails."""

import numpy as np
import pytest

import diskreplay as dr
from tests.support import episode, fingerprint


class Witness:
    """Notes each episode that it is shown."""

    def __init__(self):
        self.seen, self.fails = [], False

    def __call__(self, batch):
        return batch

    def bind(self, reader):
        self.reader = reader

    def observe(self, shown):
        if self.fails:
            raise RuntimeError("broken")
        self.seen.append(shown)


def shift_reward(by, times=1):
    def connector(batch):
        batch["reward"] = batch["reward"] * times + by
        return batch

    return connector


def steps_of(steps):
    return [dict(zip(steps, row, strict=True)) for row in zip(*steps.values(), strict=True)]


def one_by_one(buf, steps):
    for step in steps_of(steps):
        buf.add(step)


def as_one_stream_of_a_batch(buf, steps):
    for step in steps_of(steps):
        buf.add_batch({name: np.array([value]) for name, value in step.items()})


WRITES = {
    "add": one_by_one,
    "extend": lambda buf, steps: buf.extend(steps),
    "add_batch": as_one_stream_of_a_batch,
    "add_episode": lambda buf, steps: buf.add_episode(steps),
}
DRAWS = {
    "sample": lambda buf: buf.sample(4),
    "sequences": lambda buf: buf.sample_sequences(4, 2),
    "groups": lambda buf: buf.sample_groups(2, by="action"),
    "episodes": lambda buf: buf.sample_episodes(2)[1],
    "batches": lambda buf: next(buf.batches(4, prefetch=0)),
    "prefetched": lambda buf: next(buf.batches(4)),
    "view": lambda buf: buf.view(last=3).sample(4),
}


@pytest.mark.parametrize("draw", DRAWS)
def test_connectors_run_in_order_on_every_draw_and_never_on_get(path, draw):
    with dr.open(path) as buf:
        buf.extend(episode(0, 6))
        buf.use(shift_reward(1))
        buf.use(shift_reward(0, times=10))
        batch = DRAWS[draw](buf)
        assert np.array_equal(batch["reward"], (batch["action"] + 1) * 10)
        for stored in (buf.get(buf.ids()), next(iter(buf.episodes))):
            assert stored["reward"].tolist() == list(range(6))


def test_connectors_run_after_windowing_and_new_fields_keep_the_draws_attributes(path):
    with dr.open(path, sampler=dr.Prioritized()) as buf:
        buf.extend(episode(0, 6))
        buf.use(lambda batch: {"half": batch["reward"] / 2})
        batch = buf.sample(8, n_step=2, gamma=0.5)
        stored = buf.get(batch.ids, n_step=2, gamma=0.5)
    assert list(batch) == ["half"] and np.array_equal(batch["half"] * 2, stored["reward"])
    assert np.array_equal(batch.discounts, stored.discounts) and batch.weights.shape == (8,)


@pytest.mark.parametrize("write", WRITES)
def test_on_add_the_output_is_stored_and_the_input_is_untouched(path, write):
    def in_place(batch):
        assert batch.arriving
        batch["reward"] += 100
        return {**batch, "odd": batch["action"] % 2 == 1}

    steps = episode(0, 4)
    with dr.open(path) as buf:
        buf.use(in_place, on="add")
        WRITES[write](buf, steps)
    with dr.open(path, "r") as buf:
        stored = buf.get(buf.ids())
    assert stored["reward"].tolist() == [100, 101, 102, 103]
    assert stored["odd"].tolist() == [False, True] * 2
    assert steps["reward"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("write", WRITES)
def test_each_ended_episode_is_observed_once_as_it_is_stored(path, tiny, write):
    with dr.open(path) as buf:
        witness = buf.use(Witness())
        buf.use(shift_reward(0.5), on="add")
        for start, ending in enumerate(["terminated", "cut", "truncated", "cut"]):
            WRITES[write](buf, episode(100 * start, 20, ending))
        buf.end_episode()
        assert [shown.ended for shown in witness.seen] == ["terminated", "cut", "truncated", "cut"]
        for shown, stored in zip(witness.seen, buf.episodes, strict=True):
            np.testing.assert_equal(dict(shown), dict(stored))
            assert shown.id == stored.id and np.array_equal(shown.ids, stored.ids)


def test_a_bound_reader_sees_stored_steps_and_uses_none_up(path):
    with dr.open(path, max_uses=1, seed=0) as buf:
        reader = buf.use(Witness()).reader
        buf.use(shift_reward(100))
        buf.extend(episode(0, 6))
        assert reader.sample(50)["reward"].max() == 5
        assert len(reader) == len(buf) == 6 and buf.stats()["sampled"] == 0


def test_a_connectors_own_draws_do_not_move_the_buffers(tmp_path):
    drawn = []
    for extra in (0, 3):
        with dr.open(tmp_path / str(extra), seed=0) as buf:
            reader = buf.use(Witness()).reader
            buf.extend(episode(0, 50))
            for _ in range(extra):
                reader.sample(5)
            drawn.append(buf.sample(20)["action"].tolist())
    assert drawn[0] == drawn[1]


def fail(batch):
    raise RuntimeError("broken")


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize(
    ("connector", "error", "message"),
    [
        (fail, RuntimeError, "broken"),
        (lambda batch: None, dr.UsageError, "returned NoneType"),
        (lambda batch: {k: v.repeat(2, axis=0) for k, v in batch.items()}, dr.UsageError, "turned"),
        (lambda batch: {**batch, "extra": batch["reward"]}, dr.SchemaError, "extra"),
    ],
)
def test_a_failure_on_add_leaves_the_store_as_it_was(path, write, connector, error, message):
    with dr.open(path, flush_every=None) as buf:
        buf.extend(episode(0, 3, "open"))
        buf.use(connector, on="add")
        buf.flush()
        before = fingerprint(path)
        with pytest.raises(error, match=message):
            WRITES[write](buf, episode(50, 3))
        buf.flush()
        assert fingerprint(path) == before
        assert [(each.size, each.ended) for each in buf.episodes] == [(3, "open")]


@pytest.mark.parametrize("write", WRITES)
def test_a_failure_in_observe_refuses_the_call_which_can_be_made_again(path, write):
    with dr.open(path) as buf:
        witness = buf.use(Witness())
        buf.extend(episode(0, 3, "open"))
        witness.fails = True
        for call in (lambda: WRITES[write](buf, episode(3, 1)), buf.end_episode):
            with pytest.raises(RuntimeError, match="broken"):
                call()
        assert [(each.size, each.ended) for each in buf.episodes] == [(3, "open")]
        witness.fails = False
        WRITES[write](buf, episode(3, 1))
        assert np.concatenate([shown["action"] for shown in witness.seen]).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("sampler", [dr.Uniform(), dr.Prioritized(beta_steps=5), dr.Epochs()])
@pytest.mark.parametrize("draw", ["sample", "sequences", "groups", "episodes"])
def test_a_draw_whose_connector_fails_never_happened(tmp_path, sampler, draw):
    outcomes = []
    for failures in ([], [fail]):
        with dr.open(tmp_path / str(len(failures)), sampler=sampler, max_uses=1, seed=0) as buf:
            for start in range(0, 60, 6):
                buf.extend(episode(start, 6), priority=start + 1)
            buf.use(lambda batch, left=failures: left.pop()(batch) if left else batch)
            if failures:
                with pytest.raises(RuntimeError, match="broken"):
                    DRAWS[draw](buf)
            batch = DRAWS[draw](buf)
            outcomes.append((batch["action"], batch.weights, len(buf), buf.stats()["sampled"]))
    np.testing.assert_equal(*outcomes)


def test_annotate_fills_a_new_field_or_changes_nothing(path):
    def to_go(each):
        return np.cumsum(each["reward"][::-1])[::-1]

    with dr.open(path) as buf:
        buf.extend(episode(1, 3))
        buf.extend(episode(10, 2))
        buf.annotate("to_go", to_go)
        with pytest.raises(RuntimeError, match="broken"):
            buf.annotate("to_go", lambda each: fail(each) if each.size == 2 else np.zeros(3))
    with dr.open(path, "r") as buf:
        assert buf.get(buf.ids())["to_go"].tolist() == [6, 5, 3, 21, 11]


@pytest.mark.parametrize(
    ("mode", "arguments", "message"),
    [
        ("a", (Witness,), "callable object"),
        ("a", (fail, "get"), "on must be"),
        ("a", (fail, "sample", 3), "name"),
        ("r", (fail, "add"), "only reads"),
    ],
)
def test_use_refuses_what_cannot_work(path, mode, arguments, message):
    dr.open(path).close()
    with dr.open(path, mode) as buf, pytest.raises(dr.UsageError, match=message):
        buf.use(*arguments)
