"""`open`, and the `Buffer` that it returns."""

import os
import warnings
import weakref
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from copy import copy, deepcopy
from typing import Any, Self, TypeVar, cast

from diskreplay import checks
from diskreplay.batch import Array, Episode
from diskreplay.codecs.settings import Compression
from diskreplay.errors import UsageError
from diskreplay.handle import Handle
from diskreplay.options import Config, Eviction, RateLimit, Request, SamplerOption
from diskreplay.sampling.window import Fields
from diskreplay.schema import changes
from diskreplay.schema.field import Field
from diskreplay.schema.steps import Given, RowOptions, merged_step
from diskreplay.server.server import Server
from diskreplay.store import edits, tags
from diskreplay.store.fields import add_field, annotate, edit_fields
from diskreplay.store.recovery import open_store
from diskreplay.store.writer import Writer
from diskreplay.urls import absolute_url
from diskreplay.view import StoreSource, View

Connector = TypeVar("Connector", bound=Callable[..., Any])
Result = TypeVar("Result")
Step = Any  # A mapping of fields, a named tuple or a dataclass.


def open(
    url: str | os.PathLike[str],
    mode: str = "a",
    *,
    capacity: int | None = None,
    max_bytes: int | str | None = None,
    eviction: Eviction | None = None,
    sampler: SamplerOption | None = None,
    schema: Mapping[str, Any] | None = None,
    compression: Compression | Mapping[str, Compression] = None,
    max_uses: int | None = None,
    limit: RateLimit | None = None,
    seed: int | None = None,
    cache: int | str = "512MB",
    cache_dir: str | os.PathLike[str] | None = None,
    flush_every: float | None = 5.0,
    checkpoint: str | None = None,
    missing_ok: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> "Buffer":
    """Open the store at a path or an fsspec URL.

    `capacity`, `max_bytes`, `eviction`, `sampler`, `schema`, `compression` and `max_uses` are
    stored, and come from the store when omitted. Only `max_bytes`, the sampler and `max_uses` may
    differ from what it has.

    Args:
        mode: "a" creates or resumes, "x" only creates, "r" only reads. None wipes anything.
        capacity: the most live steps. None is unbounded.
        max_bytes: evict the oldest steps to hold the shards to this size, such as "50GB".
        schema: `dr.Field`s by name. The first step decides the other fields.
        compression: a codec for every picture, or codecs by patterns of names, as in
            `{"obs/images/*": "h264"}`. A field's own codec wins, then the first that matches.
        max_uses: remove a step once the writer has drawn it this many times.
        limit: makes draws and adds wait for each other, to keep a replay ratio.
        seed: seeds a new store or a reader. A resumed writer continues its stored generators.
        cache: a bound on the step data held in RAM.
        cache_dir: holds the working copy of the index, and the local side of a remote store.
        flush_every: commit within this many seconds of a change. None: only when told to.
        checkpoint: rewind to this checkpoint, or in mode "r", read it.
        missing_ok: if there is no such checkpoint, open as if none were named.
        storage_options: passed to fsspec.
    """
    request = Request(
        absolute_url(url),
        checks.one_of("mode", mode, ("a", "x", "r")),
        Config.checked(capacity, eviction, sampler, schema, max_uses, compression, max_bytes),
        None if seed is None else checks.seed(seed),
        checks.byte_size("cache", cache),
        None if cache_dir is None else absolute_url(cache_dir),
        None if flush_every is None else checks.number("flush_every", flush_every, most=1e9),
        checkpoint,
        checks.mapping("storage_options", storage_options),
        bool(missing_ok) and isinstance(checkpoint, str),
        _checked_limit(limit, mode),
    )
    store = open_store(request)
    buffer, config = Buffer(Handle(store)), store.run(lambda state: state.config)
    if config.own_sampler and sampler is None:
        warnings.warn(
            f"this store last drew with {config.own_sampler}, which is not stored; without "
            f"sampler= it draws with {config.sampler}",
            stacklevel=2,
        )
    return buffer


class Buffer(StoreSource):
    """An open store. Get one from `open`.

    It is safe to share between threads. A pickled or forked copy is a reader at the last commit.
    One that is dropped, or still open at exit, is closed.
    """

    _handle: Handle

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
        store = self._handle.store or self._store()
        writer = store.writer or store.require_writer()
        if step is not None:
            fields = step if type(step) is dict and not fields else merged_step(step, fields)
        if store.limiter is None:
            step_id = writer.add(fields, stream, priority)
        else:
            with store.limiter.adding():
                step_id = writer.add(fields, stream, priority)
        if writer.advice.due:
            writer.advice.give()
        return step_id

    def extend(self, steps: Step, *, stream: int | str = 0, priority: Any = None) -> Array:
        """Add consecutive steps of one stream, time first. They may span episodes."""
        return self._add(lambda writer: writer.extend(Given.many(steps), stream, priority))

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
        options = RowOptions(streams, mask, priority, autoreset, final_obs)
        return self._add(lambda writer: writer.add_batch(Given.many(steps), options))

    def add_rollout(
        self,
        steps: Step,
        *,
        streams: Any = None,
        mask: Any = None,
        priority: Any = None,
        autoreset: Any = None,
        final_obs: Any = None,
    ) -> Array:
        """Add `[time, stream]` arrays, as `add_batch` would each moment's. Returns their ids.

        `mask` and `priority` are `[time, stream]` or `[stream]`. `final_obs` is shaped like
        `next_obs`, or is a list of what `add_batch` would be given at each moment.
        """
        options = RowOptions(streams, mask, priority, autoreset, final_obs)
        return self._add(lambda writer: writer.add_rollout(steps, options))

    def add_episode(self, steps: Step, *, stream: int | str = 0, metadata: Any = None) -> int:
        """Add a whole episode. `obs` may hold T + 1 rows, in place of `next_obs`.

        Returns the episode's id, or -1 if eviction turned it away.
        """
        return self._add(lambda writer: writer.add_episode(Given.episode(steps), stream, metadata))

    def end_episode(self, stream: int | str = 0, *, metadata: Any = None) -> None:
        """Cut the stream's open episode. With none open, its last one takes the metadata."""
        writer = self._store().require_writer()
        writer.end_episode(stream, metadata)
        writer.advice.give()

    def discard_episode(self, stream: int | str = 0) -> None:
        """Remove the stream's open episode, if it has one. Its next step begins a new one."""
        self._store().require_writer().discard_episode(stream)

    def serve(self, address: str | os.PathLike[str] | None = None) -> Server:
        """Take steps from actors in other processes, which `connect` to a Unix socket.

        The default address follows from the store's URL, so actors find it again after a restart.
        """
        return Server(self._store(), address, self)

    def update(self, ids: Any, **fields: Any) -> int:
        """Set mutable fields. Ids that are gone are skipped; returns how many were not."""
        return edits.update(self._store(), self._whole_ids(ids), fields)

    def annotate(self, field: str, fn: Callable[[Episode], Any]) -> None:
        """Fill a mutable field, new or not, with `fn(episode)` for each episode."""
        annotate(self._store(), field, fn)

    def add_field(
        self,
        name: str,
        field: Field,
        *,
        fill: Any = 0,
        fields: Fields = None,
        replace: bool = False,
    ) -> None:
        """Give every step another field, and commit. Later steps must have it too, unless it is
        mutable or its fill is constant.

        Args:
            fill: one value for all steps, or a function from an episode to its steps' values.
                For a part of `obs` in a store with `next_obs`, that returns T + 1 rows.
            fields: those that the function needs. By default it gets them all.
            replace: write anew a field that exists, whose old values the function may read.
        """
        add_field(self._store(), name, field, fill, fields, bool(replace))

    def drop_field(self, name: str) -> None:
        """Remove a field, or all those under a name, and commit. `compact` frees their space."""
        edit_fields(self._store(), [name], {}, {})

    def rename_field(self, old: str, new: str) -> None:
        """Rename a field, or all those under a name, and commit. No value is written again."""
        edit_fields(self._store(), [], {changes.checked_name(old): new}, {})

    def update_metadata(self, metadata: Mapping[str, Any]) -> None:
        """Merge keys into the store's own metadata, and commit. None removes a key."""
        tags.update_metadata(self._store(), metadata)

    def update_episodes(self, ids: Any, metadata: Mapping[str, Any]) -> None:
        """Merge keys into the metadata of episodes, old or open, and commit. None removes a key."""
        tags.update_episodes(self._store(), ids, metadata)

    def trim(self, episode_id: int, start: int | None = 0, stop: int | None = None) -> None:
        """Keep `episode[start:stop]` as a whole episode, and commit. Its steps keep their ids."""
        bounds = [
            None if at is None else checks.whole("start and stop", at, -(2**62))
            for at in (start, stop)
        ]
        edits.trim(self._store(), {checks.whole("episode_id", episode_id, 0): slice(*bounds)})

    def update_priorities(self, ids: Any, values: Any) -> int:
        """Set raw priorities. Ids that are gone are skipped; returns how many were not.

        The last of repeated ids wins, and `[n]` values spread over `[n, length]` ids.
        """
        ids, values = edits.checked_priorities(self._whole_ids(ids), values)
        return edits.update_priorities(self._store(), ids, values)

    def priorities(self, ids: Any) -> Array:
        """Raw priorities. `KeyError` for an id that is gone."""
        ids = self._whole_ids(ids)
        return edits.require_priorities(ids, edits.read_priorities(self._store(), ids))

    def delete(self, ids: Any) -> int:
        """Remove steps. Ids that are gone are skipped; returns how many were removed."""
        return edits.delete(self._store(), self._whole_ids(ids))

    def delete_episodes(self, ids: Any) -> int:
        """Remove episodes, and return how many. If any does not exist, none is removed."""
        return edits.delete_episodes(self._store(), ids)

    def expire(self, field: str, *, below: float) -> int:
        """Remove the steps whose `field` is less than `below`, and return how many."""
        return edits.expire(self._store(), field, below)

    def clear(self) -> None:
        """Remove every step. The schema, the settings and the checkpoints stay."""
        edits.clear(self._store())

    def resize(self, n: int | None) -> None:
        """Change the capacity, evicting at once if need be."""
        edits.resize(self._store(), n)

    def compact(self) -> None:
        """Give back now all the disk space that no checkpoint pins. Changes no result."""
        self._store().require_writer().committer.compact()

    def use(self, connector: Connector, on: str = "sample", name: str | None = None) -> Connector:
        """Chain a connector, to run on every draw or, with `on="add"`, on what is stored.

        Its state is part of each commit, and is restored here by `name` (default: its class's).
        """
        store = self._store()
        with store.reading() as state:
            if on == "add":
                store.require_writer()
            store.chain.use(connector, on, name, state.connectors, View(weakref.ref(self._handle)))
            if store.writer:
                store.writer.leave_short_path()
        return connector

    def checkpoint(self, name: str, *, metadata: Any = None) -> None:
        """Commit under a name, which pins the steps and copies none. A name in use is replaced."""
        self._store().require_writer().committer.checkpoint(name, metadata)

    def delete_checkpoint(self, name: str) -> None:
        """Forget a checkpoint, and free the space that only it pinned."""
        self._store().require_writer().committer.delete_checkpoint(name)

    @property
    def checkpoints(self) -> dict[str, Any]:
        """Each checkpoint's metadata, by name, oldest first."""
        entries = self._store().run(lambda state: dict(state.checkpoints))
        names = sorted(entries, key=lambda name: entries[name]["commit"])
        return {name: deepcopy(entries[name]["metadata"]) for name in names}

    @property
    def url(self) -> str:
        """The store's absolute path or URL."""
        return self._store().backend.url

    @property
    def capacity(self) -> int | None:
        """The most live steps, or None."""
        return self._config().capacity

    @property
    def max_bytes(self) -> int | None:
        """The size to which the shards are held, or None."""
        return self._config().max_bytes

    @property
    def eviction(self) -> Eviction:
        """What is kept."""
        return cast(Eviction, self._config().eviction)

    @property
    def sampler(self) -> SamplerOption:
        """What is drawn."""
        return cast(SamplerOption, self._config().sampler)

    @property
    def max_uses(self) -> int | None:
        """The draws after which a step is removed, or None."""
        return self._config().max_uses

    def stats(self) -> dict[str, Any]:
        """Lifetime counts of steps, the store's size, and this buffer's use of its cache."""
        store = self._store()
        return store.run(store.stats)

    def close(self) -> None:
        """Commit, leave the store readable by plain zarr, and release it. Safe to repeat."""
        self._population = None
        self._handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __copy__(self) -> Self:
        return type(self)(copy(self._handle))

    def __repr__(self) -> str:
        store = self._handle.store
        if store is None or store.is_closed:
            return f"<diskreplay.Buffer, {'not yet opened' if self._handle.ticket else 'closed'}>"
        return f"<diskreplay.Buffer {self.url!r}, {len(self)} steps>"

    def _add(self, call: Callable[[Writer], Result]) -> Result:
        store = self._store()
        writer = store.require_writer()
        with store.limiter.adding() if store.limiter else nullcontext():
            result = call(writer)
        writer.advice.give(depth=4)
        return result

    def _config(self) -> Config:
        return self._store().run(lambda state: state.config)


def _checked_limit(limit: Any, mode: str) -> RateLimit | None:
    if not isinstance(limit, RateLimit | None):
        raise UsageError(f"limit must be a dr.RateLimit, not {limit!r}")
    if limit and mode == "r":
        raise UsageError("limit holds a writer's draws to its adds, so mode='r' takes none")
    return limit
