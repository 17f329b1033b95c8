"""Kill generators and a job of two learners at random, and check that each group trains once.

    python -m tools.kill_queue [KILLS] [SEED]

The "model" is the list of the groups that it has trained on. After every kill of the job, each
flushed group must be in the saved model or in the store, and none in both or twice. At the end, the
saved model must have them all.
"""

import multiprocessing
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

import diskreplay as dr
from diskreplay import health

GENERATORS, GROUP = 2, 4
SCHEMA = {"tokens": dr.Field((None,), "int32")}
# A group's number is its generator's times this, plus a count.
STRIDE = 10**6


def completions(group: int) -> list[Any]:
    return [np.arange((group + member) % 7 * 40) + group % 1000 for member in range(GROUP)]


def _generate(url: str, generator: int, flushed: Any, stopping: Any) -> None:
    rng, made = random.Random(generator), 0
    with dr.connect(url) as out:
        while not stopping.value:
            group, made = generator * STRIDE + made, made + 1
            steps = {"tokens": completions(group), "terminated": [True] * GROUP}
            out.extend(steps | {"group": [group] * GROUP})
            if rng.random() < 0.2:
                out.flush()
                flushed[generator] = made
            time.sleep(rng.random() * 0.01)
    flushed[generator] = made


def _train(source: Any) -> list[int]:
    """The numbers of the oldest groups, once their tokens are found right."""
    try:
        batch = source.sample_groups(random.randint(1, 3), "group", size=GROUP, order="oldest")
    except dr.NotEnoughData:
        time.sleep(0.005)
        return []
    groups = batch["group"][:, 0].tolist()
    expected = [tokens for group in groups for tokens in completions(group)]
    tokens, offsets = batch.packed("tokens")
    assert np.array_equal(tokens, np.concatenate(expected))
    assert np.diff(offsets).tolist() == list(map(len, expected))
    return groups


def _saved_model(folder: Path, buffer: dr.Buffer) -> list[int]:
    name = buffer.checkpoints.get("latest", {}).get("model")
    return np.load(folder / name).tolist() if name else []


def _save(folder: Path, buffer: dr.Buffer, model: list[int]) -> None:
    """A new file first, so that the checkpoint always names a whole one."""
    older, name = buffer.checkpoints.get("latest", {}).get("model"), f"{time.time_ns()}.npy"
    np.save(folder / name, np.array(model, np.int64))
    buffer.checkpoint("latest", metadata={"model": name})
    if older:
        (folder / older).unlink()


def _own(folder: Path, peer: Any, stopping: Any) -> None:
    """Rank 0. From hearing rank 1 until answering it is their barrier."""
    with dr.open(folder / "store", flush_every=0.05, cache="2MB") as buffer, buffer.serve():
        model, is_done = _saved_model(folder, buffer), False
        while not is_done:
            model += _train(buffer) + peer.recv()
            is_done = bool(stopping.value) and not len(buffer)
            if is_done or random.random() < 0.05:
                _save(folder, buffer, model)
            peer.send(is_done)
        peer.poll(None)  # Until rank 1 has left.


def _join(folder: Path, peer: Any, stopping: Any) -> None:
    """Rank 1."""
    with dr.connect(folder / "store") as remote:
        peer.send(_train(remote))
        while not peer.recv():
            peer.send(_train(remote))


def _run_rank(rank: int, folder: Path, ends: Any, stopping: Any) -> None:
    ends[1 - rank].close()
    with suppress(EOFError, ConnectionError):  # The other rank has been killed.
        (_own, _join)[rank](folder, ends[rank], stopping)


