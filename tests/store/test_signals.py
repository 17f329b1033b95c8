"""Ctrl-C, and handlers for pre-emption, in the middle of calls."""

import os
import random
import signal
import sys
import threading
from contextlib import contextmanager, suppress

import pytest

import diskreplay as dr
from diskreplay import health
from diskreplay.index.index import Index
from diskreplay.kernels import signals
from tests.stores import SCHEMA, add_rounds, assert_windows_are_right, ticks_in
from tools.crash_loop.workload import STREAMS, values

pytestmark = pytest.mark.usefixtures("tiny")


@contextmanager
def handling(number, handler):
    usual = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, usual)


@contextmanager
def signal_after(calls, number):
    """Send a signal as the library's nth call returns, which is where Python runs handlers."""

    def watch(frame, event, argument):
        nonlocal calls
        if event in ("return", "c_return") and "diskreplay" in frame.f_code.co_filename:
            calls -= 1
            if calls == 0:
                signal.raise_signal(number)

    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)


def train(buffer):
    for first in range(4, 10, 2):
        add_rounds(buffer, first, 2)
        buffer.update_priorities(buffer.sample(4, n_step=2).ids, 2.0)
        buffer.checkpoint("latest") if first == 6 else buffer.flush()
    buffer.delete(buffer.ids()[::2])
    buffer.compact()


def opened(path, **options):
    options = {"capacity": 20, "sampler": dr.Prioritized(), "flush_every": None} | options
    buffer = dr.open(path, schema=SCHEMA, **options)
    add_rounds(buffer, 0, 4)
    return buffer


def assert_is_sound(path):
    assert health.verify(path).ok
    with dr.open(path, "r") as reader:
        ticks = ticks_in(reader)
        assert_windows_are_right(reader)
    assert all(step_id == tick for step_id, tick in ticks.items())
    return ticks


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # A file just opened
def test_ctrl_c_anywhere_leaves_a_buffer_that_closes_with_all_that_it_holds(tmp_path):
    with opened(tmp_path / "warm-up") as buffer:  # So that no import is interrupted.
        train(buffer)
    interrupted = 0
    with handling(signal.SIGINT, signal.default_int_handler):
        for calls in random.Random(0).sample(range(1, 5000), 40):
            with opened(tmp_path / str(calls)) as buffer:
                try:
                    with signal_after(calls, signal.SIGINT):
                        train(buffer)
                except KeyboardInterrupt:
                    interrupted += 1
                held = ticks_in(buffer)
            assert assert_is_sound(tmp_path / str(calls)) == held
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert interrupted > 30


def test_ctrl_c_anywhere_in_single_adds_shifts_no_step(tmp_path):
    columns = values(range(0, 8 * STREAMS, STREAMS))
    del columns["note"]
    steps = [{name: column[at] for name, column in columns.items()} for at in range(8)]
    with handling(signal.SIGINT, signal.default_int_handler):
        for calls in range(1, 80, 2):
            with dr.open(tmp_path / str(calls), flush_every=None) as buffer:
                buffer.add(steps[0])
                with suppress(KeyboardInterrupt), signal_after(calls, signal.SIGINT):
                    for step in steps[1:]:
                        buffer.add(step)
                ticks = buffer.get(buffer.ids())["tick"].tolist()
                assert ticks == columns["tick"][: len(ticks)].tolist()


def test_a_handler_may_checkpoint_and_close_whenever_it_runs(tmp_path):
    def save_and_exit(number, frame):
        buffer.checkpoint("pre-empted")
        held.update(ticks_in(buffer))
        buffer.close()
        raise SystemExit

    with handling(signal.SIGTERM, save_and_exit):
        for calls in random.Random(1).sample(range(1, 2500), 20):
            buffer, held = opened(tmp_path / str(calls), flush_every=0.01), {}
            with pytest.raises(SystemExit), signal_after(calls, signal.SIGTERM):
                train(buffer)
            assert assert_is_sound(tmp_path / str(calls)) == held


def test_a_second_ctrl_c_gets_through_and_the_torn_state_is_never_committed(path, monkeypatch):
    buffer, note_change = opened(path), Index._note_change
    buffer.flush()

    def hang(index):
        for _ in range(2):
            os.kill(os.getpid(), signal.SIGINT)
            threading.Event().wait(0.02)
        note_change(index)

    monkeypatch.setattr(signals, "PATIENCE", 0.01)
    monkeypatch.setattr(Index, "_note_change", hang)
    with handling(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        add_rounds(buffer, 4, 1)
    monkeypatch.setattr(Index, "_note_change", note_change)
    with pytest.raises(dr.Error, match="reopen the store"):
        buffer.close()
    assert list(assert_is_sound(path)) == list(range(12))
