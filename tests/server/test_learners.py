"""A client samples and updates as the buffer's owner does."""

import gc
import multiprocessing
import time

import numpy as np
import pytest

import diskreplay as dr
from tests.server.support import in_thread, until

SCHEMA = {
    "tokens": dr.Field((None,), "int32"),
    "advantage": dr.Field((), "float32", mutable=True),
}
FORK = multiprocessing.get_context("fork")


def filled(path, count=60, **options):
    buf = dr.open(path, seed=0, schema=SCHEMA, **options)
    for t in range(count):
        obs, next_obs = (
            {"pair": (np.full(3, at, "float16"), at), "image": np.full((40, 40), at, "uint8")}
            for at in (t, t + 1)
        )
        extras = {"tokens": np.arange(t % 5), "task": f"tâche {t}\0", "group": t // 4}
        buf.add(obs=obs, next_obs=next_obs, reward=t / 2, terminated=t % 20 == 19, **extras)
    return buf


def counted(path, count, **options):
    buf = dr.open(path, seed=0, **options)
    buf.extend({"count": np.arange(count)})
    return buf


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, dr.Batch):
        assert_same(vars(ours), vars(theirs))
    elif isinstance(ours, dict):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif isinstance(ours, np.ndarray):
        np.testing.assert_array_equal(ours, theirs, strict=True)
        assert ours.flags.writeable and ours.flags.aligned
    else:
        assert ours == theirs


CALLS = [
    lambda b: b.sample(5),
    lambda b: b.sample(np.int32(200), n_step=3, gamma=np.float32(0.5), stack=2, beta=1),
    lambda b: b.sample(4, offsets={"reward": range(-1, 3)}, fields=iter(["reward", "obs/pair"])),
    lambda b: b.sample(4, replace=False, fields={"task"}),
    lambda b: b.sample_sequences(3, 4, burn_in=2, pad=True, across_episodes=True),
    lambda b: b.sample_sequences(n=3, length=4),
    lambda b: b.sample_groups(2, by="group", size=3),
    lambda b: b.sample_groups(2, "group", order="oldest").packed("tokens"),
    lambda b: b.update_priorities(np.array([1, 2, 900]), [9.0, 30, 1]),
    lambda b: b.update_priorities(np.arange(20)[::2], np.float32(4)),
    lambda b: b.update((each for each in (3, 4, 900)), advantage=np.array([1.5, 2.5, 0])),
    lambda b: b.get([[3, 4, -1]]),
    lambda b: b.get(np.int64(7), n_step=2),
    lambda b: b.get([]),
    lambda b: next(b.batches(3, prefetch=0, length=2)),
    len,
    lambda b: b.stats()["sampled"],
]
MISTAKES = [
    lambda b: b.sample(0),
    lambda b: b.sample(True),
    lambda b: b.sample(1.0),
    lambda b: b.sample(1, colour="red"),
    lambda b: b.sample(1, fields="nothing"),
    lambda b: b.sample(500, replace=False),
    lambda b: b.sample_sequences(1, 100),
    lambda b: b.sample_groups(1, "obs"),
    lambda b: b.get([900]),
    lambda b: b.get(np.int8([1])),
    lambda b: b.update_priorities(np.int8([1]), [1.0]),
    lambda b: b.update_priorities([1.5], [1.0]),
    lambda b: b.update_priorities([1], [np.nan]),
    lambda b: b.update([1], reward=1),
    lambda b: b.batches(1, colour="red"),
    lambda b: b.batches(1, prefetch=-1),
    lambda b: next(b.batches(1, length=100)),
]


@pytest.mark.parametrize("sampler", [dr.Uniform(), dr.Prioritized(), dr.Epochs()], ids=repr)
def test_results_are_those_of_a_twin_buffer(tmp_path, address, sampler):
    twin, buf = (filled(tmp_path / name, sampler=sampler) for name in "ab")
    calls = CALLS if sampler == dr.Prioritized() else CALLS[:1] + CALLS[2:]
    with twin, buf, buf.serve(address), dr.connect(address) as remote:
        for call in calls * 2:
            assert_same(call(remote), call(twin))


