import json
import math
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

import diskreplay as dr
from tests.backends.steps import actions, fill
from tests.support import ROOT, episode, python

WRITER = """if True:
    import sys, diskreplay as dr
    from tests.support import episode
    buffer = dr.open(sys.argv[1], storage_options={"endpoint_url": sys.argv[2]}, flush_every=None)
    buffer.extend(episode(0, 5))
    buffer.flush()
    buffer.extend(episode(100, 5))
    print("ready", flush=True)
    input()
    for call in buffer.flush, buffer.compact, buffer.close:
        try:
            call()
        except dr.LockedError as error:
            print(error)
"""

DELETION = "delete(?!.*#renewal)"


@pytest.fixture
def short_lease(monkeypatch):
    monkeypatch.setenv("DISKREPLAY_LEASE_SECONDS", "1")


@contextmanager
def writer_process(bucket):
    command = [sys.executable, "-c", WRITER, bucket.url, bucket.server.endpoint]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            yield process
        finally:
            process.kill()


def take_over(bucket):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DISKREPLAY_LEASE_SECONDS", "60")
        for _ in range(600):
            with suppress(dr.LockedError):
                return bucket.open_elsewhere()
            time.sleep(0.1)
    raise AssertionError("the lease never ran out")


def newest_term(bucket):
    terms = [key for key in bucket.server.objects(bucket.url) if key.startswith("_log/lease/")]
    return f"{bucket.url}/{max(terms)}"


def test_a_second_writer_is_refused_until_the_first_closes(each_bucket):
    with each_bucket.open():
        before = each_bucket.objects()
        with pytest.raises(dr.LockedError, match=f"process {os.getpid()} on"):
            each_bucket.open_elsewhere()
        assert each_bucket.objects() == before
    each_bucket.open_elsewhere().close()


def test_of_writers_that_start_together_one_wins(real_bucket):
    def attempt(_):
        with suppress(dr.LockedError):
            return real_bucket.open()

    real_bucket.proxy.latency = 0.01
    with ThreadPoolExecutor(4) as pool:
        (winner,) = [buffer for buffer in pool.map(attempt, range(4)) if buffer is not None]
    winner.extend(episode(0, 5))
    winner.close()
    assert actions(real_bucket.open("r")) == list(range(5))


def test_an_idle_writer_renews_its_lease_and_outlasts_an_outage(bucket, short_lease):
    proxy = bucket.proxy
    with bucket.open() as buffer:
        outage = proxy.inject(403, times=math.inf)
        assert outage.reached.wait(60)
        time.sleep(1)
        proxy.heal()
        assert proxy.inject("hold", "PUT", "_log/lease/", skip=3).reached.wait(60)
        proxy.heal()
        buffer.extend(episode(0, 5))
    assert actions(bucket.open("r")) == list(range(5))
    assert len(bucket.server.objects(bucket.url)) <= len(bucket.objects()) + 2


@pytest.mark.slow
def test_a_writer_killed_on_this_machine_frees_the_store_at_once(bucket, monkeypatch):
    monkeypatch.setenv("DISKREPLAY_LEASE_SECONDS", "3600")
    with writer_process(bucket) as process:
        with pytest.raises(dr.LockedError, match=f"process {process.pid} on"):
            bucket.open()
        process.kill()
    with bucket.open() as buffer:
        assert actions(buffer) == list(range(5))


@pytest.mark.slow
def test_a_lease_from_another_machine_runs_by_the_servers_clock(each_bucket):
    fill(each_bucket)
    url = newest_term(each_bucket)
    term = {"token": "theirs", "process": ["node-7", 2**22 + 1, "elsewhere", "1"], "seconds": 600}
    each_bucket.server.write(url, json.dumps(term | {"time": 0}).encode())
    with pytest.raises(dr.LockedError, match=r"on node-7.*runs out in \d+ s"):
        each_bucket.open()
    each_bucket.server.write(url, json.dumps(term | {"time": 1e12, "seconds": 0.01}).encode())
    take_over(each_bucket).close()


