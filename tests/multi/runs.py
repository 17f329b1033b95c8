"""Sources of every kind over three stores, built the same way in each run."""

import json

import numpy as np

import diskreplay as dr
from tests.multi.stores import fill

SAMPLERS = {
    "uniform": dr.Uniform(),
    "prioritized": dr.Prioritized(beta_steps=40),
    "epochs": dr.Epochs(),
    "pooled": dr.Epochs(pool=2000),
}

# Each is given the buffer, a reader of another store, and a set of two more.
BUILDS = {
    "buffer": lambda buf, demos, many: buf,
    "view": lambda buf, demos, many: buf.view(last=50),
    "whole view": lambda buf, demos, many: buf.view(),
    "view of a view": lambda buf, demos, many: buf.view(where="length>15").view(last=40, seed=3),
    "mix": lambda buf, demos, many: dr.mix([demos, buf], [0.7, 0.3], shuffle=True),
    "mix of views": lambda buf, demos, many: dr.mix([demos.view(episodes=[1]), buf.view(last=30)]),
    "nested mix": lambda buf, demos, many: dr.mix([dr.mix([many, demos], [2, 1]), buf], [5, 2]),
    "view of a mix": lambda buf, demos, many: dr.mix([many, demos, buf]).view(last=100),
}
SETS = {
    "set": lambda buf, demos, many: many,
    "view of a set": lambda buf, demos, many: many.view(episodes=many.episodes.table()["id"][1:]),
}


def record(root, sampler=None):
    for number, name in enumerate(["online", "demos", "fleet/a", "fleet/b"]):
        fill(f"{root}/{name}", 1000 * number, [10, 30, 20], sampler=sampler, seed=number)
        with dr.open(f"{root}/{name}") as buf:
            buf.update_priorities(buf.ids(), 1.0 + np.arange(60) % 7)


def opened(root, stack, **options):
    """The readers have no seed, so only a saved state can make two runs agree."""
    return (
        stack.enter_context(dr.open(f"{root}/online", **options)),
        stack.enter_context(dr.open(f"{root}/demos", "r")),
        stack.enter_context(dr.open_many(f"{root}/fleet")),
    )


def contents(batch):
    return batch["action"].tolist(), batch.ids.tolist(), batch.weights.tolist()


def draws(source, count=12):
    return [contents(source.sample(7)) for _ in range(count)]


def through_json(state):
    again = json.loads(json.dumps(state, allow_nan=False))
    assert again == state
    return again


class Peek:
    """A connector that draws from its reader."""

    def bind(self, reader):
        self.reader = reader

    def __call__(self, batch):
        batch["action"] = batch["action"] + 10_000 * self.reader.sample(batch.size)["action"]
        return batch
