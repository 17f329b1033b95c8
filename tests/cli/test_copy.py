import signal
import threading

import numpy as np
import pytest
import zarr

import diskreplay as dr
from diskreplay.backends.local import LocalBackend
from diskreplay.connectors import CountCuriosity
from tests.cli.contents import episodes_of, plain
from tests.s3 import moto_server  # noqa: F401
from tests.support import episode, fingerprint


def draws(url):
    with dr.open(url) as buffer:
        buffer.use(CountCuriosity())
        batches = [buffer.sample(16, n_step=2) for _ in range(3)]
    return [(plain(each), each.ids.tolist(), each.weights.tolist()) for each in batches]


@pytest.fixture
def busy(path, tiny):
    """A store with evictions, connector state, and a checkpoint that alone keeps some steps."""
    with dr.open(path, capacity=60, sampler=dr.Prioritized(), seed=0) as buffer:
        buffer.use(CountCuriosity())
        for k in range(12):
            buffer.add_episode(episode(k % 5, 9) | {"note": ["x" * k] * 9}, metadata={"k": k})
            batch = buffer.sample(4)
            buffer.update_priorities(batch.ids, batch["action"])
            if k == 2:
                buffer.checkpoint("early", metadata={"k": k})
        buffer.annotate("value", lambda each: each["reward"] * 2)
    return path


def assert_same_store(one, other):
    assert episodes_of(one) == episodes_of(other)
    assert episodes_of(one, checkpoint="early") == episodes_of(other, checkpoint="early")
    assert draws(one) == draws(other)


@pytest.mark.parametrize("place", ["deep/down/copy", "empty"])
def test_a_copy_has_the_same_steps_checkpoints_and_next_draws(run, busy, place):
    files, target = fingerprint(busy), busy.parent / place
    (busy.parent / "empty").mkdir()
    assert run("copy", busy, target).status == 0
    assert fingerprint(busy) == files
    for name in ("obs", "value", "_index/live", "_index/id"):
        np.testing.assert_array_equal(
            *(zarr.open_group(at, mode="r")[name] for at in (busy, target))
        )
    assert_same_store(busy, target)


@pytest.mark.slow
def test_a_store_goes_to_a_bucket_and_back(run, busy, moto_server, monkeypatch):  # noqa: F811
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto_server.endpoint)
    url, back = moto_server.new_url(), busy.with_name("back")
    assert run("copy", busy, url).status == 0
    objects = moto_server.objects(url)
    assert run("info", url, "--json").json["steps"] == 60
    for command in ("episodes", "show", "stats", "checkpoints"):
        assert run(command, url, "--json").json == run(command, busy, "--json").json
    assert run("copy", busy, url).refused("already a store")
    assert run("copy", url, back).status == 0
    assert moto_server.objects(url) == objects
    assert_same_store(busy, back)
    assert run("delete", url, "--episode", 11, "--yes").status == 0
    assert run("merge", url, back, f"{url}-both").status == 0
    assert run("info", f"{url}-both", "--json").json["steps"] == 111


@pytest.mark.slow
def test_a_failed_copy_to_a_bucket_leaves_no_object(run, store, moto_server, monkeypatch):  # noqa: F811
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto_server.endpoint)
    next(store.glob("truncated/c.*")).unlink()
    url = moto_server.new_url()
    assert run("copy", store, url).refused("is missing")
    assert moto_server.objects(url) == {}


def test_a_copy_beside_an_evicting_writer_is_one_whole_commit(run, path, tiny):
    def write():
        for start in range(60, 10**9, 10):
            if done.wait(0.05):
                return
            buffer.add_episode(episode(start, 10))
            buffer.flush()

    with dr.open(path, capacity=60, flush_every=None) as buffer:
        buffer.extend(episode(0, 60))
        buffer.flush()
        done, writer = threading.Event(), threading.Thread(target=write)
        writer.start()
        try:
            outcomes = [run("copy", path, f"{path}-{n}") for n in range(2)]
            outcomes += [run(command, path) for command in ("stats", "episodes", "show", "info")]
        finally:
            done.set()
            writer.join()
    assert [outcome.err for outcome in outcomes] == [""] * 6
    for n in range(2):
        with dr.open(f"{path}-{n}", "r") as copy:
            counts = copy.get(copy.ids())["action"]
        np.testing.assert_array_equal(counts, counts[0] + np.arange(60))
        assert zarr.open_group(f"{path}-{n}", mode="r")["_index/live"][:].sum() == 60