@pytest.mark.slow
@pytest.mark.parametrize("content", [b"", b"[1]", b'{"process": "abcd"}'])
def test_a_damaged_lease_locks_nobody_out_and_commits_stop_its_holder(bucket, content):
    first = bucket.open()
    first.extend(episode(100, 5))
    bucket.server.write(newest_term(bucket), content)
    with bucket.open_elsewhere() as second:
        second.extend(episode(0, 5))
        with pytest.raises(dr.LockedError, match="taken over"):
            first.close()
    assert actions(bucket.open("r")) == list(range(5))


@pytest.mark.slow
def test_a_stopped_process_that_wakes_after_a_takeover_changes_nothing(real_bucket, short_lease):
    with writer_process(real_bucket) as process:
        process.send_signal(signal.SIGSTOP)
        with take_over(real_bucket) as successor:
            successor.extend(episode(5, 5))
            successor.compact()  # Frees the commit number that the sleeper will want.
            before = real_bucket.objects()
            process.send_signal(signal.SIGCONT)
            assert process.communicate("\n")[0].count("another writer has taken over") == 3
            assert real_bucket.objects() == before
            successor.extend(episode(10, 5))
    assert actions(real_bucket.open("r")) == list(range(15))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "path"),
    [("PUT", "_log/commits/"), ("PUT", "/obs/c"), ("PUT", "_log/head"), ("POST", DELETION)],
)
def test_a_writer_cut_off_in_a_request_harms_no_step_when_it_lands(
    real_bucket, short_lease, tiny, method, path
):
    bucket, proxy = real_bucket, real_bucket.proxy
    sleeper = bucket.open(capacity=20, config={"read_timeout": 120})
    sleeper.extend(episode(0, 20))
    sleeper.flush()

    def go_on():
        with sleeper:
            sleeper.extend(episode(20, 20))
            sleeper.flush()

    with ThreadPoolExecutor(1) as pool:
        try:
            stuck = proxy.inject("hold", method, path, times=math.inf)
            going = pool.submit(go_on)
            assert stuck.reached.wait(60)
            proxy.inject("hold", times=math.inf)
            with take_over(bucket) as successor:
                assert actions(successor) in (list(range(20)), list(range(20, 40)))
                successor.extend(episode(500, 20))
                successor.compact()
            before = bucket.objects()
        finally:
            proxy.heal()
        with pytest.raises(dr.LockedError, match="taken over"):
            going.result()
    after = bucket.objects()
    # A request on its way cannot be recalled. Neither of these objects holds a step.
    in_flight = {"_log/head": {"_log/head"}, DELETION: {"_index/live/zarr.json"}}.get(path, set())
    assert {key for key in before if after.get(key) != before[key]} <= in_flight
    with bucket.open_elsewhere(cache_dir=bucket.cache_dir / "cold") as buffer:
        assert actions(buffer) == list(range(500, 520))
    assert "_index/live/zarr.json" in bucket.objects()


@pytest.mark.parametrize("seconds", ["0", "soon", "nan", "1e9"])
def test_a_bad_lease_setting_is_refused(monkeypatch, seconds):
    monkeypatch.setenv("DISKREPLAY_LEASE_SECONDS", seconds)
    with pytest.raises(dr.UsageError, match="DISKREPLAY_LEASE_SECONDS"):
        dr.open("memory://unused")


def test_the_next_writer_discards_the_parts_that_a_killed_one_left(bucket):
    code = """if True:
        import os, sys, diskreplay as dr
        buffer = dr.open(sys.argv[1], storage_options={"endpoint_url": sys.argv[2]})
        os._exit(0)
    """
    python(code, bucket.url, bucket.server.endpoint)
    client, (name, root) = bucket.server.client, bucket.url.split("/")[2:]
    for key in f"{root}/frame/c.0.0", f"{root}-other/frame/c.0.0":
        client.create_multipart_upload(Bucket=name, Key=key)
    bucket.open().close()
    left = client.list_multipart_uploads(Bucket=name, Prefix=root)["Uploads"]
    assert [upload["Key"] for upload in left] == [f"{root}-other/frame/c.0.0"]
