"""The replay ratio stays in its band, and whoever waits can be woken."""

import signal
import time
from contextlib import suppress

import numpy as np
import pytest

import diskreplay as dr
from tests.server.support import in_thread, until
from tests.support import episode


def lead(buffer, limit):
    counts = buffer._store().counters()
    return limit.samples_per_insert * (counts["added"] - limit.min_size) - counts["sampled"]


def test_a_call_waits_only_while_its_side_is_slack_ahead(path):
    limit = dr.RateLimit(samples_per_insert=4, min_size=10, slack=20, timeout=0)
    with dr.open(path, limit=limit) as buf:
        for count in range(15):
            if count < 10:
                with pytest.raises(dr.NotEnoughData, match=f"{10 - count} steps short of min_size"):
                    buf.sample(1)
            buf.add(action=count)
        for call in (buf.add, buf.extend, buf.add_batch, buf.add_episode, buf.add_rollout):
            with pytest.raises(TimeoutError, match="adds are ahead") as caught:
                call({"action": [[0]]})
        assert isinstance(caught.value, dr.Error) and len(buf) == 15
        buf.sample_sequences(13, 3)
        buf.view(last=5).sample(100)  # From 19 ahead, it may overshoot.
        for draw in (buf.sample, buf.sample_episodes, dr.mix([buf]).sample):
            with pytest.raises(dr.NotEnoughData, match="draws are 119 steps ahead"):
                draw(1)
        assert len(buf.get(buf.ids()).ids) == 15
    with dr.open(path, limit=limit) as buf:  # The counts are stored.
        buf.extend({"action": np.arange(24)})
        with pytest.raises(dr.NotEnoughData, match="23 steps ahead"):
            buf.sample(1)


@pytest.mark.parametrize("is_served", [False, True])
@pytest.mark.parametrize("actor_pause,learner_pause", [(0, 0.002), (0.001, 0), (0, 0)])
def test_the_ratio_stays_in_its_band(path, address, is_served, actor_pause, learner_pause):
    limit = dr.RateLimit(samples_per_insert=8, min_size=50, slack=100, timeout=60)

    def act(out, stream):
        with suppress(dr.UsageError, dr.StorageError):
            while True:
                out.add(action=0, stream=stream)
                time.sleep(actor_pause)

    with dr.open(path, limit=limit) as buf, buf.serve(address):
        outs = [dr.connect(address, timeout=0.3) if is_served else buf for _ in range(2)]
        actors, leads = [in_thread(act, out, stream) for stream, out in enumerate(outs)], []
        for _ in range(150):
            buf.sample_sequences(8, 4)
            leads.append(lead(buf, limit))
            time.sleep(learner_pause)
    assert min(leads) > -100 - 32 and max(leads) < 100 + 8
    assert [actor.result(10) for actor in actors] == [None, None]


@pytest.mark.parametrize("options", [{}, {"max_uses": 1}])
def test_adds_go_on_while_a_draw_needs_more_than_the_band_allows(path, options):
    with dr.open(path, limit=dr.RateLimit(10, 2, 5, timeout=30), **options) as buf:
        drawn = in_thread(buf.sample_sequences, 1, 40)
        for count in range(40):
            buf.add(action=count)
        assert drawn.result(30)["action"].tolist() == [list(range(40))]


def test_a_full_queue_makes_an_actor_wait_and_its_timeout_loses_nothing(path, address):
    with dr.open(path, limit=dr.RateLimit(1, 0, 10, timeout=0.3)) as buf, buf.serve(address):
        out, sent = dr.connect(address), 0
        with pytest.raises(TimeoutError, match="adds are ahead"):
            while True:
                out.add(action=sent)
                sent += 1
        assert len(buf) == 10 and sent < 100
        buf.sample(100)
        until(lambda: len(buf) == sent)
        assert buf.episodes[0]["action"].tolist() == list(range(sent))


def test_close_wakes_every_waiter(tmp_path, address):
    empty, full = (dr.open(tmp_path / n, limit=dr.RateLimit(1, 1, 1)) for n in ("empty", "full"))
    full.extend(episode(0, 5))
    full.serve(address)
    out = dr.connect(address, timeout=0.5)
    out.extend(episode(0, 5))
    waiters = [in_thread(empty.sample, 1), in_thread(next, empty.batches(1))]
    waiters += [in_thread(dr.mix([empty]).sample, 1), in_thread(full.extend, episode(5, 1))]
    flushing = in_thread(out.flush)
    time.sleep(0.8)
    assert not any(each.done() for each in [*waiters, flushing])
    empty.close(), full.close()
    assert all("closed" in str(each.exception(10)) for each in waiters)
    assert isinstance(flushing.exception(10), dr.StorageError)


def test_ctrl_c_wakes_a_draw_an_add_and_an_actor(path, address):
    def interrupted(call, *arguments):
        signal.setitimer(signal.ITIMER_REAL, 0.15)
        with pytest.raises(KeyboardInterrupt):
            call(*arguments)

    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with dr.open(path, limit=dr.RateLimit(1, 1, 1)) as buf, buf.serve(address):
            interrupted(buf.sample, 1)
            buf.extend(episode(0, 5))
            interrupted(buf.extend, episode(5, 1))
            with dr.connect(address) as out:
                out.extend(episode(10, 5))
                interrupted(out.flush)
                buf.sample(5)
            assert len(buf) == 10
    finally:
        signal.signal(signal.SIGALRM, before)


def test_a_connector_cannot_deadlock_its_own_call(path):
    with dr.open(path, limit=dr.RateLimit(1, 5, 1)) as buf:
        buf.use(lambda batch: buf.sample(1), on="add")
        with pytest.raises(dr.NotEnoughData, match="cannot wait"):
            buf.add(action=0)


def test_limits_that_cannot_work_are_refused(path):
    for arguments, name in [
        ((0, 1, 1), "samples_per"),
        ((1, -1, 1), "min_size"),
        ((1, 1, 0), "slack"),
    ]:
        with pytest.raises(dr.UsageError, match=name):
            dr.RateLimit(*arguments)
    dr.open(path, capacity=5).close()
    for options, cause in [({}, "never reached"), ({"mode": "r"}, "mode='r'")]:
        with pytest.raises(dr.UsageError, match=cause):
            dr.open(path, limit=dr.RateLimit(1, 6, 1), **options)
    dr.open(path).close()