def test_errors_are_those_of_the_buffer(path, address):
    with filled(path, 130) as buf, buf.serve(address), dr.connect(address) as remote:
        remote.sample(1)
        for call in MISTAKES:
            with pytest.raises((dr.Error, KeyError, TypeError)) as expected:
                call(buf)
            with pytest.raises(expected.type) as found:
                call(remote)
            assert (found.type, str(found.value)) == (expected.type, str(expected.value))
        with pytest.raises(dr.UsageError, match="cannot send"):
            remote.get(object())
        assert remote.stats()["sampled"] == 1


def test_a_client_draws_what_it_has_just_added(path, address):
    with dr.open(path, max_uses=1) as buf, buf.serve(address), dr.connect(address) as remote:
        assert remote and len(remote) == 0
        for count in range(30):
            remote.add(count=count)
            assert remote.sample(1)["count"].tolist() == [count]
        remote.add(other=1)
        with pytest.raises(dr.SchemaError, match="other"):
            len(remote)
    assert remote
    with pytest.raises(dr.UsageError, match="closed"):
        remote.sample(1)


class Unlucky(ValueError):
    pass


def test_connectors_run_on_each_batch_when_it_is_taken(path, address):
    calls = []

    def number(batch):
        if batch.size == 13:
            raise Unlucky("thirteen")
        calls.append(batch.size)
        batch["turn"] = np.full(batch.size, len(calls))
        return batch

    with counted(path, 50) as buf, buf.serve(address), dr.connect(address) as remote:
        buf.use(number)
        batches = remote.batches(2, prefetch=3)
        turns = [each["turn"][0] for each in (next(batches), remote.sample(3), next(batches))]
        assert turns == [1, 2, 3] and calls == [2, 3, 2]
        with pytest.raises(ValueError, match="Unlucky: thirteen"):
            remote.sample(13)
        assert buf.stats()["sampled"] == 7


@pytest.mark.parametrize("options", [{"max_uses": 1}, {"sampler": dr.Epochs()}], ids=repr)
def test_closing_batches_loses_no_step(path, address, options):
    with counted(path, 120, **options) as buf, buf.serve(address), dr.connect(address) as remote:
        seen = []
        while len(seen) < 120:
            batches = remote.batches(4, prefetch=2 if len(seen) < 100 else 0)
            seen += [*next(batches)["count"], *next(batches)["count"]]
            assert buf.stats()["sampled"] == len(seen)
            batches.close()
        assert sorted(seen) == list(range(120))


def test_a_checkpoint_resumes_from_the_last_batch_that_a_client_took(path, address):
    with counted(path, 1000) as buf, buf.serve(address), dr.connect(address) as remote:
        batches = remote.batches(8, prefetch=3)
        next(batches)
        time.sleep(0.1)  # It reads ahead meanwhile.
        buf.checkpoint("here")
        following = [next(batches).ids.tolist() for _ in range(5)]
    with dr.open(path, checkpoint="here") as buf:
        assert [buf.sample(8).ids.tolist() for _ in range(5)] == following


def test_an_oversized_draw_is_refused_before_it_is_made(path, address):
    with filled(path) as buf, buf.serve(address), dr.connect(address) as remote:
        remote.sample(np.int64(1))
        for call in (
            lambda: remote.sample(np.int64(10**12)),
            lambda: remote.sample(10**6),
            lambda: remote.sample(1000, stack=10**5),
            lambda: remote.sample(1000, offsets={"obs/image": range(10**4)}),
            lambda: remote.sample_sequences(10**4, 10**4, pad=True),
            lambda: remote.sample_groups(10**9, "group", replace=True),
            lambda: remote.get(np.zeros(10**6, int)),
            lambda: remote.batches(10**9),
        ):
            with pytest.raises(dr.UsageError, match="fewer steps or fields"):
                call()
        assert remote.sample(10**6, fields="reward").size == 10**6


def test_the_ids_of_a_large_batch_do_not_keep_its_pictures_alive(path, address):
    with filled(path) as buf, buf.serve(address), dr.connect(address) as remote:
        batch = remote.sample(500)
        assert batch.ids.base is None and batch["reward"].base is None
        assert (batch["obs/image"] == batch.ids[:, None, None]).all()