def test_shards_evicted_during_a_copy_give_way_to_newer_ones(run, path, tiny, monkeypatch):
    lock, load = threading.Lock(), LocalBackend.load

    def load_or_evict(objects, keys):
        with lock:
            if keys == ["obs/c.2.0"] and len(buffer.episodes) == 1:
                buffer.add_episode(episode(100, 30)), buffer.add_episode(episode(130, 30))
                buffer.flush()
        return load(objects, keys)

    monkeypatch.setattr(LocalBackend, "load", load_or_evict)
    with dr.open(path, capacity=60, flush_every=None) as buffer:
        buffer.add_episode(episode(0, 60))
        buffer.flush()
        assert run("copy", path, f"{path}-copy").status == 0
    assert list(episodes_of(f"{path}-copy")) == [1, 2]
    assert episodes_of(f"{path}-copy") == episodes_of(path)
    shards = [
        sorted(f.name for f in path.parent.glob(f"{at}/obs/c.*")) for at in ("store", "*-copy")
    ]
    assert shards[0] == shards[1]


@pytest.mark.parametrize("place", ["deep/down/new", "empty"])
@pytest.mark.parametrize("command", ["copy", "merge", "split"])
@pytest.mark.parametrize("fault", ["flip", "remove"])
def test_damage_is_named_and_leaves_no_destination(run, store, command, fault, place):
    (store.parent / "empty").mkdir()
    shard = next(store.glob("reward/c.*"))
    content = bytearray(shard.read_bytes())
    content[-9] ^= 1
    shard.write_bytes(content) if fault == "flip" else shard.unlink()
    before = sorted(store.parent.rglob("*"))
    targets = [store.parent / place, *[store.parent / "other"] * (command == "split")]
    assert run(command, store, *targets).refused(str(shard))
    assert sorted(store.parent.rglob("*")) == before


@pytest.mark.parametrize("command", ["copy", "merge", "split", "rewrite"])
def test_a_schedulers_sigterm_leaves_no_destination(run, store, command, monkeypatch):
    monkeypatch.setattr(LocalBackend, "create", lambda *_: signal.raise_signal(signal.SIGTERM))
    targets = [store.with_name("a"), *[store.with_name("b")] * (command == "split")]
    handler = signal.signal(signal.SIGTERM, lambda *_: pytest.fail("it would have been killed"))
    try:
        assert run(command, store, *targets).status == 130
    finally:
        signal.signal(signal.SIGTERM, handler)
    assert list(store.parent.iterdir()) == [store]


def test_a_copy_does_not_open_until_its_last_commit_is_there(run, busy, monkeypatch):
    target, create, opened = busy.with_name("empty"), LocalBackend.create, []

    def look_then_create(objects, key, parts):
        if key.startswith("_log/commits/"):
            try:
                opened.append(len(dr.open(target, "r")))
            except dr.CorruptionError:
                opened.append(None)
        create(objects, key, parts)

    target.mkdir()
    monkeypatch.setattr(LocalBackend, "create", look_then_create)
    assert run("copy", busy, target).status == 0
    assert len(opened) > 1 and set(opened) == {None}


@pytest.mark.slow
def test_a_copy_and_the_parts_of_a_split_verify(run, busy):
    copy, *parts = (busy.with_name(name) for name in ("copy", "a", "b"))
    assert run("copy", busy, copy).status == run("split", busy, *parts).status == 0
    assert run("verify", copy, *parts).status == 0


def test_a_damaged_checkpoint_is_not_copied(run, busy):
    oldest = min(busy.glob("_log/commits/*"))
    oldest.write_bytes(oldest.read_bytes() + b"\0")
    assert run("copy", busy, busy.with_name("copy")).refused(f"{oldest} is damaged")


@pytest.mark.parametrize("command", ["copy", "merge"])
def test_nothing_is_overwritten_and_no_store_is_put_inside_its_source(run, store, command):
    (store.parent / "notes").mkdir()
    (store.parent / "notes/file").write_text("mine")
    (store.parent / "link").symlink_to(store)
    dr.open(store.parent / "other").close()
    files = fingerprint(store.parent)
    causes = {"notes": "not empty", "notes/file": "not a folder", "other": "already a store"}
    for place, cause in (causes | {"link": "twice", "link/inner": "inside"}).items():
        assert run(command, store, store.parent / place).refused(cause)
    assert run(command, store / "typo", store.parent / "new").refused("no diskreplay store")
    assert fingerprint(store.parent) == files and not (store.parent / "new").exists()
