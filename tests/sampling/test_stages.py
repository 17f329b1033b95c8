"""A draw is chosen, read and delivered: what each stage costs, holds and counts."""

import gc
import sys
import threading
import time

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.view import store_of
from tests.support import episode, python

WINDOWS = {
    "plain": {},
    "n_step": {"n_step": 3},
    "stack": {"stack": 4},
    "offsets": {"offsets": {"obs": [-1, 0], "action": range(16)}},
    "all": {"n_step": 3, "stack": 4, "offsets": {"action": [0, 1]}, "fields": ["obs", "action"]},
}


def python_calls(work):
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        work()
    finally:
        sys.setprofile(None)
    return calls[1:]


@pytest.mark.parametrize("sampler", [dr.Uniform(), dr.Prioritized()], ids=str)
@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("mode", "ar")
def test_a_warm_sample_makes_at_most_25_python_calls(path, sampler, compression, mode):
    schema = {"obs": dr.Field((2,), "float32", compression=compression)}
    with dr.open(path, sampler=sampler, schema=schema) as buffer:
        buffer.extend(episode(0, 70_000), priority=2.0)
    buffer = dr.open(path, mode, flush_every=None)
    for options in WINDOWS.values():
        for _ in range(8):
            buffer.sample(4096, **options)
        counts = [python_calls(lambda: buffer.sample(256, **options)) for _ in range(3)]  # noqa: B023
        assert len(min(counts, key=len)) <= 25


def ahead_of(buffer, count):
    """Wait until the prefetching thread has reserved this many batches."""
    deadline = time.monotonic() + 30
    while len(store_of(buffer).undelivered) < count and time.monotonic() < deadline:
        time.sleep(0.001)


@pytest.mark.parametrize("source", [lambda b: b, lambda b: b.view(), lambda b: dr.mix([b, b])])
def test_a_prefetched_batch_counts_when_it_is_delivered(path, source):
    buffer = dr.open(path, max_uses=1)
    buffer.extend({"x": np.arange(100)})
    batches = source(buffer).batches(10)
    taken = next(batches)["x"].tolist()
    ahead_of(buffer, 2)
    assert (len(buffer), buffer.stats()["sampled"]) == (90, 10)
    batches.close()
    assert sorted(taken + buffer.sample(90)["x"].tolist()) == list(range(100))


def test_no_other_draw_takes_the_steps_that_wait_to_be_delivered(path):
    buffer = dr.open(path, max_uses=1)
    buffer.extend({"x": np.arange(100)})
    batches = buffer.batches(10)
    taken = next(batches)["x"].tolist()
    ahead_of(buffer, 2)
    taken += buffer.sample(70)["x"].tolist()
    taken += [x for _ in range(2) for x in next(batches)["x"].tolist()]
    assert sorted(taken) == list(range(100))


def test_closing_the_batches_goes_back_to_the_last_that_was_taken(tmp_path):
    one, other = (dr.open(tmp_path / name, seed=0, max_uses=9) for name in "ab")
    for buffer in (one, other):
        buffer.extend({"x": np.arange(100)})
    batches = one.batches(10)
    assert next(batches).ids.tolist() == other.sample(10).ids.tolist()
    ahead_of(one, 2)
    batches.close()
    assert one.sample(10).ids.tolist() == other.sample(10).ids.tolist()


def test_a_batch_whose_steps_have_been_evicted_is_still_delivered(path):
    buffer = dr.open(path, capacity=50, max_uses=9)
    buffer.extend({"x": np.arange(50)})
    next(batches := buffer.batches(10))
    ahead_of(buffer, 2)
    buffer.extend({"x": np.arange(50, 100)})
    batch = next(batches)
    assert batch["x"].tolist() == batch.ids.tolist() and batch.ids.max() < 50


