"""`open`, and the `Buffer` that it returns."""

import os
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any, Self, TypeVar

from diskreplay import checks
from diskreplay.batch import Array, Episode
from diskreplay.copies import Copyable
from diskreplay.errors import UsageError
from diskreplay.handle import Handle
from diskreplay.options import Eviction, Sampler
from diskreplay.store import edits, summary
from diskreplay.store.arrivals import Given
from diskreplay.store.config import Config
from diskreplay.store.population import Draws
from diskreplay.store.recovery import Request
from diskreplay.urls import absolute_url

Result = TypeVar("Result")
Connector = TypeVar("Connector", bound=Callable[..., Any])
Step = Mapping[str, Any]


def open(
    url: str | os.PathLike[str],
    mode: str = "a",
    *,
    capacity: int | None = None,
    eviction: Eviction | None = None,
    sampler: Sampler | None = None,
    schema: Mapping[str, Any] | None = None,
    max_uses: int | None = None,
    seed: int | None = None,
    cache: int | str = "512MB",
    cache_dir: str | os.PathLike[str] | None = None,
    flush_every: float | None = 5.0,
    checkpoint: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> "Buffer":
    """Open the store at a path or an fsspec URL.

    `capacity`, `eviction`, `sampler`, `schema` and `max_uses` are stored, and come from the store
    when omitted. Of these, only the sampler and `max_uses` may differ from what it has.

    Args:
        mode: "a" creates or resumes, "x" only creates, "r" only reads. None wipes anything.
        capacity: the most live steps. None is unbounded.
        schema: `dr.Field`s by name. The first step decides the other fields.
        max_uses: remove a step once the writer has drawn it this many times.
        seed: seeds a new store or a reader. A resumed writer continues its stored generators.
        cache: a bound on the step data held in RAM.
        cache_dir: holds the working copy of the index, and the local side of a remote store.
        flush_every: commit within this many seconds of a change. None: only when told to.
        checkpoint: rewind to this checkpoint, or in mode "r", read it.
        storage_options: passed to fsspec.
    """
    request = Request(
        absolute_url(url),
        checks.one_of("mode", mode, ("a", "x", "r")),
        Config.checked(capacity, eviction, sampler, schema, max_uses),
        None if seed is None else checks.seed(seed),
        checks.byte_size("cache", cache),
        None if cache_dir is None else absolute_url(cache_dir),
        None if flush_every is None else checks.number("flush_every", flush_every, most=1e9),
        checkpoint,
        checks.mapping("storage_options", storage_options),
    )
    buffer = Buffer()
    buffer._attach(Handle(request))
    return buffer


class Buffer(Copyable):
    """An open store. Get one from `open`.

    It is safe to share between threads. A pickled or forked copy is a reader at the last commit.
    One that is dropped, or still open at exit, is closed.
    """

    def add(
        self,
        step: Step | None = None,
        /,
        *,
        stream: int | str = 0,
        priority: float | None = None,
        **fields: Any,
    ) -> int:
        """Add one step, given as a mapping or as keywords. Returns its id, or -1 if turned away."""
        handle = self._handle or self._open()[0]
        writer = handle.writer or handle.require_writer()
        if step is not None:
            fields = step if type(step) is dict and not fields else _merged(step, fields)
        with handle.store.lock:
            step_id = writer.adder.add(fields, stream, priority)
        if writer.advice.due:
            writer.advice.give()
        return step_id

    def extend(self, steps: Step, *, stream: int | str = 0, priority: Any = None) -> Array:
        """Add consecutive steps of one stream, time first. They may span episodes."""
        return self._add(lambda adder: adder.extend(Given.many(steps), stream, priority))

    def add_batch(
        self,
        steps: Step,
        *,
        streams: Any = None,
        mask: Any = None,
        priority: Any = None,
        autoreset: Any = None,
        final_obs: Any = None,
    ) -> Array:
        """Add one step from each of N streams. Returns their ids, with -1 for those not stored.

        Args:
            streams: their names; by default 0 to N - 1.
            mask: store only the rows where this is true.
            autoreset: "next_step" skips each stream's row after its episode ends.
            final_obs: replaces `next_obs` in the rows that end an episode.
        """
        options = streams, mask, priority, autoreset, final_obs
        return self._add(lambda adder: adder.add_batch(Given.many(steps), *options))

    def add_episode(self, steps: Step, *, stream: int | str = 0, metadata: Any = None) -> int:
        """Add a whole episode. `obs` may hold T + 1 rows, in place of `next_obs`.

        Returns the episode's id, or -1 if eviction turned it away.
        """
        return self._add(lambda adder: adder.add_episode(Given.episode(steps), stream, metadata))

    def end_episode(self, stream: int | str = 0, *, metadata: Any = None) -> None:
        """Cut the stream's open episode. With none open, its last one takes the metadata."""
        self._add(lambda adder: adder.end_episode(stream, metadata))

    def update(self, ids: Any, **fields: Any) -> int:
        """Set mutable fields. Ids that are gone are skipped; returns how many were not."""
        return self._edit(edits.update, ids, fields)

    def annotate(self, field: str, fn: Callable[[Episode], Any]) -> None:
        """Fill a mutable field, new or not, with `fn(episode)` for each episode."""
        self._edit(edits.annotate, field, fn)

    def update_priorities(self, ids: Any, values: Any) -> int:
        """Set raw priorities. Ids that are gone are skipped; returns how many were not.

        The last of repeated ids wins, and `[n]` values spread over `[n, length]` ids.
        """
        return self._run(lambda draws: edits.update_priorities(draws.store, ids, values))

    def priorities(self, ids: Any) -> Array:
        """Raw priorities. `KeyError` for an id that is gone."""
        return self._run(lambda draws: edits.read_priorities(draws.store, ids))

    def delete(self, ids: Any) -> int:
        """Remove steps. Ids that are gone are skipped; returns how many were removed."""
        return self._edit(edits.delete, ids)

    def delete_episodes(self, ids: Any) -> int:
        """Remove episodes, and return how many. If any does not exist, none is removed."""
        return self._edit(edits.delete_episodes, ids)

    def expire(self, field: str, *, below: float) -> int:
        """Remove the steps whose `field` is less than `below`, and return how many."""
        return self._edit(edits.expire, field, below)

    def clear(self) -> None:
        """Remove every step. The schema, the settings and the checkpoints stay."""
        self._edit(edits.clear)

    def resize(self, n: int | None) -> None:
        """Change the capacity, evicting at once if need be."""
        self._edit(edits.resize, n)

    def compact(self) -> None:
        """Give back now all the disk space that no checkpoint pins. Changes no result."""
        self._open()[0].require_writer().compact()

    def use(self, connector: Connector, on: str = "sample", name: str | None = None) -> Connector:
        """Chain a connector, to run on every draw or, with `on="add"`, on what is stored.

        Its state is part of each commit, and is restored here by `name` (default: its class's).
        """
        handle = self._open()[0]
        if on == "add":
            handle.require_writer()

        def chain(draws: Draws) -> None:
            store = draws.store
            store.chain.use(connector, on, name, store.state.connectors, self._connector_reader())
            if handle.writer:
                handle.writer.adder.leave_short_path()

        self._run(chain)
        return connector

    def checkpoint(self, name: str, *, metadata: Any = None) -> None:
        """Commit under a name, which pins the steps and copies none. A name in use is replaced."""
        self._open()[0].require_writer().checkpoint(name, metadata)

    def delete_checkpoint(self, name: str) -> None:
        """Forget a checkpoint, and free the space that only it pinned."""
        self._open()[0].require_writer().delete_checkpoint(name)

    @property
    def checkpoints(self) -> dict[str, Any]:
        """Each checkpoint's metadata, by name, oldest first."""
        entries = self._run(lambda draws: dict(draws.store.state.checkpoints))
        names = sorted(entries, key=lambda name: entries[name]["commit"])
        return {name: deepcopy(entries[name]["metadata"]) for name in names}

    @property
    def url(self) -> str:
        """The store's absolute path or URL."""
        return self._open()[0].store.backend.url

    @property
    def capacity(self) -> int | None:
        """The most live steps, or None."""
        return self._config().capacity

    @property
    def eviction(self) -> Eviction:
        """What is kept."""
        return self._config().eviction

    @property
    def sampler(self) -> Sampler:
        """What is drawn."""
        return self._config().sampler

    @property
    def max_uses(self) -> int | None:
        """The draws after which a step is removed, or None."""
        return self._config().max_uses

    def stats(self) -> dict[str, Any]:
        """Lifetime counts of steps, the store's size, and this buffer's use of its cache."""
        return self._run(lambda draws: summary.stats(draws.store))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        if self._handle is None or self._handle.store.closed:
            return f"<diskreplay.Buffer, {'not yet opened' if self._ticket else 'closed'}>"
        return f"<diskreplay.Buffer {self.url!r}, {len(self)} steps>"

    def _abandon(self) -> None:
        """Close without committing, so that the store stays at its last commit."""
        handle = self._open()[0]
        self._finalizer.detach()
        handle.require_writer().abandon()

    def _config(self) -> Any:
        return self._run(lambda draws: draws.store.state.config)

    def _add(self, call: Callable[[Any], Result]) -> Result:
        handle = self._open()[0]
        writer = handle.require_writer()
        with handle.store.lock, handle.store.shield:
            result = call(writer.adder)
        writer.advice.give(depth=1)
        return result

    def _edit(self, change: Callable[..., Result], *arguments: Any) -> Result:
        writer = self._open()[0].require_writer()

        def edit(draws: Draws) -> Result:
            writer.faults.raise_fatal()
            schema = draws.store.state.schema
            try:
                return change(draws.store, *arguments)
            finally:
                if draws.store.state.schema is not schema:
                    writer.adder.leave_short_path()

        return self._run(edit)


def _merged(step: Any, fields: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(step, Mapping):
        raise UsageError(f"a step must be a mapping of fields, not {type(step).__name__}")
    if twice := fields.keys() & step.keys():
        raise UsageError(f"field {twice.pop()!r} is given both in the step and as a keyword")
    return {**step, **fields}
