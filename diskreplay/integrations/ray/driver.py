"""`collect` on many actors, with a store each."""

import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any

import ray

from diskreplay.base import checks
from diskreplay.base.urls import absolute_url, shown_url
from diskreplay.codecs.settings import Compression
from diskreplay.errors import UsageError, import_extra
from diskreplay.integrations.ray.collector import Recipe
from diskreplay.integrations.ray.supervisor import POLL_SECONDS, Supervisor
from diskreplay.multi.discovery import stores_at
from diskreplay.multi.numbering import MAX_STORES
from diskreplay.schema.compression import Rules


def collect(
    env_id: str,
    prefix: str | os.PathLike[str],
    steps: int,
    *,
    workers: int,
    address: str | None = None,
    envs: int = 1,
    seed: int | None = None,
    policy: Callable[[Any], Any] | str | None = None,
    capacity: int | None = None,
    compression: Compression | Mapping[str, Compression] = None,
    progress: Callable[[int, int], None] | None = None,
    stop: Callable[[], bool] | None = None,
    flush_every: float = 5.0,
    storage_options: Mapping[str, Any] | None = None,
    actor_options: Mapping[str, Any] | None = None,
) -> int:
    """Collects `steps` steps in total on several Ray actors, each with a store of its own.

    The stores are `prefix/collector-000`, `prefix/collector-001` and so on. An actor that dies is
    restarted, and continues from its store's last commit. However the run ends, the actors that are
    alive commit what they have.

    Args:
        workers: how many actors share the steps.
        address: a Ray cluster. By default it is the one that this process has joined, or else a
            local one that lasts for this call.
        envs, policy, capacity, compression: apply to each actor, as in the Gymnasium `collect`.
        seed: actor i is seeded with `seed + i * envs`.
        progress: called at intervals and at the end, with the number of steps committed and
            `steps`.
        stop: called a few times a second. Collecting ends once it returns true.
        flush_every: the seconds between an actor's commits.
        actor_options: Ray's actor options, such as `num_gpus`. By default an actor takes one CPU.

    Returns: the number of steps added, which is less than `steps` only if `stop` ended the run.

    Raises: `UsageError` if `prefix` is itself a store, if Ray cannot be reached, or if the
    environment or the policy fails; `LockedError` if a store has another writer; `CorruptionError`
    if a restarted actor does not find its committed steps; `Error` if an actor dies four times
    without committing a step.
    """
    import_extra("gymnasium", "gym")
    steps, workers = checks.whole("steps", steps), checks.whole("workers", workers)
    envs, flush_every = checks.whole("envs", envs), checks.number("flush_every", flush_every)
    seed = None if seed is None else checks.seed(seed)
    capacity = None if capacity is None else checks.whole("capacity", capacity)
    Rules.checked(compression)
    if workers > MAX_STORES:
        raise UsageError(f"workers must be at most {MAX_STORES}, as in a set of stores")
    options = dict(storage_options or {})
    root, stopping = _checked_prefix(prefix, options), threading.Event()
    settings = {"capacity": capacity, "compression": compression, "storage_options": options}
    import_path = tuple(map(os.path.abspath, sys.path))

    def supervisor(number: int) -> Supervisor:
        url = f"{root}/collector-{number:03d}"
        own_seed = None if seed is None else seed + number * envs
        recipe = Recipe(env_id, url, envs, own_seed, policy, settings, import_path)
        share = steps // workers + (number < steps % workers)
        return Supervisor(recipe, share, flush_every, dict(actor_options or {}), stopping)

    supervisors = [supervisor(number) for number in range(min(workers, steps))]

    def tick() -> None:
        if progress:
            progress(sum(each.done for each in supervisors), steps)
        if stop and stop():
            stopping.set()

    with _cluster(address, workers):
        _run_all(supervisors, stopping, tick)
    return sum(each.done for each in supervisors)


def _run_all(
    supervisors: list[Supervisor], stopping: threading.Event, tick: Callable[[], None]
) -> None:
    """Until all are done, or one fails for good, or this thread is interrupted."""
    pool = ThreadPoolExecutor(len(supervisors), "diskreplay-supervisor")
    runs = [pool.submit(supervisor.run) for supervisor in supervisors]
    try:
        while True:
            ended, running = wait(runs, POLL_SECONDS, FIRST_EXCEPTION)
            for run in ended:
                run.result()
            if not running:
                return
            tick()
    finally:
        stopping.set()
        pool.shutdown()
        tick()


def _checked_prefix(prefix: Any, options: dict[str, Any]) -> str:
    root = absolute_url(prefix)
    if root.startswith("memory://"):
        raise UsageError("a memory:// store dies with its actor; use a path or a bucket")
    if stores_at(root, options) == [root]:
        raise UsageError(
            f"{shown_url(root)} is a store. Each worker makes a store of its own, so name a "
            "folder to hold them"
        )
    return root


@contextmanager
def _cluster(address: str | None, workers: int) -> Iterator[None]:
    if ray.is_initialized():
        if address is not None:
            raise UsageError("this process has already joined a Ray cluster; leave out address")
        yield
        return
    settings: dict[str, Any] = {"address": address}
    if address in (None, "local"):
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        cpus = max(workers, os.cpu_count() or 1)  # So that all the collectors run at once.
        settings = {"address": "local", "num_cpus": cpus, "include_dashboard": False}
    try:
        ray.init(logging_level=logging.ERROR, **settings)
    except (OSError, ValueError, RuntimeError) as error:
        what = f"reach the Ray cluster at {address}" if address else "start Ray"
        raise UsageError(f"could not {what}: {error}") from error
    try:
        yield
    finally:
        ray.shutdown()
