"""Serving actors, and `max_bytes`, with the store in a bucket."""

import numpy as np

import diskreplay as dr
from tests.server.support import actions, endings, step
from tests.support import episode


def test_an_actors_steps_are_committed_once_across_a_restart_of_the_learner(bucket):
    learner = bucket.open()
    learner.serve()
    with dr.connect(bucket.url) as out:  # The default address follows from the URL.
        out.extend(episode(0, 3))
        out.add(step(3))
        out.flush()
        with bucket.open_elsewhere("r") as reader:
            assert actions(reader) == [[0, 1, 2], [3]]
        out.add(step(4))
        learner.close()
        out.add(step(5))
        with bucket.open() as learner, learner.serve():
            out.close()
    with bucket.open_elsewhere("r") as reader:
        assert actions(reader) == [[0, 1, 2], [3, 4, 5]]
        assert endings(reader) == ["terminated", "cut"]


def test_max_bytes_deletes_the_oldest_shards(bucket):
    limit, noise = 2**16, np.random.default_rng(0).integers(256, size=(100, 1000), dtype="u1")

    def shard_bytes():
        sizes = bucket.server.objects(bucket.url, "Size")
        return sum(size for key, size in sizes.items() if key.startswith("obs/c."))

    with bucket.open(max_bytes=limit) as buf:
        for start in range(0, len(noise), 20):
            buf.extend({"obs": noise[start : start + 20]})
            buf.flush()
            assert shard_bytes() <= limit + limit / 8
    with bucket.open_elsewhere("r") as reader:
        assert reader.max_bytes == limit and 0.75 * limit < len(reader) * 1000 <= shard_bytes()
        assert np.array_equal(reader.get(reader.ids())["obs"], noise[-len(reader) :])


def test_a_queue_brings_back_the_uses_since_its_checkpoint(bucket, tiny):
    with bucket.open(max_uses=1, acknowledge="checkpoint") as buf:
        buf.extend({"group": np.arange(80) // 4})
        buf.sample_groups(5, "group", order="oldest")
        buf.checkpoint("saved")
        buf.sample_groups(10, "group", order="oldest")
        buf.compact()
        assert len(buf) == 20
    with bucket.open_elsewhere() as buf:
        groups = buf.sample_groups(15, "group", order="oldest")
        assert groups.ids.ravel().tolist() == list(range(20, 80))
        assert groups["group"][:, 0].tolist() == list(range(5, 20))
