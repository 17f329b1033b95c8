"""A learner's client loses replies, hangs or dies, and the others go on."""

import multiprocessing
import os
import shutil
import signal
import socket
import struct
import time
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import pytest

import diskreplay as dr
from tests.server.support import asked, framed, in_thread, replies, until

FORK = multiprocessing.get_context("fork")
LINE = framed({"line": "0123456789abcdef/0"})


def read_message(stream):
    prefix = stream.read(20)
    return prefix and prefix + stream.read(sum(struct.unpack("<4sQQ", prefix)[1:]))


@contextmanager
def lossy(address):
    """Passes messages on, but cuts a connection in the middle of each new batch."""
    front, lost = f"{address}-lossy", []

    def relay(client):
        with client, socket.socket(socket.AF_UNIX) as server, suppress(OSError):
            server.connect(address)
            with client.makefile("rb") as requests, server.makefile("rb") as answers:
                while request := read_message(requests):
                    server.sendall(request)
                    answer = read_message(answers)
                    if b'"batch"' in answer and answer not in lost:
                        lost.append(answer)
                        client.sendall(answer[: len(answer) // 2])
                        return
                    client.sendall(answer)

    def accept():
        while True:
            in_thread(relay, listener.accept()[0])

    with socket.create_server(front, family=socket.AF_UNIX) as listener:
        in_thread(accept)
        yield front, lost
        listener.shutdown(socket.SHUT_RDWR)


def test_a_draw_whose_reply_is_lost_counts_once(path, address):
    with dr.open(path, max_uses=1) as buf, buf.serve(address), lossy(address) as (front, lost):
        buf.extend({"count": np.arange(60)})
        with dr.connect(front) as remote:
            batches = remote.batches(3)
            seen = [[*remote.sample(3)["count"], *next(batches)["count"]] for _ in range(10)]
        assert len(lost) == 20 and buf.stats()["sampled"] == 60
        assert sorted(np.ravel(seen)) == list(range(60))


def test_a_batch_that_is_lost_while_it_is_read_ahead_counts_once(path, address):
    with dr.open(path) as buf, buf.serve(address), lossy(address) as (front, lost):
        buf.extend({"count": np.arange(1000)})
        with dr.connect(front) as remote:
            batches = remote.batches(5)
            assert all((each := next(batches))["count"].tolist() == [*each.ids] for _ in range(6))
        assert len(lost) >= 6 and buf.stats()["sampled"] == 30


def test_the_next_server_of_a_buffer_repeats_the_last_answer(path, address):
    with dr.open(path) as buf:
        buf.extend({"count": np.arange(1000)})
        answers = []
        for number in (1, 1, 2):
            with buf.serve(address):
                answers.append(replies(address, LINE + asked("sample", 8, number=number)))
        assert answers[0] == answers[1] != answers[2] and buf.stats()["sampled"] == 16


def test_clients_that_stop_reading_or_writing_hold_up_nobody(path, address):
    with ExitStack() as sockets:
        with dr.open(path) as buf, buf.serve(address), dr.connect(address) as remote:
            buf.extend({"obs": np.zeros((10, 10_000))})
            for data in (LINE + asked("sample", 500), LINE[:-3], b""):
                raw = sockets.enter_context(socket.socket(socket.AF_UNIX))
                raw.connect(address)
                raw.sendall(data)
            until(lambda: remote.stats()["sampled"] == 500)
            assert remote.sample(2).size == buf.sample(2).size == 2
        with dr.open(path) as buf:
            assert buf.stats()["sampled"] == 504


@contextmanager
def frozen(work, address):
    """A process that has been stopped, some time after it set an event."""
    is_ready = FORK.Event()
    process = FORK.Process(target=work, args=(address, is_ready))
    process.start()
    try:
        assert is_ready.wait(30)
        time.sleep(0.3)
        os.kill(process.pid, signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        yield process
    finally:
        process.kill()
        process.join()


def wait_for_steps(address, is_ready):
    remote = dr.connect(address)
    is_ready.set()
    remote.sample(10)


def take_a_batch(address, is_ready):
    batches = dr.connect(address).batches(10, prefetch=3)
    next(batches)
    is_ready.set()
    signal.pause()


@pytest.mark.parametrize("is_killed", [False, True])
def test_no_steps_go_to_a_client_that_stopped_while_it_waited(path, address, is_killed):
    limit = dr.RateLimit(samples_per_insert=1, min_size=1, slack=100, timeout=10)
    buf = dr.open(path, max_uses=1, limit=limit)
    with buf, buf.serve(address), frozen(wait_for_steps, address) as process:
        if is_killed:
            process.kill()
        time.sleep(0.3)  # Its last question has been answered by now.
        buf.extend({"count": np.arange(10)})
        time.sleep(0.2)
        assert sorted(buf.sample(10)["count"]) == list(range(10))


def test_a_client_that_hangs_in_batches_keeps_no_steps_from_others(path, address):
    with dr.open(path, max_uses=1) as buf, buf.serve(address):
        buf.extend({"count": np.arange(50)})
        with frozen(take_a_batch, address), dr.connect(address) as remote:
            assert remote.sample(40).size == 40 and len(remote) == 0


def test_a_killed_clients_batches_stop_counting_against_the_limit(path, address):
    limit = dr.RateLimit(samples_per_insert=1, min_size=10, slack=40, timeout=10)
    with dr.open(path, limit=limit) as buf, buf.serve(address):
        buf.extend({"count": np.arange(10)})
        with frozen(take_a_batch, address):
            assert buf.stats()["sampled"] == 10
        assert [buf.sample(10).size for _ in range(3)] == [10] * 3


def test_the_owner_closes_while_a_client_waits_for_the_limit(path, address):
    limit = dr.RateLimit(samples_per_insert=1, min_size=10, slack=4)
    with dr.open(path, limit=limit) as buf, buf.serve(address):
        remote = dr.connect(address)
        waiting = in_thread(remote.sample, 3)
        time.sleep(0.2)
    with dr.open(path, limit=limit) as buf, buf.serve(address), remote:
        assert not waiting.done()
        buf.extend({"count": np.arange(10)})
        assert waiting.result(30).size == 3


def test_after_a_restart_a_draw_follows_the_adds_that_are_sent_again(tmp_path, address):
    with dr.open(tmp_path / "a", flush_every=None) as buf, buf.serve(address):
        buf.add(count=0)
        buf.flush()
        shutil.copytree(tmp_path / "a", tmp_path / "b")  # What a kill would leave.
        remote = dr.connect(address)
        remote.add(count=1)
        assert len(remote) == 2
    with dr.open(tmp_path / "b") as buf, buf.serve(address), remote:
        assert sorted(remote.sample(2, replace=False)["count"]) == [0, 1]


def serve_forever(path, address, is_ready):
    with dr.open(path) as buf, buf.serve(address):
        buf.add(count=0)
        is_ready.set()
        signal.pause()


def test_a_learner_that_hangs_times_out_and_its_late_reply_is_not_mistaken(path, address):
    with frozen(lambda *given: serve_forever(path, *given), address) as learner:
        os.kill(learner.pid, signal.SIGCONT)
        with dr.connect(address, timeout=2) as remote:
            assert len(remote) == 1
            os.kill(learner.pid, signal.SIGSTOP)
            os.waitpid(learner.pid, os.WUNTRACED)
            with pytest.raises(dr.StorageError, match="has not answered"):
                remote.stats()
            os.kill(learner.pid, signal.SIGCONT)
            assert len(remote) == 1
