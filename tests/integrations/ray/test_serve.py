"""A buffer that a Ray actor serves."""

import time

import numpy as np
import pytest

import diskreplay as dr
from tests.integrations.ray.isolation import cluster, isolated
from tests.server.support import until
from tests.support import episode, need
from tools import kill_actors


class Board:
    """What each actor's flushes have acknowledged."""

    def __init__(self):
        self.counts, self.is_over = [0] * 4, False

    def note(self, actor, count):
        self.counts[actor] = count

    def read(self):
        return self.counts, self.is_over

    def end(self):
        self.is_over = True


class Player:
    def play(self, out, actor, board):
        import ray

        def acknowledge(*count):
            ray.get(board.note.remote(*count))

        return kill_actors.act(out, actor, acknowledge, lambda: ray.get(board.read.remote())[1])


@isolated
def test_kills_of_actors_and_the_buffer_lose_no_flushed_step_and_double_none(path):
    ray = need("ray")
    from diskreplay.integrations.ray import serve

    def flushed():
        return ray.get(board.read.remote())[0]

    def go_on(actors):
        before = flushed()
        until(lambda: all(flushed()[actor] > before[actor] for actor in actors), 120)

    def start(actor):
        player = ray.remote(Player).options(num_cpus=0).remote()
        return player, player.play.remote(buf, actor, board)

    with dr.open(path) as buf:
        buf.checkpoint("start")
    with cluster():
        with pytest.raises(dr.UsageError, match="no checkpoint"):
            serve(path, checkpoint="other")
        options = {"sampler": dr.Prioritized(), "flush_every": 0.1, "checkpoint": "start"}
        board = ray.remote(Board).options(num_cpus=0).remote()
        with serve(path, timeout=120, **options) as buf:
            players = {actor: start(actor) for actor in (0, 1)}
            for _ in range(2):
                go_on(players)
                acknowledged = flushed()
                ray.kill(buf.actor, no_restart=False)
                time.sleep(0.2)
                batch = buf.sample(16, stack=2)
                batch["obs"] += 1  # The caller owns it.
                assert buf.update_priorities(batch.ids, np.ones(16)) == 16
                kill_actors.check(str(path), acknowledged)
            ray.kill(players.pop(0)[0])
            players[2] = start(2)
            go_on(players)
            ray.get(board.end.remote())
            totals = {actor: ray.get(result) for actor, (_, result) in players.items()}
            counts = kill_actors.check(str(path), flushed())
            assert {actor: counts[actor] for actor in totals} == totals

            size = len(buf)
            assert next(buf.batches(4, length=3))["count"].shape == (4, 3)
            sampled, batches = buf.stats()["sampled"], buf.batches(4)
            assert next(batches).size == 4 and buf.stats()["sampled"] == sampled + 4
            batches.close()
            (whole,) = buf.sample_episodes(1)
            assert type(whole) is dr.Episode and whole.ended in ("terminated", "cut", "open")
            assert set(whole.ids) <= set(buf.ids()) and buf.priorities(whole.ids).all()
            assert buf.delete([2**50]) == buf.expire("count", below=0) == 0
            buf.extend(kill_actors.steps_of(3, 0, kill_actors.EPISODE_LENGTH))
            buf.checkpoint("end", metadata={"n": 1})
            assert len(buf) == size + 37 and buf.checkpoints["end"] == {"n": 1}
            with pytest.raises(dr.SchemaError, match="'action'"):
                buf.extend(episode(0, 2))
                buf.flush()
            with pytest.raises(KeyError, match="no step with id"):
                buf.get([2**50])
            with dr.open(path, "r") as reader:

                def is_all_ended():
                    buf.flush(), reader.refresh()
                    return "open" not in reader.episodes.table()["ended"]

                until(is_all_ended)
        with pytest.raises(dr.UsageError, match="closed"):
            buf.sample(1)
        dr.open(path).close()
