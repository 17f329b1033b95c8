"""The calls and commands that the growth benchmark times, and the stores that they run on."""

import contextlib
import io
import shutil
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import typer

import diskreplay as dr
from diskreplay import cli, health
from diskreplay.store.writing.committer import Kind
from diskreplay.view import store_of

FLAT, LINEAR = 2.5, 13
EPISODE = 100
_COMMANDS = typer.main.get_command(cli._make_app())

Work = Callable[[], Any]


class Case(NamedTuple):
    """`before` changes the store, and is not timed."""

    work: Work
    before: Work
    limit: float = FLAT


Cases = dict[str, Case]


opened = contextlib.ExitStack()


def writer(path: Path, **options: Any) -> dr.Buffer:
    """It commits only when told to, and is closed before its folder is removed."""
    return opened.enter_context(dr.open(path, flush_every=None, **options))


class Play:
    """A writer of one stream, whose steps follow from their count."""

    def __init__(self, path: Path, episode: int = EPISODE, **options: Any) -> None:
        schema = {"value": dr.Field((), "float32", mutable=True)}
        self.buffer = writer(path, schema=schema, seed=0, **options)
        self.path, self.added, self._episode = path, 0, episode

    def steps(self, size: int) -> dict[str, np.ndarray]:
        t = np.arange(self.added, self.added + size)
        self.added += size
        obs = np.stack([np.arange(t[0], t[-1] + 2)] * 4, axis=1).astype(np.float32)
        ends = t % self._episode == self._episode - 1
        own = {"t": t, "group": t // 8, "reward": np.ones(size, np.float32), "terminated": ends}
        return {"obs": obs[:-1], "next_obs": obs[1:], **own}

    def add(self, size: int = 1) -> None:
        self.buffer.extend(self.steps(size))

    def commit(self) -> None:
        self.add()
        self.buffer.flush()

    def reopen(self, **options: Any) -> None:
        self.buffer.close()
        self.buffer = writer(self.path, **options)

    def rewind(self, name: str) -> None:
        self.buffer.checkpoint(name)
        self.reopen(checkpoint=name)


def command(*arguments: Any) -> Work:
    """In this process, so that Python's start does not hide the growth."""

    def run() -> None:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            assert not _COMMANDS.main(list(map(str, arguments)), standalone_mode=False)

    return run


def first_batch(path: Path, **options: Any) -> Work:
    def work() -> None:
        with dr.open(path, "r") as reader:
            reader.sample(32, **options)

    return work


def served(play: Play) -> None:
    server = play.buffer.serve()
    client = dr.connect(server.address)
    client.extend(play.steps(1))
    client.close()
    server.close()


def store_cases(play: Play) -> Cases:
    """The calls on one full, prioritized store."""
    play.reopen()
    buffer, path, add, commit = play.buffer, play.path, play.add, play.commit
    reader, half = dr.open(path, "r"), buffer.view(episodes=buffer.episodes.ids()[::2])
    few, last = buffer.view(episodes=buffer.episodes.ids()[-1::-100]), buffer.view(last=1000)
    random, names, newest = np.random.default_rng(0), count(), buffer.ids()[-1]

    def some(size: int = 64) -> np.ndarray:
        return random.integers(newest // 2, newest, size)

    def episode() -> int:
        return int(buffer.episodes.get(buffer.sample(1).episode_ids[0], fields=[]).id)

    def folded() -> None:
        """A long chain of commits would take every opening as long, and hide the growth."""
        add()
        store_of(buffer).writer.committer.commit(Kind.SNAPSHOT)

    def add_and(call: Callable[[], Any]) -> Work:
        return lambda: (add(3), call())

    def first_of(batches: Any) -> None:
        next(batches)
        batches.close()

    def rollout() -> None:
        steps = {name: each[:, None] for name, each in play.steps(8).items()}
        buffer.add_rollout(steps, autoreset="disabled")

    recent, episodes = newest - 1 - np.arange(64), buffer.episodes.ids()
    doomed = iter(episodes[len(episodes) // 2 : -len(episodes) // 4].tolist())
    buffer.update_episodes(episodes[-10:], {"good": True})
    tagged, long = buffer.view(where="good=true"), buffer.view(where="length>1")
    shuffled, mixed = dr.open(path, "r", sampler=dr.Epochs()), dr.mix([reader, dr.open(path, "r")])
    return {
        "a reader's open and sample": Case(first_batch(path), folded),
        "diskreplay info": Case(command("info", path), folded),
        "diskreplay checkpoints": Case(command("checkpoints", path), folded),
        "diskreplay show": Case(command("show", path, "--ids", newest), folded),
        "diskreplay episodes": Case(command("episodes", path), folded, LINEAR),
        "diskreplay stats": Case(command("stats", path), folded, LINEAR),
        "verify": Case(lambda: health.verify(path), folded, LINEAR),
        "diskreplay show, newest": Case(command("show", path), folded),
        "diskreplay show --episodes": Case(
            command("show", path, "--episodes", episodes[-2]), folded
        ),
        "add": Case(lambda: (add(), len(buffer)), add),
        "extend": Case(lambda: add(100), add),
        "add_batch": Case(lambda: buffer.add_batch(play.steps(1), autoreset="disabled"), add),
        "add_rollout": Case(rollout, add),
        "add_episode": Case(lambda: buffer.add_episode(play.steps(1)), add),
        "end_episode": Case(add_and(buffer.end_episode), add),
        "discard_episode": Case(add_and(buffer.discard_episode), add),
        "sample": Case(lambda: buffer.sample(256), add),
        "sample, windows": Case(lambda: buffer.sample(256, stack=4, n_step=3), add),
        "sample_sequences": Case(lambda: buffer.sample_sequences(32, 4), add),
        "sample_groups": Case(lambda: buffer.sample_groups(32, "group"), add),
        "sample_episodes": Case(lambda: buffer.sample_episodes(4), add),
        "get": Case(lambda: buffer.get(recent), add),
        "shift": Case(lambda: buffer.shift(recent, -3), add),
        "describe": Case(lambda: buffer.describe(recent), add),
        "len(episodes)": Case(lambda: len(buffer.episodes), add),
        "episodes[id]": Case(episode, add),
        "view of half the episodes, sample": Case(lambda: half.sample(256), add),
        "view of 1 episode in 100, sample": Case(lambda: few.sample(256), add),
        "view(last=1000), sample": Case(lambda: last.sample(256), add),
        "view(where=) of a tag, sample": Case(lambda: tagged.sample(256), add),
        "view(where=) of lengths, sample": Case(lambda: long.sample(256), add),
        "batches": Case(lambda: first_of(buffer.batches(256, prefetch=0)), add),
        "a mix's sample": Case(lambda: mixed.sample(256), lambda: (commit(), mixed.refresh())),
        "a pass's sample": Case(
            lambda: shuffled.sample(256), lambda: (commit(), shuffled.refresh())
        ),
        "priorities": Case(lambda: buffer.priorities(recent), add),
        "update_episodes": Case(lambda: buffer.update_episodes([episode()], {"seen": 1}), add),
        "update_metadata": Case(lambda: buffer.update_metadata({"count": next(names)}), add),
        "update_priorities": Case(lambda: buffer.update_priorities(some(), random.random(64)), add),
        "update": Case(lambda: buffer.update(some(), value=1), add),
        "expire": Case(lambda: buffer.expire("t", below=play.added - buffer.capacity + 2), add),
        "flush": Case(buffer.flush, add),
        "checkpoint": Case(lambda: buffer.checkpoint(f"c{next(names) % 2}"), add),
        "a reader's refresh": Case(reader.refresh, commit),
        "a reader's refresh and sample": Case(
            lambda: (reader.refresh(), reader.sample(32)), commit
        ),
        "delete": Case(lambda: buffer.delete(some(4)), add),
        "trim": Case(lambda: buffer.trim(next(doomed), -1), add),
        "delete_episodes": Case(lambda: buffer.delete_episodes([next(doomed)]), add),
        "resize": Case(lambda: buffer.resize(len(buffer) - 1), add),
        "delete_checkpoint": Case(
            lambda: buffer.delete_checkpoint("brief"), lambda: (add(), buffer.checkpoint("brief"))
        ),
        "stats": Case(buffer.stats, add),
        "episodes.find": Case(lambda: buffer.episodes.find("seen=1"), add, LINEAR),
        "statistics": Case(lambda: buffer.statistics("reward"), add, LINEAR),
        "a writer's serve and an actor's add": Case(lambda: served(play), add),
        "ids": Case(buffer.ids, add, LINEAR),
        "episodes.table": Case(buffer.episodes.table, add, LINEAR),
        "close and open": Case(play.reopen, add),
    }


def by_steps(cases: Callable[[Play], Cases], path: Path, size: int) -> Cases:
    play = Play(path, capacity=size, sampler=dr.Prioritized())
    play.add(size)
    return cases(play)


def by_episodes(cases: Callable[[Play], Cases], steps: int, path: Path, size: int) -> Cases:
    """As many steps, in shorter episodes."""
    play = Play(path, steps // size, capacity=steps, sampler=dr.Prioritized())
    play.add(steps)
    return cases(play)


def editing_cases(play: Play) -> Cases:
    """The edits of fields, and the commands that change a store, which must have no writer."""
    path, names, episodes = play.path, count(), play.buffer.episodes.ids()
    doomed, flag = iter(episodes[len(episodes) // 2 :].tolist()), dr.Field((), "bool")
    play.reopen()

    def with_field() -> None:
        play.reopen()
        play.add()
        if "flag" not in play.buffer.schema:
            play.buffer.add_field("flag", flag)

    def without_field() -> None:
        play.reopen()
        play.add()
        for name in {"flag", "moved"} & play.buffer.schema.keys():
            play.buffer.drop_field(name)

    def closed(*words: Any) -> Case:
        def run() -> None:
            given = [next(doomed) if word is ... else word for word in words[1:]]
            command(words[0], path, *given)()

        return Case(run, lambda: (without_field(), play.buffer.close()))

    def fresh() -> None:
        without_field()
        with_field()

    return {
        "add_field of a constant": Case(lambda: play.buffer.add_field("flag", flag), without_field),
        "rename_field": Case(lambda: play.buffer.rename_field("flag", "moved"), fresh),
        "drop_field": Case(lambda: play.buffer.drop_field("flag"), fresh),
        "checkpoint, close and rewind": Case(lambda: play.rewind(f"c{next(names) % 2}"), play.add),
        "diskreplay tag": closed("tag", "good=true", "--episodes", ...),
        "diskreplay trim": closed("trim", "--episodes", ..., "--head", 1, "--yes"),
        "diskreplay delete": closed("delete", "--episodes", ..., "--yes"),
        "diskreplay fields": closed("fields", "--add", "flag=true", "--yes"),
        "diskreplay checkpoints --create": closed("checkpoints", "--create", "latest", "--yes"),
    }


def pass_cases(play: Play) -> Cases:
    """The calls and commands that must visit every step."""
    path, out, width = play.path, play.path.with_name(f"{play.path.name}-out"), dr.Field((), "f4")
    size, exported = len(play.buffer), out.with_suffix(".npz")

    def change() -> None:
        play.reopen()
        play.add()

    def closed(*words: Any) -> Case:
        def before() -> None:
            change()
            play.buffer.close()
            shutil.rmtree(out, ignore_errors=True)
            out.mkdir()

        return Case(command(*words), before, LINEAR)

    def rewards(episode: dr.Episode) -> Any:
        return episode["reward"]

    def fill() -> None:
        play.buffer.add_field("own", width, fill=rewards, replace=True)
        play.buffer.drop_field("own")

    play.buffer.close()
    command("export", path, exported, "--format", "npz")()
    return {
        "iterating episodes": Case(lambda: sum(1 for _ in play.buffer.episodes), change, LINEAR),
        "annotate": Case(lambda: play.buffer.annotate("value", rewards), change, LINEAR),
        "add_field of a function": Case(fill, change, LINEAR),
        "compact": Case(lambda: play.buffer.compact(), change, LINEAR),
        "diskreplay compact": closed("compact", path),
        "diskreplay repair": closed("repair", path, "--yes"),
        "diskreplay copy": closed("copy", path, out / "a"),
        "diskreplay rewrite": closed("rewrite", path, out / "a"),
        "diskreplay merge": closed("merge", path, out / "a"),
        "diskreplay split": closed("split", path, out / "a", out / "b", "--fractions", "1/1"),
        "diskreplay export": closed("export", path, out / "a.npz", "--format", "npz"),
        "diskreplay import": closed("import", exported, out / "a"),
        "clear": Case(lambda: play.buffer.clear(), lambda: (change(), play.add(size)), LINEAR),
    }


def by_used_streams(path: Path, size: int) -> Cases:
    """A thousand live steps, and streams that were each used for one episode."""
    names, buffer = count(), writer(path, capacity=1000)

    def add(size: int = 1) -> None:
        steps = {"x": np.zeros(size), "terminated": np.ones(size, bool)}
        buffer.add_batch(steps, streams=[f"run-{next(names)}" for _ in range(size)])

    def commit() -> None:
        add()
        buffer.flush()

    for _ in range(size // 1000):
        add(1000)
    commit()
    return {
        "add": Case(add, add),
        "flush": Case(buffer.flush, add),
        "a reader's refresh": Case(dr.open(path, "r").refresh, commit),
        "a reader's open and sample": Case(first_batch(path), commit),
    }


def by_streams(path: Path, size: int) -> Cases:
    buffer, steps = writer(path, capacity=200_000), {"x": np.zeros((size, 8))}

    def add() -> None:
        buffer.add(x=steps["x"][0])

    for _ in range(200_000 // size):
        buffer.add_batch(steps)
    buffer.flush()
    reader = dr.open(path, "r")
    return {
        "add_batch": Case(lambda: buffer.add_batch(steps), add, LINEAR),
        "add": Case(lambda: (add(), len(buffer)), add),
        "sample": Case(lambda: buffer.sample(256, offsets={"x": [0, 1]}), add),
        "flush": Case(buffer.flush, add),
        "a reader's refresh": Case(reader.refresh, lambda: (add(), buffer.flush())),
    }


def by_fields(path: Path, size: int) -> Cases:
    random = np.random.default_rng(0)
    steps = {f"f{number}": random.random(20_000, np.float32) for number in range(size)}
    few, buffer = {name: each[:100] for name, each in steps.items()}, writer(path)
    buffer.extend(steps)
    buffer.compact()

    def add() -> None:
        buffer.add({name: column[0] for name, column in few.items()})

    return {
        "extend": Case(lambda: buffer.extend(few), add, LINEAR),
        "sample": Case(lambda: buffer.sample(256), add, LINEAR),
        "sample of one field": Case(
            lambda: buffer.sample(256, fields="f0"), lambda: (add(), len(buffer))
        ),
        "flush": Case(buffer.flush, add, LINEAR),
    }


def by_mutable_width(path: Path, size: int) -> Cases:
    with dr.open(path, schema={"wide": dr.Field((size,), "float32", mutable=True)}) as buffer:
        wide = np.random.default_rng(0).random((20_000, size), np.float32)
        buffer.extend({"action": np.arange(20_000), "wide": wide})
    return {
        "a reader's open and sample of another field": Case(first_batch(path, fields="action"), int)
    }


def by_checkpoints(path: Path, size: int) -> Cases:
    play, names = Play(path), count()
    for _ in range(size):
        play.add()
        play.buffer.checkpoint(str(next(names)))
    return {
        "flush": Case(play.buffer.flush, play.add),
        "checkpoint": Case(lambda: play.buffer.checkpoint("latest"), play.add),
        "a reader's refresh": Case(dr.open(path, "r").refresh, play.commit),
        "checkpoints": Case(lambda: play.buffer.checkpoints, play.add, LINEAR),
        "diskreplay info": Case(command("info", path), play.commit, LINEAR),
    }


def by_stores(path: Path, size: int) -> Cases:
    plays = [Play(path / str(number)) for number in range(size)]
    for play in plays:
        play.add(1000)
        play.buffer.flush()
    many, commit = dr.open_many(path, refresh_every=None), plays[0].commit
    many.get(many.ids())  # The warm-up's batches would open the files of few stores out of many.
    return {
        "sample of 8": Case(lambda: many.sample(8), lambda: (commit(), many.refresh())),
        "refresh": Case(many.refresh, commit, LINEAR),
        "open_many": Case(lambda: dr.open_many(path).close(), commit, LINEAR),
        "diskreplay info": Case(command("info", path), commit, LINEAR),
    }


SIZES = {
    "steps": (partial(by_steps, store_cases), 100_000),
    "steps-edits": (partial(by_steps, editing_cases), 100_000),
    "steps-passes": (partial(by_steps, pass_cases), 10_000),
    "episodes": (partial(by_episodes, store_cases, 400_000), 4000),
    "episodes-edits": (partial(by_episodes, editing_cases, 400_000), 4000),
    "episodes-passes": (partial(by_episodes, pass_cases, 20_000), 200),
    "used-streams": (by_used_streams, 50_000),
    "streams": (by_streams, 1000),
    "fields": (by_fields, 30),
    "mutable-width": (by_mutable_width, 77),
    "checkpoints": (by_checkpoints, 200),
    "stores": (by_stores, 10),
}
