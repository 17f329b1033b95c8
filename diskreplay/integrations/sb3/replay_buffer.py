"""The class that Stable-Baselines3 takes as `replay_buffer_class`."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples

import diskreplay as dr
from diskreplay.base import checks
from diskreplay.base.urls import shown_url
from diskreplay.batch import Array
from diskreplay.integrations import credentials, saves
from diskreplay.integrations.attachment import builder
from diskreplay.integrations.sb3.attachment import SharedAttachment
from diskreplay.integrations.sb3.layout import Layout, Parts, shaped
from diskreplay.integrations.sb3.recorder import Recorder
from diskreplay.integrations.sb3.stacks import DEEPEST

_STOCK_ARRAYS = {"observations", "next_observations", "actions", "rewards", "dones", "timeouts"}
_PRIVATE = {"_attachment", "_layout", "_recorder", "_fitted", "_frame_stack", "_keep_saves"}
_UNSTATED_GAMMA = float("0.99")  # Known by its identity from a 0.99 that the user gives.


class DiskReplayBuffer(ReplayBuffer):
    """A Stable-Baselines3 replay buffer that keeps its steps in the store at `path`.

    Pass it as `replay_buffer_class`, with its options in `replay_buffer_kwargs`. The store is
    created or resumed at the first `add`. Pickling the buffer makes a checkpoint in the store and
    saves only its name. A loaded buffer reads that checkpoint, and rewinds the store to it at its
    first `add`. Neither that pickle nor the model's own save holds the store's credentials.

    Args:
        n_steps, gamma: the length and discount of n-step returns. By default they are the
            model's.
        frame_stack: how many frames each observation stacks, so that each is stored once. By
            default it is detected, and 1 means no stacking.
        keep_saves: how many of the newest saves can be loaded. By default all can.
        seed: seeds the sampling of a new store. By default it follows from the model's seed.
        compression, cache, cache_dir, flush_every, storage_options: passed to `dr.open`.

    Raises: `UsageError` if `path` is missing, for `optimize_memory_usage=True`, or for an
    unsupported space or option.
    """

    __module__ = "diskreplay.integrations.sb3"  # Saves name the class by its public name.
    _recorder: Recorder | None

    def __init__(
        self,
        buffer_size: int,
        observation_space: Any,
        action_space: Any,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        path: str | os.PathLike[str] | None = None,
        n_steps: int = 1,
        gamma: float = _UNSTATED_GAMMA,
        frame_stack: int | None = None,
        keep_saves: int | None = None,
        seed: int | None = None,
        compression: Any = None,
        cache: int | str = "512MB",
        cache_dir: str | os.PathLike[str] | None = None,
        flush_every: float | None = 5.0,
        storage_options: Mapping[str, Any] | None = None,
        **unsupported: Any,
    ) -> None:
        _refuse_options(path, optimize_memory_usage, unsupported)
        self._layout = Layout(observation_space, action_space)
        rows = max(checks.whole("buffer_size", buffer_size) // checks.whole("n_envs", n_envs), 1)
        # The stock constructor would allocate the whole buffer in RAM.
        BaseBuffer.__init__(self, rows, observation_space, action_space, device, n_envs)
        self.optimize_memory_usage = False
        self.handle_timeout_termination = handle_timeout_termination
        model = builder(OffPolicyAlgorithm, "_setup_model")
        self.n_steps = _n_steps_for(model, n_steps)
        self.gamma = _gamma_for(model, self.n_steps, gamma)
        self._frame_stack = _checked_frame_stack(frame_stack)
        self._keep_saves = saves.checked_keep_saves(keep_saves)
        options = {
            "seed": _peek_seed() if seed is None else checks.seed(seed),
            "compression": compression,
            "cache": checks.byte_size("cache", cache),
            "cache_dir": cache_dir,
            "flush_every": flush_every,
            "storage_options": storage_options,
        }
        self._attach(SharedAttachment(path, options))
        if model and "path" in model.replay_buffer_kwargs:  # `model.save` writes all of them.
            model.replay_buffer_kwargs = credentials.withhold(model.replay_buffer_kwargs)

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        """Adds one transition from each environment.

        Raises: `SchemaError` if it, or the store, does not fit the spaces; `LockedError` if the
        store has another writer; `UsageError` if the store is prioritized or has another capacity.
        """
        count, layout = len(infos), self._layout
        before, after = layout.parts("obs", obs, count), layout.parts("next_obs", next_obs, count)
        ended = shaped("done", done, (count,), bool)
        timed_out = np.array([info.get("TimeLimit.truncated", False) for info in infos], bool)
        others = layout.actions(action, count)
        others["reward"] = shaped("reward", reward, (count,), np.float32)
        others["terminated"], others["truncated"] = ended & ~timed_out, ended & timed_out
        if self._recorder is None or not self._attachment.is_writing:
            self._recorder = self._start_recording(before, after)
        self._recorder.add(before, after, others)
        self._count(self.pos + 1)

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """Samples transitions, normalized by `env` if that is a `VecNormalize`.

        Returns: `ReplayBufferSamples`, or `DictReplayBufferSamples` for dict observations.

        Raises: `NotEnoughData` if there is nothing to sample.
        """
        store, layout = self._readable(), self._layout
        if store is None:
            url = shown_url(self._attachment.url)
            raise dr.NotEnoughData(f"there are no steps to draw from at {url}")
        window: dict[str, Any] = {"n_step": self.n_steps, "stack": layout.depth}
        batch = store.sample(batch_size, fields=layout.sampled_fields, **window)
        rewards, discounts, ahead = self._returns(store, batch, env)
        obs, next_obs = layout.observations(store, batch, ahead)
        dones = batch["terminated"]
        if not self.handle_timeout_termination:
            dones = dones | batch["truncated"]
        values = [
            self._normalize_obs(obs, env),
            layout.sampled_actions(batch),
            self._normalize_obs(next_obs, env),
            dones.astype(np.float32)[:, None],
            rewards,
            *([] if discounts is None else [discounts]),
        ]
        kind = DictReplayBufferSamples if isinstance(obs, dict) else ReplayBufferSamples
        return kind(*map(self._tensors, values))

    def size(self) -> int:
        """Counts the steps held for each environment, as the built-in buffer does."""
        store = self._readable()
        return 0 if store is None else len(store) // self.n_envs

    def reset(self) -> None:
        """Removes every step from the store. Buffers that were saved can still be loaded."""
        self._recorder = None
        self._attachment.writer(self._capacity).clear()
        self.pos, self.full = 0, False

    def close(self) -> None:
        """Commits and closes the store. Using the buffer again reopens it."""
        self._attachment.close()

    def __getstate__(self) -> dict[str, Any]:
        attachment = self._attachment
        if not attachment.is_writing:
            self._recorder = None
        return attachment.save(self._capacity, self._keep_saves) | {
            "options": attachment.options | {"storage_options": None},
            "frame_stack": self._frame_stack,
            "keep_saves": self._keep_saves,
            "attributes": {name: each for name, each in vars(self).items() if name not in _PRIVATE},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        save = saves.checked(state if "version" in state else _upgraded(state), "DiskReplayBuffer")
        vars(self).update(save["attributes"])
        self._frame_stack, self._keep_saves = save["frame_stack"], save["keep_saves"]
        self._layout = Layout(self.observation_space, self.action_space)
        self._attach(SharedAttachment.find(save))

    def __getattr__(self, name: str) -> Any:
        hint = "; its steps are on disk, where dr.open(path, 'r') reads them"
        raise AttributeError(
            f"{type(self).__name__} has no attribute {name!r}{hint * (name in _STOCK_ARRAYS)}"
        )

    @property
    def _capacity(self) -> int:
        return self.buffer_size * self.n_envs

    def _attach(self, attachment: SharedAttachment) -> None:
        self._attachment = attachment
        self._recorder = None
        self._fitted: dr.Buffer | None = None

    def _readable(self) -> dr.Buffer | None:
        """The store, checked against our spaces. None while there is no store, or it is new."""
        try:
            store = self._attachment.reader()
        except dr.UsageError:
            if self._attachment.loaded:
                raise
            return None
        if store is not self._fitted and not store.schema:
            return None
        return self._fit(store)

    def _fit(self, store: dr.Buffer) -> dr.Buffer:
        if store is not self._fitted:
            self._layout.adopt(store.schema, store.url)
            if isinstance(store.sampler, dr.Prioritized):
                raise dr.UsageError(
                    f"the store at {store.url} has sampler={store.sampler}, but Stable-Baselines3 "
                    "takes no importance weights; open it once with sampler=dr.Uniform()"
                )
            is_full = len(store) >= self._capacity
            self.full = is_full
            self._count((store.stats()["added"] if is_full else len(store)) // self.n_envs)
            self._fitted = store
        return store

    def _start_recording(self, obs: Parts, next_obs: Parts) -> Recorder:
        self._recorder = None
        if self._readable() is None:
            self._layout.detect(obs, next_obs, self._frame_stack)
        store = self._attachment.start_writing(
            capacity=self._capacity, schema=self._layout.schema()
        )
        return Recorder(self._fit(store), self._layout)

    def _count(self, rows: int) -> None:
        self.full |= rows >= self.buffer_size
        self.pos = rows % self.buffer_size

    def _returns(self, store: dr.Buffer, batch: dr.Batch, env: Any) -> tuple[Array, Any, Any]:
        """Rewards, discounts, and how far ahead each window's last step lies.

        They are summed here because `VecNormalize` clips each reward on its own.
        """
        if self.n_steps == 1:
            return self._normalize_reward(batch["reward"][:, None], env), None, None
        steps = store.get(batch.ids, fields="reward", offsets={"reward": range(self.n_steps)})
        valid = steps.valid["reward"]
        factors = self.gamma ** np.arange(self.n_steps, dtype=np.float32)
        rewards = np.where(valid, self._normalize_reward(steps["reward"], env) * factors, 0)
        taken = valid.sum(axis=1)
        discounts = self.gamma ** taken[:, None].astype(np.float32)
        return rewards.sum(axis=1, keepdims=True), discounts, taken - 1

    def _tensors(self, values: Any) -> Any:
        if isinstance(values, dict):
            return {key: self._tensors(part) for key, part in values.items()}
        return self.to_torch(np.ascontiguousarray(values), copy=False)


def _refuse_options(path: Any, optimize_memory_usage: bool, unsupported: dict[str, Any]) -> None:
    if path is None:
        raise dr.UsageError("DiskReplayBuffer needs replay_buffer_kwargs={'path': ...}")
    if optimize_memory_usage:
        raise dr.UsageError(
            "optimize_memory_usage=True is not supported; leave it out, as the store already "
            "keeps each observation once"
        )
    if unsupported:
        raise dr.UsageError(f"DiskReplayBuffer does not support {', '.join(sorted(unsupported))}")


def _checked_frame_stack(frame_stack: Any) -> int | None:
    if frame_stack is not None and checks.whole("frame_stack", frame_stack) > DEEPEST:
        raise dr.UsageError(f"frame_stack must be at most {DEEPEST}, not {frame_stack}")
    return frame_stack


def _upgraded(state: dict[str, Any]) -> saves.Save:
    """Releases 1.0 and 2.0 saved the attributes as they were."""
    attributes = dict(state)
    save = dict(zip(("url", "options", "checkpoint"), attributes.pop("saved"), strict=True))
    save |= {name: attributes.pop(f"_{name}") for name in ("frame_stack", "keep_saves")}
    return save | {"attributes": attributes}


def _n_steps_for(model: Any, given: int) -> int:
    """A model passes neither its n_steps nor its gamma to a custom buffer."""
    if model and given == 1 and "n_steps" not in model.replay_buffer_kwargs:
        given = model.n_steps
    return checks.whole("n_steps", given)


def _gamma_for(model: Any, n_steps: int, given: float) -> float:
    gamma, models = checks.number("gamma", given, 0, 1), model.gamma if model else None
    if models is not None and given is _UNSTATED_GAMMA:
        return float(models)
    if n_steps > 1 and (given is _UNSTATED_GAMMA or models not in (None, gamma)):
        other = (
            "the model's may differ; pass gamma=" if models is None else f"the model's is {models}"
        )
        warnings.warn(f"{n_steps}-step returns use gamma={gamma}, and {other}", stacklevel=3)
    return gamma


def _peek_seed() -> int:
    """The model has just seeded NumPy. Drawing from a copy leaves its own numbers as they are."""
    generator = np.random.RandomState()
    generator.set_state(np.random.get_state())
    return int(generator.randint(2**63, dtype=np.int64))
