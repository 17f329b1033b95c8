"""Many kinds of draw from many kinds of store, as digests.

It uses only the public interface, so that any release can run it. This made `draws-2.json`:

    PYTHONPATH=<release 2.0> python tests/core/draws.py > tests/core/draws-2.json
"""

import hashlib
import json
import os
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

import diskreplay as dr

STREAMS = 3
# Steps to keep. Draws change their method at 2**15 steps, and the index at about 1 and 2 MB.
SIZES = {"small": 1500, "large": 36_000, "paged": 70_000}


class Recent(dr.Sampler):
    def propose(self, n, size, rng):
        return np.maximum(rng.integers(size, size=n), rng.integers(size, size=n))

    def weights(self, ranks, size):
        return 1 / (ranks + 1)


SAMPLERS = {
    "uniform": dr.Uniform(),
    "prioritized": dr.Prioritized(beta_steps=50),
    "epochs": dr.Epochs(),
    "pool": dr.Epochs(pool="40KB"),
    "own": Recent(),
}
KEEPING = {
    "steps": {"eviction": dr.Reservoir("step")},
    "episodes": {"eviction": dr.Reservoir("episode")},
    "max_uses": {"max_uses": 2},
}
DRAWS = {
    "steps": lambda source: source.sample(32),
    "distinct": lambda source: source.sample(300, replace=False),
    "n_step": lambda source: source.sample(16, n_step=3, gamma=0.5, stack=4),
    "offsets": lambda source: source.sample(16, offsets={"action": [-2, 0, 5]}),
    "sequences": lambda source: source.sample_sequences(8, 6),
    "padded": lambda source: source.sample_sequences(8, 9, pad=True, burn_in=2, stack=2),
    "across": lambda source: source.sample_sequences(4, 30, across_episodes=True),
    "strided": lambda source: source.sample_sequences(8, 4, stride=3),
    "rare": lambda source: source.sample_sequences(8, 45),
    "impossible": lambda source: source.sample_sequences(2, 5000),
    "few groups": lambda source: source.sample_groups(3, "label", size=5),
    "many groups": lambda source: source.sample_groups(6, "group"),
    "full groups": lambda source: source.sample_groups(6, "group", size=5, replace=True),
    "episodes": lambda source: source.sample_episodes(3),
}


def add(buffer, rounds):
    """A step's values follow from how many came before. Few episodes are long."""
    added = int(buffer.stats()["added"])
    t = (added + np.arange(rounds * STREAMS)).reshape(rounds, STREAMS)
    noise = t * t % 1009
    is_last = (noise % 7 == 0) & (t % 9000 > 170)
    for stream, (own, lasts) in enumerate(zip(t.T, is_last.T, strict=True)):
        obs = (added // STREAMS + np.arange(rounds + 1, dtype=np.float32)) * (stream + 1)
        steps = {"obs": obs[:-1], "next_obs": obs[1:], "action": own, "terminated": lasts}
        steps |= {"reward": (own % 8).astype(np.float32), "label": own % 5, "group": own // 5}
        for part in np.array_split(np.arange(rounds), rounds // 2000 + 1):
            some = {name: column[part] for name, column in steps.items()}
            buffer.extend(some, stream=stream, priority=1.0 + own[part] % 13)


def change(buffer, rounds):
    add(buffer, rounds)
    ids = buffer.ids()
    buffer.delete(ids[5::997])
    buffer.update_priorities(ids[::89], ids[::89] % 50)
    buffer.update(ids[::401], label=7)


def digest(drawn):
    """Weights are rounded, as another machine's `pow` may differ in the last place."""
    hashed = hashlib.sha256()
    for batch in drawn if isinstance(drawn, list) else [drawn]:
        arrays = [batch.ids, batch.episode_ids, batch.weights.astype(np.float16)]
        for array in arrays + [batch[name] for name in sorted(batch)]:
            hashed.update(repr(array.shape).encode() + array.tobytes())
    return hashed.hexdigest()[:6]


def outcome(draw, source):
    try:
        return digest(draw(source))
    except (dr.NotEnoughData, dr.UsageError) as error:
        return type(error).__name__[:6]


def draw_all(source):
    """One word for each of `DRAWS`."""
    return " ".join(outcome(draw, source) for draw in DRAWS.values())


def views_of(source):
    episodes = source.episodes.table()["id"]
    return {
        "newest": source.view(last=len(source) // 3),
        "chosen": source.view(episodes=episodes[::2], seed=4),
    }


def filled(path, size, **options):
    schema = {"label": dr.Field((), "int64", mutable=True)}
    buffer = dr.open(path, capacity=size, seed=size, schema=schema, flush_every=None, **options)
    add(buffer, size * 2 // 5)
    return buffer


def one_store(folder, size, **options):
    path, found = folder / "store", {}
    with filled(path, size, **options) as buffer:
        found["full"] = draw_all(buffer)
        views = views_of(buffer)
        found |= {name: draw_all(view) for name, view in views.items()}
        change(buffer, 40)
        found["changed"] = draw_all(buffer)
        found |= {f"{name}, changed": draw_all(view) for name, view in views.items()}
    with dr.open(path, flush_every=None, **options) as buffer:
        found["reopened"] = draw_all(buffer)
        change(buffer, size // 6)
        found["turned over"] = draw_all(buffer)
    with dr.open(path, "r", seed=2, sampler=options.get("sampler")) as reader:
        found["reader"] = draw_all(reader)
    return found


def several_stores(folder, size, sampler):
    with ExitStack() as stack:
        paths = [folder / f"store-{number}" for number in range(2)]
        writers = [
            stack.enter_context(filled(path, each, sampler=sampler))
            for path, each in zip(paths, (size, 900), strict=True)
        ]
        for writer in writers:
            change(writer, 10)
            writer.flush()
        many = stack.enter_context(dr.open_many(paths, sampler=sampler, seed=3, refresh_every=None))
        mixed = dr.mix([writers[0], many], [2, 1], shuffle=True)
        sources = {"set": many, "mix": mixed}
        sources |= {f"{name} of set": view for name, view in views_of(many).items()}
        sources |= {f"{name} of mix": view for name, view in views_of(mixed).items()}
        found = {name: draw_all(source) for name, source in sources.items()}
        change(writers[0], 30)
        writers[0].flush()
        many.refresh()
        return found | {f"{name}, changed": draw_all(each) for name, each in sources.items()}


def _cases():
    for scale, size in SIZES.items():
        for name, sampler in SAMPLERS.items():
            yield f"{scale}-{name}", partial(one_store, size=size, sampler=sampler)
            if scale != "paged":
                yield f"{scale}-{name}-sets", partial(several_stores, size=size, sampler=sampler)
        for name, options in KEEPING.items():
            yield f"{scale}-{name}", partial(one_store, size=size, **options)


# Each takes an empty folder, and gives the digests of each stage.
CASES = dict(_cases())

if __name__ == "__main__":
    os.fsync = lambda descriptor: None
    digests = {}
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            digests[name] = case(Path(folder))
    print(json.dumps(digests, indent=1))
