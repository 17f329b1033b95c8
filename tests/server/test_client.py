"""What an actor adds through a socket is what it would have added itself."""

import errno
import multiprocessing
import os
import pickle
import shutil
import stat
import time
from typing import NamedTuple

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.backends import local
from diskreplay.batch import leaves
from tests.s3 import moto_server  # noqa: F401
from tests.server.support import actions, endings, in_thread, step, until
from tests.support import episode, need, python

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def contents(buffer):
    batch, table = buffer.get(buffer.ids()), buffer.episodes.table()
    values = {path: (array.dtype, array.tolist()) for path, array in leaves(batch)}
    episodes = batch.episode_ids.tolist(), table["ended"].tolist(), table["metadata"].tolist()
    return values, episodes, buffer.priorities(batch.ids).tolist()


def every_call(out):
    for count in range(5):
        out.add(step(count), priority=None if count % 2 else count + 1)
        out.add(**step(100 + count, reward=count), stream="0")
    out.extend(episode(5, 7), priority=np.arange(7))
    out.end_episode("0", metadata={"by": "hand"})
    out.add_episode(episode(200, 4, "truncated"), stream=7, metadata={"n": np.int64(3)})
    out.extend(episode(250, 4, "open"), stream=8)
    out.discard_episode(8)
    pair = [episode(300, 3), episode(400, 3, "open")]
    rollout = {name: np.stack([each[name] for each in pair], 1) for name in pair[0]}
    finals = [None, None, np.array([np.float32([9, 9]), None], object)]
    out.add_rollout(rollout, streams=["a", "b"], autoreset="same_step", final_obs=finals)
    out.add_batch(episode(403, 2, "open"), streams=["b", "c"], mask=[True, False], priority=9.5)


def test_every_call_stores_what_it_does_in_the_learner(tmp_path, address):
    with dr.open(tmp_path / "own") as own, dr.open(tmp_path / "fed") as fed, fed.serve(address):
        every_call(own)
        with dr.connect(address) as out:
            every_call(out)
            out.flush()
            with dr.open(tmp_path / "fed", "r") as reader:
                assert contents(reader) == contents(own)
        assert endings(own)[-1] == "open" and endings(fed) == [*endings(own)[:-1], "cut"]


def test_fields_whose_keys_are_numbers_arrive_with_their_values(path, address):
    with dr.open(path) as buf, buf.serve(address):
        with dr.connect(address) as out:
            for t in range(3):
                out.add({0: t / 2, 1: np.array([t, -t]), "name": str(t)})
        batch = buf.get(buf.ids())
    assert batch[0].tolist() == [0, 0.5, 1] and batch[1].tolist() == [[0, 0], [1, -1], [2, -2]]
    assert batch["name"].tolist() == ["0", "1", "2"]


class Step(NamedTuple):
    obs: dict
    text: str
    tokens: list
    big: int


