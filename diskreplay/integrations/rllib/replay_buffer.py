"""An episode replay buffer that keeps its steps in a store."""

import itertools
import json
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.utils import metrics as names
from ray.rllib.utils.replay_buffers.episode_replay_buffer import EpisodeReplayBuffer
from ray.rllib.utils.replay_buffers.prioritized_episode_buffer import PrioritizedEpisodeReplayBuffer

from diskreplay.base import checks
from diskreplay.batch import Array
from diskreplay.buffer import Buffer
from diskreplay.errors import NotEnoughData, UsageError
from diskreplay.integrations import credentials, saves
from diskreplay.integrations.attachment import Attachment, Trainer, builder
from diskreplay.integrations.rllib import episodes as convert
from diskreplay.options import Prioritized, Uniform
from diskreplay.view import store_of

_RLLIB = Trainer(
    "rllib", "build the algorithm from on_disk(config, NEW_PATH), and call its restore_from_path"
)
_LEAST_PRIORITY = 1e-12  # As in the stock buffer.
_MOST_FRUITLESS_DRAWS = 10_000
# RLlib hands TD errors only to this class's instances. Its signatures disagree with its bases'.
_Prioritized: Any = PrioritizedEpisodeReplayBuffer


class DiskEpisodeReplayBuffer(_Prioritized):
    """An RLlib replay buffer of single-agent episodes, uniform or prioritized, kept in a store.

    Args:
        capacity: the most steps to keep. The oldest are evicted first.
        path: the store's path or URL. An existing store is added to.
        alpha: the exponent of the priorities. With 0, sampling is uniform.
        beta: the exponent of the importance weights, unless `sample` is given one.
        connectors: diskreplay connectors to run on every sample. Their state is saved in the store.
        keep_saves: how many of the newest saves can be restored. By default all can.
        seed, compression, cache, cache_dir, flush_every, storage_options: passed to `dr.open`.

    Raises: `UsageError` if `path` is missing, or for an unknown option.
    """

    def __init__(
        self,
        capacity: int = 10_000,
        *,
        path: str | os.PathLike[str] | None = None,
        alpha: float = 0.0,
        beta: float = 0.4,
        connectors: Iterable[Any] = (),
        keep_saves: int | None = None,
        seed: int | None = None,
        compression: Any = None,
        cache: int | str = "512MB",
        cache_dir: str | os.PathLike[str] | None = None,
        flush_every: float | None = 5.0,
        storage_options: Mapping[str, Any] | None = None,
        batch_size_B: int = 16,
        batch_length_T: int = 0,
        metrics_num_episodes_for_smoothing: int = 100,
        **refused: Any,
    ) -> None:
        for name in refused:
            raise UsageError(f"DiskEpisodeReplayBuffer cannot honour the option {name!r}")
        if path is None:
            raise UsageError("DiskEpisodeReplayBuffer needs a path in replay_buffer_config")
        # The prioritized class would allocate its trees.
        EpisodeReplayBuffer.__init__(
            self,
            checks.whole("capacity", int(capacity) if _is_whole_float(capacity) else capacity),
            batch_size_B=batch_size_B,
            batch_length_T=batch_length_T,
            metrics_num_episodes_for_smoothing=metrics_num_episodes_for_smoothing,
        )
        prioritized = Prioritized(alpha, beta, _LEAST_PRIORITY)
        self._is_prioritized = prioritized.alpha > 0
        options: dict[str, Any] = {"sampler": prioritized if self._is_prioritized else Uniform()}
        options |= {"cache": cache, "cache_dir": cache_dir, "flush_every": flush_every}
        options |= {"seed": seed, "compression": compression, "storage_options": storage_options}
        self._attachment = Attachment(_RLLIB, path, options, connectors)
        _withhold_from_checkpoints()
        self._keep_saves = saves.checked_keep_saves(keep_saves)
        self.rng = np.random.default_rng(None if seed is None else checks.seed(seed))
        self._streams: dict[str, tuple[int, int]] = {}  # Open episodes: their stream and next `t`.
        self._drawn: Array = np.zeros(0, np.int64)

    @property
    def store(self) -> Buffer:
        """The open `dr.Buffer`. It is read-only until the first `add`."""
        return self._attachment.reader()

    def add(self, episodes: Any, weight: float | None = None) -> None:
        """Adds episodes or fragments. A fragment with a known `id_` continues its episode.

        `weight` is the priority of the new steps.

        Raises: `UsageError` for anything but a `SingleAgentEpisode`; `LockedError` if the store has
        another writer.
        """
        fragments, store = convert.single_agent(episodes), self._attachment.writer(self.capacity)
        for fragment in fragments:
            stream, t = self._streams.get(fragment.id_) or (self._free_stream(), -1)
            if t != fragment.t_started:
                store.end_episode(stream)
            if len(fragment):
                store.extend(convert.steps_of(fragment), stream=stream, priority=weight)
            self._streams[fragment.id_] = stream, fragment.t_started + len(fragment)
            if fragment.is_done:
                del self._streams[fragment.id_]

    def sample(
        self,
        num_items: int | None = None,
        *,
        batch_size_B: int | None = None,
        batch_length_T: int | None = None,
        n_step: int | tuple[int, int] | None = None,
        beta: float | None = None,
        gamma: float = 0.99,
        lookback: int = 0,
        min_batch_length_T: int = 0,
        to_numpy: bool = False,
        sample_episodes: bool = True,
        **refused: Any,
    ) -> list[Any]:
        """Samples `num_items` transitions, or sequences of up to `batch_length_T` steps.

        Sequences are sampled until they have `num_items` steps in total. `n_step` may be a pair
        `(low, high)`, from which each transition gets its own value, with `high` excluded.

        Returns: a list with a `SingleAgentEpisode` for each transition or sequence.

        Raises: `NotEnoughData` if there is nothing to sample; `UsageError` for an unsupported
        option, or for sequences with priorities or `n_step`.
        """
        for name, value in {**refused, "sample_episodes=False": not sample_episodes}.items():
            if value:
                raise UsageError(f"DiskEpisodeReplayBuffer.sample cannot honour {name}")
        count = checks.whole("num_items", num_items or batch_size_B or self.batch_size_B)
        if not self._attachment.exists():
            raise NotEnoughData("the replay buffer has no steps yet")
        if length := self.batch_length_T if batch_length_T is None else batch_length_T:
            drawn = self._sequences(count, length, n_step or 1, lookback, min_batch_length_T)
        else:
            drawn = self._transitions(count, n_step or 1, gamma, beta)
        self.sampled_timesteps += count
        return [episode.to_numpy() for episode in drawn] if to_numpy else drawn

    def update_priorities(self, priorities: Any, module_id: Any = None) -> None:
        """Sets the priorities of the last sample's steps from their TD errors, if `alpha` > 0.

        Raises: `UsageError` if there is not one value for each of those steps.
        """
        if not self._is_prioritized:
            return
        values = np.abs(checks.as_array(priorities)).ravel()
        if len(values) != len(self._drawn):
            raise UsageError(f"got {len(values)} priorities for a draw of {len(self._drawn)} steps")
        self.store.update_priorities(self._drawn, values)

    def get_state(self) -> dict[str, Any]:
        """Makes a checkpoint in the store. No step is copied.

        Returns: a small dict that names the checkpoint, for `set_state`.
        """
        state = self._attachment.save(self.capacity, self._keep_saves)
        state["rng"] = json.dumps(self.rng.bit_generator.state)  # Too wide for msgpack.
        return state | {"sampled_timesteps": self.sampled_timesteps}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Restores a state from `get_state`. The store is rewound to it at the next `add`.

        Raises: `UsageError` if the state was saved by another kind of buffer, or a later release.
        """
        self._attachment.load(saves.checked(state, "DiskEpisodeReplayBuffer"))
        self.rng.bit_generator.state = json.loads(state["rng"])
        self.sampled_timesteps = state["sampled_timesteps"]
        self._streams, self._drawn = {}, self._drawn[:0]

    def close(self) -> None:
        """Commits and closes the store. A later call opens it again."""
        self._attachment.close()

    def __len__(self) -> int:
        return self.get_num_timesteps()

    def get_num_timesteps(self, module_id: Any = None) -> int:
        """Counts the steps in the store."""
        return self._count("live")

    def get_num_episodes(self, module_id: Any = None) -> int:
        """Counts the episodes in the store."""
        return self._count("live_episodes")

    def get_added_timesteps(self, module_id: Any = None) -> int:
        """Counts the steps that were ever added."""
        return self._count("added")

    def get_num_episodes_evicted(self, module_id: Any = None) -> int:
        """Counts the episodes that are no longer in the store."""
        return self._count("next_episode") - self._count("live_episodes")

    def get_metrics(self) -> Any:
        """Reports the counts of stored, added, evicted and sampled steps, under RLlib's names."""
        counts = {
            names.NUM_ENV_STEPS_STORED: self.get_num_timesteps(),
            names.NUM_EPISODES_STORED: self.get_num_episodes(),
            names.NUM_ENV_STEPS_ADDED_LIFETIME: self.get_added_timesteps(),
            names.NUM_ENV_STEPS_EVICTED_LIFETIME: self._count("evicted"),
            names.NUM_ENV_STEPS_SAMPLED_LIFETIME: self.sampled_timesteps,
        }
        for name, count in counts.items():
            self.metrics.log_value(name, count, reduce="item")
        return self.metrics.reduce()

    def _count(self, counter: str) -> int:
        """`stats` would list the store's files, on every training step."""
        if not self._attachment.exists():
            return 0
        return store_of(self.store).counters()[counter]

    def _free_stream(self) -> int:
        """Streams are used again, so that there are only as many as there are environments."""
        taken = {stream for stream, _ in self._streams.values()}
        return next(stream for stream in itertools.count() if stream not in taken)

    def _transitions(self, count: int, n_step: Any, gamma: float, beta: float | None) -> list[Any]:
        batches = [
            self.store.sample(size, n_step=n, gamma=gamma, beta=beta, offsets={"t": [0, n - 1]})
            for n, size in self._horizons(count, n_step)
        ]
        self._drawn = np.concatenate([batch.ids for batch in batches])
        return [episode for batch in batches for episode in convert.transitions(batch)]

    def _horizons(self, count: int, n_step: Any) -> list[tuple[int, int]]:
        """Each value of `n_step` in a draw, and how many steps have it."""
        if not isinstance(n_step, tuple | list):
            return [(checks.whole("n_step", n_step), count)]
        bounds = [checks.whole("n_step", bound) for bound in n_step]
        if len(bounds) != 2 or bounds[0] >= bounds[1]:
            raise UsageError(f"n_step must be a number or (low, high), not {n_step!r}")
        return sorted(Counter(self.rng.integers(bounds[0], bounds[1], count).tolist()).items())

    def _sequences(
        self, count: int, length: int, n_step: Any, lookback: int, longer_than: int
    ) -> list[Any]:
        if self._is_prioritized or n_step != 1:
            option = "alpha" if self._is_prioritized else "n_step"
            raise UsageError(f"a recurrent module's sequences cannot be drawn with {option}")
        fields = {name.partition("/")[0] for name in self.store.schema}
        offsets = dict.fromkeys(fields, range(-lookback, length))
        drawn, fruitless = [], 0
        while count > 0:
            batch = self.store.sample(-(-count // length), offsets=offsets)
            for row, size in enumerate(batch.valid["t"][:, lookback:].sum(axis=1).tolist()):
                fruitless += 1
                if size > longer_than:
                    drawn.append(convert.sequence(batch, row, lookback))
                    count, fruitless = count - size, 0
            if fruitless > _MOST_FRUITLESS_DRAWS:
                raise NotEnoughData(f"no sequence is longer than the burn-in of {longer_than}")
        return drawn


def _withhold_from_checkpoints() -> None:
    """An algorithm saves its config, as do the env runners and learners that it builds next."""
    algorithm = builder(Algorithm, "setup")
    config: Any = algorithm and algorithm.config
    if config is not None and "path" in config.replay_buffer_config:
        # The config is frozen, and is the algorithm's own copy.
        vars(config)["replay_buffer_config"] = credentials.withhold(config.replay_buffer_config)


def _is_whole_float(value: Any) -> bool:
    return isinstance(value, float) and value.is_integer()
