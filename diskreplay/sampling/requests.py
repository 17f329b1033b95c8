"""The kinds of draw. Each is made once for a set of options, and says how to choose and to read."""

from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.kernels.choosing import ones
from diskreplay.sampling.groups import GroupShape
from diskreplay.sampling.population import Population
from diskreplay.sampling.reading import Reach, Reading, checked_fields, checked_length
from diskreplay.sampling.sampler import choose_episodes, choose_steps


class Request(Protocol):
    def choose(self, population: Population, n: int, beta: Any, /) -> tuple[Array, Array]:
        """Places or records, and a weight for each row. Only a generator moves."""

    def read(self, population: Population, chosen: Array, weights: Array, /) -> tuple[Any, Array]:
        """The batch or the episodes, and the places of the steps that count as drawn."""


@dataclass(frozen=True)
class Steps:
    OPTIONS: ClassVar[tuple[str, ...]] = "n_step", "gamma", "stack", "offsets", "fields", "replace"

    reading: Reading
    reach: Reach
    replace: bool

    @classmethod
    def checked(cls, *options: Any) -> "Steps":
        reading = Reading.checked(*options[:-1])
        return cls(reading, reading.reach, bool(options[-1]))

    def choose(self, population: Population, n: int, beta: Any) -> tuple[Array, Array]:
        names = population.plan(self.reading).names
        return choose_steps(population, n, self.reach, self.replace, beta, names)

    def places(self, population: Population, chosen: Array) -> Array:
        return chosen

    def read(self, population: Population, chosen: Array, weights: Array) -> tuple[Any, Array]:
        batch = population.read(chosen, self.reading)
        batch.weights = weights
        return batch, chosen


@dataclass(frozen=True)
class Sequences(Steps):
    """`run` is the reach of the sequence alone, without the frames of its first stack."""

    OPTIONS = "length", "pad", "across_episodes", "fields", "stack", "burn_in", "stride"

    run: Reach

    @classmethod
    def checked(cls, *options: Any) -> "Sequences":
        length, pad, across, fields, stack, burn_in, stride = options
        length, burn_in = checked_length("length", length), checked_length("burn_in", burn_in, 0)
        run = Reach(burn_in, length - 1, not pad, bool(across), length)
        stack = None if stack is None else checked_length("stack", stack)
        back, stride = burn_in + (stack or 1) - 1, checked_length("stride", stride)
        reading = Reading(stack=stack, fields=checked_fields(fields), marks_firsts=run.across)
        return cls(reading, run._replace(back=back, stride=stride), True, run)

    def choose(self, population: Population, n: int, beta: Any) -> tuple[Array, Array]:
        if self.run.across and population.names_episodes:
            raise UsageError("across_episodes would leave a view of chosen episodes")
        population.allow(self.reach)
        return super().choose(population, n, beta)

    def places(self, population: Population, chosen: Array) -> Array:
        return population.walk(chosen, self.run)

    def read(self, population: Population, chosen: Array, weights: Array) -> tuple[Any, Array]:
        batch = population.read(places := population.walk(chosen, self.run), self.reading)
        batch.weights, batch.burn_in = weights, self.run.back
        return batch, places[:, self.run.back :].ravel()


@dataclass(frozen=True)
class Groups:
    by: str
    shape: GroupShape
    reading: Reading

    def choose(self, population: Population, n: int, beta: Any) -> tuple[Array, Array]:
        population.plan(self.reading)
        return population.draw_groups(self.by, n, self.shape), ones(n)

    def read(self, population: Population, chosen: Array, weights: Array) -> tuple[Any, Array]:
        batch = population.read(chosen, self.reading)
        batch.weights = weights
        return batch, chosen.ravel()


class WholeEpisodes:
    def choose(self, population: Population, n: int, beta: Any) -> tuple[Array, Array]:
        if any(part.names_steps for part in population.parts.values()):
            raise UsageError("a view with steps= has no whole episodes to sample; use where=")
        return choose_episodes(population, n), ones(n)

    def read(self, population: Population, chosen: Array, weights: Array) -> tuple[Any, Array]:
        episodes = population.episodes(chosen, lambda part, own: part.read_episode(own))
        for episode in episodes:
            episode.weights = np.ones(episode.size, np.float32)
        return episodes, population.find(np.concatenate([each.ids for each in episodes]))
