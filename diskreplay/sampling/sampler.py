"""One source of draws: a generator, and the progress of beta and of the current pass."""

from typing import Any, Self

import numpy as np

from diskreplay.batch import Array
from diskreplay.native.rng import derive_seed, new_generator
from diskreplay.options import Epochs, Prioritized, Sampler
from diskreplay.sampling.epochs import Pass, Shuffler
from diskreplay.sampling.picker import Picker
from diskreplay.sampling.samplers import draw_prioritized, draw_uniform, importance_weights

_GENERATOR, _CHILDREN, _CONNECTORS = 1, 2, 3

Mark = tuple[Any, int, Pass]


class Drawer:
    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.generator = new_generator(derive_seed(seed, _GENERATOR))
        self.calls = 0
        self._children = 0
        self._for_connectors: Drawer | None = None
        self._pass = Pass()
        self._shuffler = Shuffler()

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Drawer":
        drawer = cls(stored["seed"])
        drawer.rewind((stored["generator"], int(stored["calls"]), Pass(*stored["pass"])))
        drawer._children = int(stored["children"])
        drawer._for_connectors = stored["connectors"] and cls.from_json(stored["connectors"])
        return drawer

    def to_json(self) -> dict[str, Any]:
        state: dict[str, Any] = {
            "seed": self.seed,
            "generator": int(self.generator[0]),
            "calls": self.calls,
        }
        state["connectors"] = self._for_connectors and self._for_connectors.to_json()
        return state | {"children": self._children, "pass": self._pass}

    def child(self, seed: int | None = None) -> Self:
        """An independent drawer, for a view. Taking one changes none of our draws."""
        self._children += seed is None
        labels = (self.seed, _CHILDREN, self._children) if seed is None else (seed,)
        return self.reseeded(derive_seed(*labels))

    def reseeded(self, seed: int) -> Self:
        """A drawer with another random sequence, whose beta goes on from ours."""
        drawer = type(self)(seed)
        drawer.calls = self.calls
        return drawer

    def for_connectors(self) -> "Drawer":
        """What connectors draw with. It is stored with us, so their draws resume exactly too."""
        self._for_connectors = self._for_connectors or Drawer(derive_seed(self.seed, _CONNECTORS))
        return self._for_connectors

    def mark(self) -> Mark:
        return self.generator[0], self.calls, self._pass

    def rewind(self, mark: Mark) -> None:
        self.generator[0], self.calls, self._pass = mark
        self._shuffler = Shuffler()  # It may have listed a pass that now never began.

    def draw(self, picker: Picker, sampler: Sampler, beta: float | None) -> Array:
        """Fill the picker's batch, and return its weights."""
        if isinstance(sampler, Prioritized):
            tree = picker.index.priorities.tree(sampler.alpha, sampler.eps)
            draw_prioritized(picker, self.generator, tree)
            beta = self._annealed(sampler) if beta is None else beta
            self.calls += 1
            return importance_weights(tree, picker.picked, beta, sampler.normalize == "batch")
        if isinstance(sampler, Epochs):
            self._pass = self._shuffler.draw(picker, self.generator, self._pass)
        else:
            draw_uniform(picker, self.generator)
        return np.ones(len(picker.picked), np.float32)

    def _annealed(self, sampler: Prioritized) -> float:
        progress = min(self.calls / sampler.beta_steps, 1.0) if sampler.beta_steps else 0.0
        return sampler.beta + (1.0 - sampler.beta) * progress