def test_a_client_that_waits_for_the_limit_holds_up_no_other_call(path, address):
    limit = dr.RateLimit(samples_per_insert=1, min_size=10, slack=4)
    with dr.open(path, limit=limit) as buf, buf.serve(address), dr.connect(address) as remote:
        waiting = in_thread(remote.sample, 8)
        remote.extend({"count": np.arange(9)})
        assert len(remote) == 9 and not waiting.done()
        remote.add(count=9)
        assert waiting.result(30).size == 8
        waiting = in_thread(remote.sample, 8)
        assert remote.stats()["sampled"] == 8
        remote.close()
        with pytest.raises(dr.UsageError, match="closed"):
            waiting.result(30)


def test_a_client_whose_adds_the_limit_holds_can_still_draw(path, address):
    limit = dr.RateLimit(samples_per_insert=1, min_size=1, slack=2)
    with dr.open(path, limit=limit) as buf, buf.serve(address), dr.connect(address) as remote:
        for _ in range(5):
            for count in range(10):
                remote.add(count=count)
            for _ in range(10):
                remote.sample(1)
        remote.flush()  # The last draw has only just let the last add through.
        assert (len(remote), buf.stats()["sampled"]) == (50, 50)


def test_the_limits_timeout_ends_a_clients_wait(path, address):
    limit = dr.RateLimit(samples_per_insert=1, min_size=10, slack=4, timeout=0.2)
    with dr.open(path, limit=limit) as buf, buf.serve(address), dr.connect(address) as remote:
        for call in (lambda: remote.sample(1), lambda: next(remote.batches(1))):
            with pytest.raises(dr.NotEnoughData, match="10 steps short"):
                call()


def learn(address, rank, turns, results):
    """In turns, each rank gives all the priority to one step, and draws the other's."""
    with dr.connect(address) as remote:
        for turn in range(20):
            if turn % 2 == rank:
                remote.update_priorities(np.arange(20), np.eye(20)[turn])
            turns.wait(30)
            results.put((turn, set(remote.sample(32)["count"].tolist())))
            turns.wait(30)


def test_two_learners_see_each_others_priorities(path, address):
    turns, results = FORK.Barrier(2), FORK.SimpleQueue()
    with counted(path, 20, sampler=dr.Prioritized(alpha=1, eps=1e-12)) as buf, buf.serve(address):
        ranks = [FORK.Process(target=learn, args=(address, r, turns, results)) for r in (0, 1)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(60)
        assert [rank.exitcode for rank in ranks] == [0, 0]
        assert [results.get() for _ in range(40)] == [(at // 2, {at // 2}) for at in range(40)]
        assert buf.stats()["sampled"] == 40 * 32


def test_threads_that_share_a_client_get_each_step_once(path, address):
    with counted(path, 400, max_uses=1) as buf, buf.serve(address), dr.connect(address) as remote:
        threads = [
            in_thread(lambda: [remote.sample(2)["count"] for _ in range(50)]) for _ in "abcd"
        ]
        assert sorted(np.ravel([each.result(60) for each in threads])) == list(range(400))


def test_batches_go_on_across_a_restart_of_the_learner(path, address):
    with counted(path, 50) as buf, buf.serve(address):
        remote = dr.connect(address)
        batches = remote.batches(4)
        next(batches)
    waiting = in_thread(lambda: [next(batches) for _ in range(5)])
    with dr.open(path) as buf, buf.serve(address), remote:
        assert all((batch["count"] == batch.ids).all() for batch in waiting.result(30))
        assert buf.stats()["sampled"] == 24
        batches.close()


def test_a_call_to_an_absent_learner_times_out(path, address):
    with counted(path, 5) as buf, buf.serve(address):
        remote = dr.connect(address, timeout=1)
        assert len(remote) == 5
    with pytest.raises(dr.StorageError, match="could not reach"):
        remote.sample(1)
    with dr.open(path) as buf, buf.serve(address):
        until(lambda: in_thread(len, remote).exception(30) is None)
        remote.close()


@pytest.mark.parametrize("adds", [False, True])
def test_only_a_client_that_added_warns_of_lost_steps_when_it_is_dropped(
    path, adds, caplog, monkeypatch
):
    monkeypatch.setattr("diskreplay.server.client._PARTING_SECONDS", 0.2)
    with counted(path, 10) as buf, buf.serve() as server:
        remote = dr.connect(server.address)
        remote.add(count=10) if adds else None
        remote.sample(4)
    del remote
    gc.collect()
    assert ("may have lost its steps" in caplog.text) == adds
