"""The class that d3rlpy takes as `dataset` and as `buffer`."""

import inspect
import os
import weakref
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any, BinaryIO, NoReturn

import numpy as np
from d3rlpy import dataset as d3
from d3rlpy.constants import ActionSpace

import diskreplay as dr
from diskreplay.base import checks
from diskreplay.base.urls import absolute_url
from diskreplay.batch import map_leaves
from diskreplay.integrations.d3rlpy.batches import Lazy, Reader
from diskreplay.reading.source import Source
from diskreplay.schema.nesting import is_under

_BLOCK = 2**16


class DiskReplayBuffer(d3.ReplayBufferBase):
    """A d3rlpy replay buffer that keeps its steps in a store, for `fit` and `fit_online`.

    Each batch is read in one call. Sampling needs the fields `obs`, `action` and `reward`.

    Args:
        source: a buffer, a view, the result of `dr.open_many` or `dr.mix`, or a store's path or
            URL. A path or URL is opened read-only until the first `append`.
        env: the environment, which gives the kind and number of actions. Without it they are
            inferred from the stored actions.
        options: arguments of `dr.open`, if `source` is a path or URL.

    Raises: `UsageError` for any other kind of source, or an unknown option.
    """

    def __init__(self, source: Any, *, env: Any = None, **options: Any) -> None:
        is_address = isinstance(source, str | os.PathLike)
        if not (is_address or isinstance(source, Source)):
            raise dr.UsageError(
                "DiskReplayBuffer takes a path, a buffer, a view, or the result of open_many or "
                f"mix, not {type(source).__name__}"
            )
        known = list(inspect.signature(dr.open).parameters)[1:] if is_address else []
        if unknown := sorted(options.keys() - set(known)):
            raise dr.UsageError(
                f"DiskReplayBuffer does not take {', '.join(unknown)}; with an address, it takes "
                "the arguments of dr.open"
            )
        self._address: Any = absolute_url(source) if is_address else None
        self._options, self._env = options, env
        self._source: Any = None if is_address else source
        self._is_writing = not is_address
        self._reading: Reader | None = None
        self._held: _Held | None = None
        self._info: d3.DatasetInfo | None = None
        self._unfinished: tuple[int, int] | None = None  # Episodes: all, and not terminated.

    @property
    def source(self) -> Any:
        """The open store or other source. For a path, the first `append` replaces it."""
        if self._source is None:
            options: dict[str, Any] = self._options | {"mode": "r", "limit": None}
            self._source = dr.open(self._address, **options)
        return self._source

    def close(self) -> None:
        """Ends the open episode. If this object opened the store, commits and closes it."""
        self.clip_episode(False)
        if self._address is not None and self._source is not None:
            self._source.close()
            self._source, self._reading, self._is_writing = None, None, False

    def append(self, observation: Any, action: Any, reward: Any) -> None:
        """Adds a step. It is stored once the next call shows whether it ends its episode.

        Raises: `UsageError` if the source is read-only; `LockedError` if the store has another
        writer.
        """
        store = self._writer()
        if self._held is None or self._held.store is not store:
            self._held = _Held(store)
            weakref.finalize(self, self._held.end_if_open)  # Also at exit, before the store closes.
        observation = tuple(observation) if isinstance(observation, list) else observation
        self._held.replace(deepcopy({"obs": observation, "action": action, "reward": reward}))

    def clip_episode(self, terminated: bool) -> None:
        """Ends the open episode, as terminated or else as truncated."""
        if self._held is not None and self._held.end(terminated):
            self._unfinished = None

    def append_episode(self, episode: Any) -> None:
        """Adds a whole d3rlpy episode, after ending any open one."""
        self.clip_episode(False)
        many = episode.observations
        for t in range(episode.size()):
            observation = many[t] if isinstance(many, np.ndarray) else [part[t] for part in many]
            self.append(observation, episode.actions[t], episode.rewards[t])
        self.clip_episode(episode.terminated)

    def sample_transition(self) -> Any:
        """Samples one `Transition`."""
        return self.sample_transition_batch(1).transitions[0]

    def sample_transition_batch(self, batch_size: int) -> Any:
        """Samples transitions with the store's sampler.

        Returns: a `TransitionMiniBatch`.

        Raises: `NotEnoughData` if no step is terminal or has a next step; `UsageError` if the store
        lacks a field that d3rlpy needs.
        """
        return self._reader().transitions(checks.whole("batch_size", batch_size))

    def sample_trajectory(self, length: int) -> Any:
        """Samples one `PartialTrajectory` of `length` steps."""
        batch = self.sample_trajectory_batch(1, length)
        parts = {name: value for name, value in vars(batch).items() if name != "length"}
        own: dict[str, Any] = {
            name: [each[0] for each in value] if isinstance(value, list) else value[0]
            for name, value in parts.items()
        }
        own["timesteps"] = own["timesteps"].astype(np.int64)
        return d3.PartialTrajectory(**own, length=length)

    def sample_trajectory_batch(self, batch_size: int, length: int) -> Any:
        """Samples trajectories of `length` steps, padded with zeros in front.

        Returns: a `TrajectoryMiniBatch`.

        Raises: the errors of `sample_transition_batch`.
        """
        sizes = checks.whole("batch_size", batch_size), checks.whole("length", length)
        return self._reader().trajectories(*sizes)

    @property
    def episodes(self) -> Sequence[Any]:
        """The episodes, as a sequence that reads each one when it is indexed."""
        ids = self.source.episodes.ids().tolist()
        return Lazy(lambda index: self._reader().episode(ids[index]), len(ids))

    def size(self) -> int:
        """Counts the episodes."""
        return len(self.source.episodes)

    @property
    def transition_count(self) -> int:
        """The number of steps, less the last of each episode that did not terminate."""
        # `fit_online` asks at every step, so the episodes are listed only when they change.
        if self._unfinished is None or self._unfinished[0] != self.size():
            endings = self.source.episodes.table()["ended"]
            self._unfinished = len(endings), int((endings != "terminated").sum())
        return len(self.source) - self._unfinished[1]

    @property
    def transition_picker(self) -> Any:
        """d3rlpy's default picker, whose transitions the batches match."""
        return d3.BasicTransitionPicker()

    @property
    def trajectory_slicer(self) -> Any:
        """d3rlpy's default slicer, whose trajectories the batches match."""
        return d3.BasicTrajectorySlicer()

    @property
    def dataset_info(self) -> Any:
        """The signatures and the action space, from `env` or else from the stored steps."""
        if self._info is None:
            if self._env is not None:
                self._info = d3.create_fifo_replay_buffer(1, env=self._env).dataset_info
            else:
                self._info = self._info_from_steps()
        return self._info

    def dump(self, f: BinaryIO) -> None:
        """Writes every episode to an open file, in d3rlpy's HDF5 format."""
        d3.dump(self.episodes, f)

    @property
    def buffer(self) -> NoReturn:
        """Is not supported, since the steps are on disk. Use `episodes` or `source`."""
        raise dr.UsageError("the steps are on disk; read them through `episodes` or `source`")

    @classmethod
    def from_episode_generator(cls, *arguments: Any, **options: Any) -> NoReturn:
        """Is not supported. Call `append_episode` for each episode instead."""
        raise dr.UsageError("make a DiskReplayBuffer of a path, and call append_episode for each")

    @classmethod
    def load(cls, *arguments: Any, **options: Any) -> NoReturn:
        """Is not supported. `diskreplay import` turns a dump into a store."""
        raise dr.UsageError("turn a dump into a store with: diskreplay import FILE STORE")

    def _reader(self) -> Reader:
        self._reading = self._reading or Reader(self.source)
        return self._reading

    def _writer(self) -> dr.Buffer:
        if not self._is_writing:
            writer = dr.open(self._address, **self._options)
            self.close()
            self._source, self._is_writing = writer, True
            if self._options.get("mode") != "r":  # After `close`, it must not rewind again.
                self._options |= {"mode": "a", "checkpoint": None}
        if not isinstance(self._source, dr.Buffer):
            raise dr.UsageError(f"a {type(self._source).__name__} only reads; append to a buffer")
        return self._source

    def _info_from_steps(self) -> Any:
        self._reader()
        if not (episodes := self.episodes):
            raise dr.NotEnoughData("the store has no steps")
        first, source = episodes[0], self.source
        space, size = d3.detect_action_space(first.actions), first.actions.shape[1]
        if size > 1:
            space = ActionSpace.CONTINUOUS  # d3rlpy's discrete actions are single numbers.
        if space == ActionSpace.DISCRETE:
            blocks = np.array_split(source.ids(), len(source) // _BLOCK + 1)
            size = 1 + int(max(source.get(ids, fields="action")["action"].max() for ids in blocks))
        signatures = first.observation_signature, first.action_signature, first.reward_signature
        return d3.DatasetInfo(*signatures, space, size)


class _Held:
    """The newest step, which waits until we know whether it ends its episode."""

    def __init__(self, store: dr.Buffer) -> None:
        self.store, self._pid = store, os.getpid()
        self._step: dict[str, Any] | None = None

    def replace(self, step: dict[str, Any]) -> None:
        if self._step is not None:
            self.store.add(_fitted(self.store.schema, self._step, step["obs"], None))
        self._step = step

    def end(self, terminated: bool) -> bool:
        """False if no episode was open."""
        if self._step is None:
            return False
        store, ending = self.store, "terminated" if terminated else "truncated"
        if terminated or not _has_next(store.schema):
            zeros = map_leaves(np.zeros_like, self._step["obs"])
            store.add(_fitted(store.schema, self._step, zeros, ending))
        store.end_episode()
        self._step = None
        return True

    def end_if_open(self) -> None:
        """A forked child leaves the step to its parent."""
        if os.getpid() == self._pid:
            with suppress(dr.UsageError):  # The caller has closed its own buffer.
                self.end(False)


def _has_next(schema: dict[str, dr.Field]) -> bool:
    return any(is_under(name, "next_obs") for name in schema)


def _fitted(
    schema: dict[str, dr.Field], step: dict[str, Any], next_obs: Any, ending: str | None
) -> dict[str, Any]:
    """A step with the fields and shapes that the store has. A new store gets no `next_obs`, as
    d3rlpy never gives an episode's last."""
    step = dict(step, next_obs=next_obs) if _has_next(schema) else dict(step)
    for name in ("action", "reward"):
        if np.size(step[name]) == 1 and (name in schema or name == "reward"):
            step[name] = np.reshape(step[name], schema[name].shape if name in schema else ())
    flags = {"terminated": ending == "terminated", "truncated": ending == "truncated"}
    flags["done"] = flags["terminated"]
    is_new = not {"obs", "reward"} <= {name.partition("/")[0] for name in schema}
    names = ("terminated", "truncated") if is_new else flags.keys() & schema.keys()
    return step | {name: flags[name] for name in names}
