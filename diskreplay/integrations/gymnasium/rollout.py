"""Playing a policy in some environments until a store has so many more steps."""

import pkgutil
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from gymnasium.vector import utils

from diskreplay.base import checks
from diskreplay.buffer import Buffer
from diskreplay.codecs.settings import Compression
from diskreplay.errors import UsageError
from diskreplay.integrations.gymnasium.environments import make_env
from diskreplay.integrations.gymnasium.wrappers import Record, Store, open_for

Policy = Callable[[Any], Any]

_REPORT_EVERY = 64


def collect(
    env_id: str,
    store: Store,
    steps: int,
    envs: int = 1,
    seed: int | None = None,
    policy: Policy | str | None = None,
    *,
    capacity: int | None = None,
    compression: Compression | Mapping[str, Compression] = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: Callable[[int, int], None] | None = None,
    stop: Callable[[], bool] | None = None,
) -> int:
    """Runs a policy in `make_env(env_id)`, and adds `steps` steps to a store.

    Episodes that are still running at the end are cut. What was collected is committed even after
    an error or Ctrl-C. The first Ctrl-C takes effect between two steps, and a second one at once.

    Args:
        store: a path or URL, or an open buffer, which stays open.
        envs: how many environments to step in turn. They are the streams 0 to `envs` - 1.
        seed: in an empty store, environment i is seeded with `seed + i`. Otherwise the seed is
            mixed with the number of steps ever added, so that a second run gives other episodes.
        policy: a function from one observation to one action, or its name as "module:callable". If
            it has a true attribute `batched`, it is given all the environments' observations at
            once, and its `reset(mask)`, if any, is told which ones start an episode. By default
            actions are random.
        capacity, compression, storage_options: passed to `dr.open`.
        progress: called at intervals and at the end, with the number of steps added and `steps`.
        stop: called before each round of steps. Collecting ends once it returns true.

    Returns: the number of steps added, which is less than `steps` only if `stop` ended the run.

    Raises: `UsageError` if the environment or the policy cannot be loaded; `SchemaError` if the
    store's fields do not fit the environment; `LockedError` if the store has another writer. An
    error in the policy or the environment is raised as it is.
    """
    steps, count = checks.whole("steps", steps), checks.whole("envs", envs)
    seed = None if seed is None else checks.seed(seed)
    if isinstance(store, Buffer) and capacity not in (None, store.capacity):
        raise UsageError(f"the store has capacity={store.capacity}, not capacity={capacity}")
    if isinstance(store, Buffer) and compression is not None:
        raise UsageError("an open buffer has its codecs; pass compression to dr.open instead")
    act = None if policy is None else load_policy(policy)
    with ExitStack() as stack:
        plain = [stack.enter_context(make_env(env_id)) for _ in range(min(count, steps))]
        is_interrupted = stack.enter_context(_deferred_interrupt())
        options: dict[str, Any] = {"capacity": capacity, "compression": compression}
        options |= {"storage_options": storage_options, "seed": seed}
        buffer = open_for(store, plain[0].observation_space, plain[0].action_space, **options)
        stack.callback(buffer.flush if buffer is store else buffer.close)
        recorded = [_Recorded(env, buffer) for env in plain]
        for env in reversed(recorded):
            stack.callback(env.close)
        recorded[0].describe_store()
        player = _Player(recorded, act, _seeds(seed, len(plain), buffer.stats()["added"]))
        report = progress or (lambda done, total: None)
        stack.callback(lambda: report(player.done, steps))
        reported = 0
        while player.done < steps and not is_interrupted() and not (stop and stop()):
            player.play_round(steps - player.done)
            if player.done >= reported + _REPORT_EVERY:
                report(reported := player.done, steps)
    return player.done


def load_policy(policy: Policy | str) -> Policy:
    """The callable that "module:callable" names."""
    found: Any = policy
    if isinstance(policy, str):
        if ":" not in policy:
            raise UsageError(f"a policy is named as 'module:callable', not {policy!r}")
        try:
            found = pkgutil.resolve_name(policy)
        except Exception as error:  # Importing runs the user's code.
            cause = f"{type(error).__name__}: {error}"
            raise UsageError(f"could not load the policy {policy!r} ({cause})") from error
    if not callable(found):
        raise UsageError(f"the policy {policy!r} is not callable")
    return found


class _Recorded(Record):
    def describe_store(self) -> None:
        """Put the environment's id and spaces in the metadata of a store with no steps yet."""
        if not len(self.buffer):
            self.buffer.update_metadata(self._recording.about)

    def close(self) -> None:
        """Leaves the environment open: the steps are committed first, in case closing it hangs."""
        self._recording.close()


class _Player:
    def __init__(self, envs: list[_Recorded], policy: Any, seeds: list[int | None]) -> None:
        self._envs = envs
        self._policy = policy
        self._seeds = seeds
        self._obs: list[Any] = [None] * len(envs)
        self._starting = np.ones(len(envs), bool)
        self.done = 0
        for env, seed in zip(envs, seeds, strict=True):
            # From the same number, actions and the environment would share one random sequence.
            env.action_space.seed(None if seed is None else _mixed(seed))

    def play_round(self, most: int) -> None:
        """Step each environment once, or only the first `most`."""
        if self._starting.any():
            self._start_episodes()
        for row, action in zip(range(most), self._actions(), strict=False):
            self._obs[row], _, terminated, truncated, _ = self._envs[row].step(action)
            self._starting[row] = terminated or truncated
            self.done += 1

    def _start_episodes(self) -> None:
        for row in np.flatnonzero(self._starting).tolist():
            self._obs[row], self._seeds[row] = self._envs[row].reset(seed=self._seeds[row])[0], None
        if getattr(self._policy, "batched", False) and hasattr(self._policy, "reset"):
            self._policy.reset(self._starting.copy())
        self._starting[:] = False

    def _actions(self) -> Iterator[Any]:
        if self._policy is None:
            return (env.action_space.sample() for env in self._envs)
        if not getattr(self._policy, "batched", False):
            return (_off_device(self._policy(obs)) for obs in self._obs)
        count, env = len(self._envs), self._envs[0]
        room = utils.create_empty_array(env.observation_space, count)
        batch = _off_device(self._policy(utils.concatenate(env.observation_space, self._obs, room)))
        actions = list(utils.iterate(utils.batch_space(env.action_space, count), batch))
        if len(actions) != count:
            raise UsageError(f"the policy gave {len(actions)} actions for {count} environments")
        return iter(actions)


def _off_device(action: Any) -> Any:
    if action is None:
        raise UsageError("the policy returned None, not an action")
    return checks.as_array(action)[()] if hasattr(action, "detach") else action


def _seeds(seed: int | None, count: int, added: int) -> list[int | None]:
    if seed is None:
        return [None] * count
    return [_mixed(seed, added, row) if added else seed + row for row in range(count)]


def _mixed(seed: int, *keys: int) -> int:
    return int(np.random.SeedSequence(seed, spawn_key=keys).generate_state(1)[0])


@contextmanager
def _deferred_interrupt() -> Iterator[Callable[[], bool]]:
    """Hold back one Ctrl-C until the end, so that it never lands inside a write."""
    is_ours = threading.current_thread() is threading.main_thread()
    if not is_ours or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield lambda: False
        return
    presses: list[int] = []

    def note(number: int, frame: Any) -> None:
        presses.append(number)
        if len(presses) > 1:
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, note)
    try:
        yield lambda: bool(presses)
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if presses:
        raise KeyboardInterrupt