def test_nested_ragged_text_and_changing_types_arrive_whole(tmp_path, address):
    torch = need("torch")
    schema = {"tokens": dr.Field((None,), "int32"), "big": dr.Field((), "uint64")}

    def play(out):
        frame = np.zeros((4, 6), ">i2")
        for t in range(40):
            frame += 1  # The caller's array changes right after each add.
            pair = (t % 2 == 0, np.bool_(t % 3), 0.5 if t % 5 else t)
            obs = {"frame": frame[:, ::2], "pair": pair, 3: torch.full((2,), t + 0.5)}
            out.add(Step(obs, "é" * t, list(range(t // 4)), 2**63 + t if t > 20 else t))

    schema["obs/pair/2"] = dr.Field((), float)
    own, fed = (dr.open(tmp_path / name, schema=schema) for name in ("own", "fed"))
    with own, fed, fed.serve(address):
        play(own)
        with dr.connect(address) as out:
            play(out)
        assert contents(fed)[0] == contents(own)[0] and len(fed) == 40


def test_each_connection_has_streams_of_its_own(path, address):
    with dr.open(path) as buf, buf.serve(address):
        with dr.connect(address) as one, dr.connect(address) as other:
            for count in range(3):
                for start, out in ((0, one), (10, other), (20, buf)):
                    out.add(action=start + count)
                    out.flush()
        assert actions(buf) == [[0, 1, 2], [10, 11, 12], [20, 21, 22]]


def test_a_step_arrives_with_no_further_call(path, address):
    with dr.open(path) as buf, buf.serve(address), dr.connect(address) as out:
        for count in range(3):
            out.add(step(count))
            until(lambda: len(buf) == count + 1)  # noqa: B023


def test_a_refused_step_is_reported_later_and_costs_no_other(path, address):
    with dr.open(path, schema={"action": dr.Field((), "int8")}) as buf, buf.serve(address):
        with dr.connect(address) as out:
            with buf._store().lock:  # So that they travel together.
                for action in (1, 2, 300, 4, 5):
                    out.add(action=action)
            with pytest.raises(dr.SchemaError, match=r"'action' is int8.*300"):
                out.flush()
            out.add(action=6)
            with pytest.raises(dr.SchemaError, match="'action' holds"):
                out.add(action=object())
        assert actions(buf) == [[1, 2], [4, 5, 6]]
        out = dr.connect(address)
        with buf._store().lock:
            out.extend({"other": [1]})
            out.add(action=7)
        with pytest.raises(dr.SchemaError, match="'other'"):
            out.close()
        assert actions(buf)[-1] == [7]


def test_the_learners_connectors_run_and_their_errors_reach_the_actor(path, address):
    def invert(batch):
        return {"action": np.array([12 // each for each in batch["action"].tolist()])}

    with dr.open(path) as buf, buf.serve(address), dr.connect(address) as out:
        buf.use(invert, on="add")
        out.add(action=4)
        out.add(action=0)
        with pytest.raises(dr.Error, match="ZeroDivisionError"):
            out.flush()
        assert actions(buf) == [[3]]


def test_steps_wait_out_a_full_disk(path, address, monkeypatch):
    def refuse(*arguments):
        raise dr.StorageError(errno.ENOSPC, "No space left")

    with dr.open(path) as buf, buf.serve(address), dr.connect(address) as out:
        with monkeypatch.context() as patch, pytest.raises(dr.StorageError, match="No space"):
            patch.setattr(local.LocalBackend, "create_all", refuse)
            out.extend(episode(0, 5))
            out.flush()
        out.flush()
        assert actions(buf) == [[0, 1, 2, 3, 4]]


def test_the_default_address_is_private_short_and_the_same_after_a_restart(tmp_path):
    path = tmp_path / ("deep" * 40)
    with dr.open(path) as buf:
        address = buf.serve().address
        assert stat.S_IMODE(os.stat(address).st_mode) == 0o600
        with pytest.raises(dr.LockedError, match="another server"):
            buf.serve()
    assert not os.path.exists(address)
    with dr.open(path) as buf, buf.serve() as server:
        with dr.connect(path) as out:
            out.add(action=1)
        assert server.address == address and len(buf) == 1


def test_bad_addresses_are_refused(path, address, tmp_path):
    with dr.open(path) as buf:
        for bad, cause in [("tcp://localhost:1", "Unix socket"), (tmp_path / ("x" * 110), "103")]:
            with pytest.raises(dr.UsageError, match=cause):
                buf.serve(bad)
        with open(address, "w"), pytest.raises(dr.UsageError, match="not a socket"):
            buf.serve(address)
    with dr.open(path, "r") as reader, pytest.raises(dr.UsageError, match="only reads"):
        reader.serve()


def test_a_client_waits_for_its_learner_until_the_timeout(path, address):
    with pytest.raises(dr.StorageError, match=r"could not reach the learner.*0.1 seconds"):
        dr.connect(address, timeout=0.1)
    early = in_thread(dr.connect, address, 1)
    with dr.open(path) as buf:
        with buf.serve(address):
            out = early.result(10)
            out.add(step(0))
            out.flush()
        out.add(step(1))
        with pytest.raises(dr.StorageError, match="could not reach"):
            out.flush()
        with buf.serve(address):
            out.add(step(2))
            out.close()
        assert actions(buf) == [[0, 1, 2]]
    with pytest.raises(dr.UsageError, match="is closed"):
        out.add(step(3))


def test_after_a_crash_exactly_the_lost_steps_are_sent_again(tmp_path, address):
    path, crashed = tmp_path / "store", tmp_path / "crashed"
    with dr.open(path, flush_every=None) as buf, buf.serve(address):
        out = dr.connect(address)
        for count in range(10):
            out.add(step(count))
            if count == 5:
                until(lambda: len(buf) == 6)
                buf.flush()  # The actor is not told.
        until(lambda: len(buf) == 10)
        shutil.copytree(path, crashed)
    with dr.open(crashed) as buf:
        assert len(buf) == 6
        with buf.serve(address), out:
            out.add(step(10))
        assert actions(buf) == [list(range(11))]


def test_a_rewind_drops_flushed_steps_and_no_episode_spans_the_gap(path, address):
    with dr.open(path) as buf, buf.serve(address):
        out = dr.connect(address)
        for count in range(4):
            out.add(action=count)
            out.flush()
            if count == 1:
                buf.checkpoint("early")
    with dr.open(path, checkpoint="early") as buf, buf.serve(address):
        with out:
            out.add(action=4)
        assert actions(buf) == [[0, 1], [4]]


def test_an_actor_keeps_only_so_much_for_a_resend(path, address, monkeypatch):
    monkeypatch.setattr("diskreplay.server.outbox.KEPT_BYTES", 10_000)
    with dr.open(path, flush_every=None) as buf, buf.serve(address), dr.connect(address) as out:
        for _ in range(3):
            out.extend({"obs": np.zeros((10, 1000))})
            time.sleep(0.02)
        with dr.open(path, "r") as reader:
            until(lambda: [reader.refresh(), len(reader)][1] >= 10)


def act_until_killed(address):
    out = dr.connect(address)
    out.extend(episode(0, 3, "open"))
    out.flush()
    if not os.fork():  # An environment's worker, which outlives us.
        with pytest.raises(dr.UsageError, match="parent process"):
            out.add(step(3))
        time.sleep(3)
        os._exit(0)
    time.sleep(60)


def test_a_killed_actors_episodes_are_cut_and_no_other(path, address):
    with dr.open(path) as buf, buf.serve(address), dr.connect(address) as out:
        out.add(step(50))
        out.flush()
        actor = multiprocessing.get_context("fork").Process(target=act_until_killed, args=[address])
        actor.start()
        until(lambda: len(buf) == 4)
        assert endings(buf) == ["open", "open"]
        time.sleep(0.2)
        actor.kill()
        until(lambda: endings(buf) == ["open", "cut"], 2.5)
        with pytest.raises(dr.UsageError, match="pass the address"):
            pickle.dumps(out)


def test_an_actor_that_died_with_the_learner_is_given_up(path, address, monkeypatch):
    monkeypatch.setattr("diskreplay.server.session.GRACE_SECONDS", 0.1)
    with dr.open(path) as buf, buf.serve(address):
        out = dr.connect(address, timeout=0.2)
        out.add(step(0))
        out.flush()
        buf.add(step(10))
    with pytest.raises(dr.StorageError):
        out.close()
    with dr.open(path) as buf, buf.serve(address):
        until(lambda: endings(buf) == ["cut", "open"])


def test_an_actor_loads_no_store_and_delivers_at_exit(path, address):
    code = "import sys, diskreplay as dr; out = dr.connect(sys.argv[1]); out.add(action=1)\n"
    with dr.open(path) as buf, buf.serve(address):
        buf.add(action=0)
        assert python(code + "print('diskreplay.store.store' in sys.modules)", address) == "False\n"
        assert actions(buf) == [[0], [1]]


def test_a_client_finds_a_bucket_by_a_url_that_has_a_login(moto_server):  # noqa: F811
    url = moto_server.new_url().replace("://", "://testing:sesame@")
    options = {"endpoint_url": moto_server.endpoint}
    with dr.open(url, storage_options=options) as buf, buf.serve(), dr.connect(url, 1) as out:
        out.add(action=1)
        assert len(out) == 1
