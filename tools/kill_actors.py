"""Kill actors and their learner at random, and check that no flushed step is lost or doubled.

    python -m tools.kill_actors [KILLS] [SEED]

Each actor numbers its steps. After every kill of the learner, and at the end, the store must hold
exactly an actor's first k steps, in order, where k is at least what its last flush acknowledged.
"""

import multiprocessing
import random
import sys
import tempfile
import time
from typing import Any

import numpy as np

import diskreplay as dr
from diskreplay import health

ACTORS = 3
EPISODE_LENGTH = 37


def steps_of(actor: int, start: int, stop: int) -> dict[str, Any]:
    count = np.arange(start, stop)
    return {
        "obs": np.stack([count] * 32, axis=1) * (actor + 1),
        "next_obs": np.stack([count + 1] * 32, axis=1) * (actor + 1),
        "terminated": count % EPISODE_LENGTH == EPISODE_LENGTH - 1,
        "actor": np.full(len(count), actor),
        "count": count,
    }


def act(out: Any, actor: int, acknowledge: Any, should_stop: Any) -> int:
    """Add by every kind of call, and flush now and then. Returns how many steps it added."""
    rng, done = random.Random(actor), 0
    while not should_stop():
        steps = steps_of(actor, done, done := done + rng.randint(1, 30))
        kind = rng.choice(["add", "extend", "add_rollout"])
        if kind == "add":
            for row in range(len(steps["count"])):
                out.add({name: column[row] for name, column in steps.items()})
        elif kind == "extend":
            out.extend(steps)
        else:
            out.add_rollout({k: v[:, None] for k, v in steps.items()}, autoreset="disabled")
        if rng.random() < 0.1:
            out.flush()
            acknowledge(actor, done)
        time.sleep(rng.random() * 0.004)
    out.close()
    acknowledge(actor, done)
    return done


def check(url: str, acknowledged: list[int]) -> dict[int, int]:
    """Returns how many steps each actor has."""
    with dr.open(url, "r") as reader:
        stored = reader.get(reader.ids()) if len(reader) else dr.Batch(steps_of(0, 0, 0))
    counts = {}
    for actor, least in enumerate(acknowledged):
        own = stored["actor"] == actor
        counts[actor] = int(own.sum())
        assert counts[actor] >= least, f"actor {actor} flushed {least}, and has {counts[actor]}"
        for name, expected in steps_of(actor, 0, counts[actor]).items():
            assert np.array_equal(stored[name][own], expected), f"{name} of actor {actor} is wrong"
    return counts


def _learn(url: str, stopping: Any) -> None:
    with dr.open(url, flush_every=0.05, cache="2MB") as buffer, buffer.serve():
        while not stopping.value:
            if len(buffer):
                buffer.sample(32)
            time.sleep(0.002)


def _act(url: str, actor: int, acknowledged: Any, stopping: Any) -> None:
    act(dr.connect(url), actor, acknowledged.__setitem__, lambda: stopping.value)


def run(folder: str, kills: int, seed: int) -> str:
    with dr.open(f"{folder}/warm") as warm:  # The children then start with the kernels loaded.
        warm.extend(steps_of(0, 0, 100))
        warm.compact()
        warm.sample(1)
    url, rng, context = f"{folder}/store", random.Random(seed), multiprocessing.get_context("fork")
    dr.open(url).close()
    acknowledged = context.RawArray("q", kills + ACTORS)
    actors_stop, learner_stops = context.RawValue("b"), context.RawValue("b")
    numbers, learner_kills = iter(range(kills + ACTORS)), 0

    def start(place: int) -> Any:
        job = (_act, (url, next(numbers), acknowledged, actors_stop)) if place else None
        target, arguments = job or (_learn, (url, learner_stops))
        process = context.Process(target=target, args=arguments, daemon=True)
        process.start()
        return process

    processes = [start(place) for place in range(1 + ACTORS)]
    for _ in range(kills):
        # Most kills come while steps are flowing. The others may hit a start or a recovery.
        flushed, deadline = sum(acknowledged), time.monotonic() + 120 * (rng.random() < 0.75)
        while sum(acknowledged) == flushed and time.monotonic() < deadline:
            time.sleep(0.005)
        time.sleep(rng.uniform(0, 0.1))
        place = rng.choice([0, rng.randint(1, ACTORS)])
        assert all(each.is_alive() for each in processes), "a process has failed by itself"
        processes[place].kill()
        processes[place].join()
        if place == 0:
            check(url, list(acknowledged))
            learner_kills += 1
        processes[place] = start(place)
    for flag, stopped in ((actors_stop, processes[1:]), (learner_stops, processes[:1])):
        flag.value = True
        for process in stopped:
            process.join(120)
            assert process.exitcode == 0
    counts = check(url, list(acknowledged))
    assert health.verify(url).ok
    return (
        f"{learner_kills} kills of the learner and {kills - learner_kills} of actors: "
        f"{sum(counts.values())} steps stored, {sum(acknowledged)} flushed, none lost or doubled"
    )


if __name__ == "__main__":
    kills, seed = map(int, [*sys.argv[1:], *["200", "0"][len(sys.argv) - 1 :]])
    with tempfile.TemporaryDirectory() as folder:
        print(run(folder, kills, seed))