def check(folder: Path, flushed: list[int]) -> tuple[int, int]:
    """Returns how many groups the saved model has trained on, and how many wait in the store."""
    with dr.open(folder / "store", "r") as reader:
        model = _saved_model(folder, reader)
        waiting = Counter(reader.get(reader.ids())["group"].tolist() if len(reader) else [])
    assert set(waiting.values()) <= {GROUP}, "a group is not whole"
    groups = sorted([*model, *waiting])
    for generator, least in enumerate(flushed):
        own = [group % STRIDE for group in groups if group // STRIDE == generator]
        assert own == list(range(len(own))), f"a group of generator {generator} is lost or doubled"
        assert len(own) >= least, f"generator {generator} flushed {least}, and has {len(own)}"
    return len(model), len(waiting)


class Cluster:
    """The processes, and what they share."""

    def __init__(self, folder: Path, most_generators: int) -> None:
        self.folder, self._context = folder, multiprocessing.get_context("fork")
        self.flushed = self._context.RawArray("q", most_generators)
        self._generators_stop, self._job_stops = (self._context.RawValue("b") for _ in range(2))
        self._numbers = count()
        self.job = self._start_job()
        self.generators = [self._start_generator() for _ in range(GENERATORS)]

    def kill_generator(self, rng: random.Random) -> None:
        _kill(self.generators.pop(rng.randrange(GENERATORS)))
        self.generators.append(self._start_generator())

    def kill_job(self, rng: random.Random) -> None:
        """One rank dies, and the other may get to notice. Both are gone before either restarts."""
        first, second = rng.sample(self.job, 2)
        _kill(first)
        time.sleep(rng.choice([0, rng.uniform(0, 0.1)]))
        _kill(second)
        check(self.folder, list(self.flushed))
        self.job = self._start_job()

    def finish(self) -> None:
        for flag, stopped in (self._generators_stop, self.generators), (self._job_stops, self.job):
            flag.value = True
            for process in stopped:
                process.join(120)
                assert process.exitcode == 0

    def _start_job(self) -> list[Any]:
        ends = self._context.Pipe()
        job = [self._start(_run_rank, rank, self.folder, ends, self._job_stops) for rank in (0, 1)]
        for end in ends:
            end.close()
        return job

    def _start_generator(self) -> Any:
        url = str(self.folder / "store")
        return self._start(_generate, url, next(self._numbers), self.flushed, self._generators_stop)

    def _start(self, target: Any, *arguments: Any) -> Any:
        process = self._context.Process(target=target, args=arguments, daemon=True)
        process.start()
        return process


def _kill(process: Any) -> None:
    process.kill()
    process.join()


def run(path: str, kills: int, seed: int) -> str:
    folder = Path(path)
    dr.open(folder / "store", schema=SCHEMA, max_uses=1, acknowledge="checkpoint").close()
    rng, cluster, job_kills = random.Random(seed), Cluster(folder, kills + GENERATORS), 0
    for _ in range(kills):
        # Most kills come while groups are flowing. The others may hit a start or a recovery.
        flushed, deadline = sum(cluster.flushed), time.monotonic() + 120 * (rng.random() < 0.75)
        while sum(cluster.flushed) == flushed and time.monotonic() < deadline:
            time.sleep(0.005)
        time.sleep(rng.uniform(0, 0.4))
        are_alive = [process.is_alive() for process in cluster.job + cluster.generators]
        assert all(are_alive), "a process has failed by itself"
        if rng.random() < 0.6:
            cluster.kill_job(rng)
            job_kills += 1
        else:
            cluster.kill_generator(rng)
    cluster.finish()
    trained, waiting = check(folder, list(cluster.flushed))
    assert not waiting and health.verify(folder / "store").ok
    return (
        f"{job_kills} kills of the job and {kills - job_kills} of generators: the saved model has "
        f"trained on {trained} groups, each once, with all {sum(cluster.flushed)} that were flushed"
    )


if __name__ == "__main__":
    kills, seed = map(int, [*sys.argv[1:], *["100", "0"][len(sys.argv) - 1 :]])
    with tempfile.TemporaryDirectory() as temporary:
        print(run(temporary, kills, seed))