def test_batches_that_are_collected_in_the_middle_of_a_call_leave_it_alone(path):
    def collect_at(call):
        calls = iter(range(call, -(10**6), -1))
        return lambda frame, event, _: event == "call" and next(calls) == 0 and gc.collect(0)

    buffer = dr.open(path, flush_every=None)
    buffer.add(x=0)
    gc.disable()
    try:
        for call in range(30):
            cycle = [buffer.batches(1)]
            cycle.append(cycle)
            next(cycle[0])
            del cycle
            buffer.add(x=call + 1)
            sys.setprofile(collect_at(call))
            assert len(buffer) == call + 2
    finally:
        sys.setprofile(None)
        gc.enable()
    assert buffer.get(buffer.ids())["x"].tolist() == list(range(31))


def test_batches_that_wait_to_be_delivered_do_not_hold_up_both_adds_and_draws(path):
    buffer = dr.open(path, limit=dr.RateLimit(1, 0, 10, timeout=2))
    buffer.extend({"x": np.arange(40)})
    next(batches := buffer.batches(30, prefetch=1))
    ahead_of(buffer, 1)
    for x in range(20):
        buffer.add(x=x)
    assert buffer.sample(1).size == 1 and next(batches).size == 30


def test_a_mutable_reward_is_summed_beside_compressed_fields(path):
    schema = {
        "x": dr.Field((), "i8", compression="zstd"),
        "reward": dr.Field((), "f4", mutable=True),
    }
    with dr.open(path, schema=schema) as buffer:
        buffer.extend({"x": np.arange(100), "reward": np.arange(100, dtype="f4")})
    with dr.open(path) as buffer:
        for _ in range(20):
            batch = buffer.get([5, 50], n_step=2, gamma=0.5)
            assert batch["reward"].tolist() == [5 + 6 / 2, 50 + 51 / 2]


def test_another_reader_may_begin_while_the_maps_of_all_are_counted(path):
    def read_another(frame, event, _):
        if event == "call" and "weakref" in frame.f_code.co_filename:
            others.append(dr.open(path, "r"))
            others[-1].get([0])

    with dr.open(path) as buffer:
        buffer.extend({"x": np.arange(10)})
    reader, others = dr.open(path, "r"), []
    sys.setprofile(read_another)
    try:
        assert reader.get([7])["x"].tolist() == [7]
    finally:
        sys.setprofile(None)


def test_connectors_run_on_the_thread_that_takes_the_batch(path):
    buffer, threads = dr.open(path), set()
    buffer.extend({"x": np.arange(50)})
    buffer.use(lambda batch: (threads.add(threading.current_thread()), batch)[1])
    assert next(buffer.batches(10)).size == 10
    assert threads == {threading.current_thread()}


def test_another_thread_can_evict_and_compact_while_a_batch_is_decoded(path, monkeypatch):
    frames = np.random.default_rng(0).integers(0, 4, (256, 128, 128), np.uint8)
    with dr.open(path, compression="blosc") as buffer:
        buffer.extend({"obs": frames})
    buffer, decode = dr.open(path), dr.codecs.blosc.Blosc.decode

    def decode_after_clearing(*arguments):
        if len(cleared) == 0:
            cleared.append(threading.Thread(target=lambda: (buffer.clear(), buffer.compact())))
            cleared[0].start()
            cleared[0].join(30)
        return decode(*arguments)

    cleared = []
    monkeypatch.setattr(dr.codecs.blosc.Blosc, "decode", decode_after_clearing)
    batch = buffer.sample(256)
    assert not cleared[0].is_alive() and len(buffer) == 0
    assert np.array_equal(batch["obs"], frames[batch.ids])


HANDLER_FROM_C = """
import faulthandler, os, signal, sys
import diskreplay as dr
buffer = dr.open(sys.argv[1])
faulthandler.register(signal.SIGINT, sys.stdout)
len(buffer), buffer.add(x=1), buffer.sample(1)
os.kill(os.getpid(), signal.SIGINT)
"""


def test_a_signal_handler_that_was_set_from_c_stays(path):
    assert "most recent call first" in python(HANDLER_FROM_C, path)
