"""`open`, and the `Buffer` that it returns."""

import os
import warnings
import weakref
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from copy import copy, deepcopy
from enum import Enum
from functools import partial
from typing import Any, Self, cast

from diskreplay.base import checks
from diskreplay.base.checks import ArrayLike, Json, Step
from diskreplay.base.urls import absolute_url
from diskreplay.batch import Array, Episode
from diskreplay.codecs.settings import Compression
from diskreplay.errors import OutOfMemory, UsageError, reporting_memory
from diskreplay.kernels.trees import are_plain_priorities
from diskreplay.options import Eviction, RateLimit, SamplerOption
from diskreplay.reading.handle import Handle
from diskreplay.reading.source import Connector, Result
from diskreplay.sampling.reading import Fields
from diskreplay.schema import changes
from diskreplay.schema.field import Field
from diskreplay.schema.steps import Given, RowOptions, merged_step
from diskreplay.server.server import Server
from diskreplay.store.config import Config, Request
from diskreplay.store.editing import edits, tags
from diskreplay.store.editing.fields import add_field, annotate, edit_fields
from diskreplay.store.population import StorePopulation
from diskreplay.store.recovery import open_store
from diskreplay.store.rewind import warning_about_kept_states
from diskreplay.store.writing.writer import Writer
from diskreplay.view import StoreSource, View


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
    acknowledge: str | None = None,
    limit: RateLimit | None = None,
    seed: int | None = None,
    cache: int | str = "512MB",
    cache_dir: str | os.PathLike[str] | None = None,
    flush_every: float | None = 5.0,
    checkpoint: str | None = None,
    missing_ok: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> "Buffer":
    """Open the store at a path or an fsspec URL, creating it if need be.

    `capacity`, `max_bytes`, `eviction`, `sampler`, `schema`, `compression`, `max_uses` and
    `acknowledge` are saved in the store, and come from there when you leave them out. Of these,
    only `max_bytes`, `sampler`, `max_uses` and `acknowledge` can be changed by reopening.

    Args:
        url: a folder, or a URL such as "s3://bucket/run".
        mode: "a" creates or resumes, "x" only creates, and "r" only reads. No mode erases a store.
        capacity: the most steps to keep. By default there is no limit.
        max_bytes: a size such as "50GB". The oldest steps are evicted to hold the shards to it.
        eviction: which steps are kept once the store is full. The default is `Fifo()`.
        sampler: how steps are sampled. The default is `Uniform()`.
        schema: `Field`s by name. The first step decides the fields that are not named here.
        compression: one codec for every picture field, or codecs by `fnmatch` pattern, as in
            `{"obs/images/*": "h264"}`. A `Field`'s own codec wins, then the first pattern that
            matches.
        max_uses: a step is removed once the writer has sampled it this many times.
        acknowledge: when a use under `max_uses` lasts. With "sample", the default, it does at once.
            With "checkpoint", reopening takes back the uses since the last checkpoint. That needs
            `max_uses`, and excludes `capacity`, `max_bytes` and a `Reservoir`.
        limit: makes sampling and adding wait for each other, to keep a replay ratio.
        seed: seeds a new store or a reader. A resumed writer continues its stored random
            generators.
        cache: the most step data to hold in RAM.
        cache_dir: the folder for an index that outgrows RAM, and for a bucket's disk cache.
        flush_every: a change is committed within this many seconds. None turns that timer off.
        checkpoint: the name of a checkpoint to rewind to or, in mode "r", to read. A rewind saves
            any steps and edits that it discards in the checkpoint "before-rewind".
        missing_ok: if there is no such checkpoint, open the store as if none were named.
        storage_options: fsspec's options for the URL, such as credentials.

    Returns: the open `Buffer`.

    Raises: `LockedError` if another writer has the store open; `SchemaError` if `schema` or
    `compression` disagrees with the store; `UsageError` if the capacity or the eviction does, if
    the checkpoint does not exist, if the folder holds something else, or if mode "r" finds no store
    or mode "x" finds one.
    """
    if flush_every is not None:
        flush_every = checks.number("flush_every", flush_every, most=1e9)
    request = Request(
        url=absolute_url(url),
        mode=checks.one_of("mode", mode, ("a", "x", "r")),
        config=Config.checked(
            capacity, eviction, sampler, schema, max_uses, compression, max_bytes, acknowledge
        ),
        seed=None if seed is None else checks.seed(seed),
        cache_bytes=checks.byte_size("cache", cache),
        cache_dir=None if cache_dir is None else absolute_url(cache_dir),
        flush_every=flush_every,
        checkpoint=checkpoint,
        storage_options=checks.mapping("storage_options", storage_options),
        missing_ok=bool(missing_ok) and isinstance(checkpoint, str),
        limit=_checked_limit(limit, mode),
    )
    store = open_store(request)
    buffer, config = Buffer(Handle(store)), store.run(lambda state: state.config)
    is_rewound = store.is_writable and store.request.checkpoint is not None
    if is_rewound and (warning := store.run(partial(warning_about_kept_states, store.log))):
        warnings.warn(warning, stacklevel=2)
    if config.own_sampler and sampler is None:
        warnings.warn(
            f"this store last drew with {config.own_sampler}, which is not stored; without "
            f"sampler= it draws with {config.sampler}",
            stacklevel=2,
        )
    return buffer


class Buffer(StoreSource):
    """An open store, to which you add steps and from which you sample. Get one from `open`.

    `len(buffer)` is the number of steps that it holds. A buffer is closed at the end of a `with`
    block, when it is garbage collected, and at exit. It is safe to share between threads. A pickled
    or forked copy is a reader at the last commit.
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
        """Add one step, whose fields are given in `step`, as keywords, or both.

        The values are copied. The first step sets the store's schema. An episode ends at a step
        that is `terminated` or `truncated`, and is cut when a step's `obs` differs from its
        stream's last `next_obs`. Under a `RateLimit`, every adding call may wait for sampling to
        catch up.

        Args:
            stream: the name of the environment or agent that the step comes from.
            priority: the step's priority. By default it is the highest seen so far.

        Returns: the step's id, or -1 if a `Reservoir` did not keep the step.

        Raises: `SchemaError` if a field is missing or unknown, has another shape, or does not fit
        its dtype; `TimeoutError` if a rate limit's timeout passes.
        """
        store = self._handle.store or self._store()
        writer = store.writer or store.require_writer()
        if step is not None:
            fields = step if type(step) is dict and not fields else merged_step(step, fields)
        try:
            if store.limiter is None:
                step_id = writer.add(fields, stream, priority)
            else:
                with store.limiter.adding():
                    step_id = writer.add(fields, stream, priority)
        except MemoryError as error:  # The decorator would take a tenth of this call's time.
            raise OutOfMemory.like(error) from None
        if writer.advice.due:
            writer.advice.give()
        return step_id

    def extend(
        self, steps: Step, *, stream: int | str = 0, priority: ArrayLike | None = None
    ) -> Array:
        """Add consecutive steps of one stream, which may span several episodes.

        Args:
            steps: fields whose first dimension is time.
            priority: one priority for all the steps, or one for each.

        Returns: the steps' ids, with -1 for any that a `Reservoir` did not keep.

        Raises: the errors of `add`, and `SchemaError` if the fields differ in length. No step is
        added then.
        """
        return self._add(lambda writer: writer.extend(Given.many(steps), stream, priority))

    def add_batch(
        self,
        steps: Step,
        *,
        streams: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        priority: ArrayLike | None = None,
        autoreset: str | Enum | None = None,
        final_obs: Any = None,
    ) -> Array:
        """Add one step from each of N streams, such as the environments of a vector environment.

        Args:
            steps: fields whose first dimension is the stream.
            streams: the streams' names. By default they are 0 to N - 1.
            mask: N booleans. Only the rows where it is true are stored.
            priority: one priority for all the rows, or one for each.
            autoreset: the environment's autoreset mode, as text or as Gymnasium's `AutoresetMode`.
                "next_step" skips each stream's row after its episode ends, "same_step" requires
                `final_obs` when an episode ends, and "disabled" stores every row.
            final_obs: replaces `next_obs` in the rows that end an episode. It is shaped like
                `next_obs`, or has an entry for each row, which may be None where no episode ends.

        Returns: the N ids, with -1 for rows that were masked, skipped or not kept by a `Reservoir`.

        Raises: the errors of `extend`; `UsageError` if a stream is named twice, or if "same_step"
        gets no `final_obs` when it needs one.
        """
        options = RowOptions(streams, mask, priority, autoreset, final_obs)
        return self._add(lambda writer: writer.add_batch(Given.many(steps), options))

    def add_rollout(
        self,
        steps: Step,
        *,
        streams: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        priority: ArrayLike | None = None,
        autoreset: str | Enum | None = None,
        final_obs: Any = None,
    ) -> Array:
        """Add `[time, stream, ...]` arrays, as one `add_batch` for each time step would.

        Args:
            streams, autoreset: as for `add_batch`.
            mask, priority: arrays of shape `[time, stream]` or `[stream]`, or one value.
            final_obs: shaped like `next_obs`, or a list of what `add_batch` would get at each time
                step.

        Returns: the ids, of shape `[time, stream]`, with -1 for rows that were not stored.

        Raises: the errors of `add_batch`. No step is added then.
        """
        options = RowOptions(streams, mask, priority, autoreset, final_obs)
        return self._add(lambda writer: writer.add_rollout(steps, options))

    def add_episode(self, steps: Step, *, stream: int | str = 0, metadata: Json = None) -> int:
        """Add one whole episode, after cutting any episode that is open on its stream.

        Args:
            steps: fields of T rows. `obs` may have T + 1 rows, in place of `next_obs`.
            metadata: JSON to keep with the episode.

        Returns: the episode's id, or -1 if a `Reservoir` did not keep it.

        Raises: the errors of `extend`; `UsageError` if there are no steps, if they hold more than
        one episode, or if they exceed the capacity of a `Reservoir(unit="episode")`.
        """
        return self._add(lambda writer: writer.add_episode(Given.episode(steps), stream, metadata))

    @reporting_memory
    def end_episode(self, stream: int | str = 0, *, metadata: Json = None) -> None:
        """Cut the stream's open episode, so that its next step begins a new one.

        `metadata` becomes that episode's. If none is open, it goes to the stream's last episode.

        Raises: `UsageError` if `metadata` is given for a stream that has had no episode.
        """
        writer = self._store().require_writer()
        writer.end_episode(stream, metadata)
        writer.advice.give(depth=4)

    @reporting_memory
    def discard_episode(self, stream: int | str = 0) -> None:
        """Remove the stream's open episode, if any, so that its next step begins a new one."""
        self._store().require_writer().discard_episode(stream)

    def serve(self, address: str | os.PathLike[str] | None = None) -> Server:
        """Start serving actors and learners in other processes, which reach it with `connect`.

        Args:
            address: the path of the Unix socket to listen on. The default follows from the store's
                URL, so actors find it again after a restart.

        Returns: the running `Server`. Closing the buffer closes it too.

        Raises: `LockedError` if another server is listening there; `UsageError` if the path is too
        long for a socket, or holds something else.
        """
        return Server(self._store(), address, self)

    @reporting_memory
    def update(self, ids: ArrayLike, **fields: ArrayLike) -> int:
        """Set mutable fields of some steps, as in `update(ids, advantage=values, stage="grasp")`.

        Each field takes one value for all the ids, or a value for each. Ids of steps that have been
        removed are skipped, and the last of a repeated id wins.

        Returns: the number of ids that were not skipped.

        Raises: `SchemaError` if a field is not mutable, or its values do not fit it.
        """
        return edits.update(self._store(), self._whole_ids(ids), fields)

    @reporting_memory
    def annotate(self, field: str, fn: Callable[[Episode], ArrayLike]) -> None:
        """Fill a mutable field with `fn(episode)` for every episode, creating the field if need be.

        `fn` returns a value for each step of the episode. Nothing changes until it has succeeded
        for all episodes.

        Raises: `SchemaError` if the field exists and is not mutable, or if the values do not fit
        it.
        """
        annotate(self._store(), field, fn)

    @reporting_memory
    def add_field(
        self,
        name: str,
        field: Field,
        *,
        fill: ArrayLike | str | Callable[[Episode], Any] = 0,
        fields: Fields = None,
        replace: bool = False,
    ) -> None:
        """Add a field to every stored step, and commit.

        Later steps must supply the field, unless it is mutable or its fill is a constant.

        Args:
            fill: one value for all steps, or a function from an `Episode` to its steps' values. For
                a part of `obs` in a store with `next_obs`, the function returns T + 1 rows.
            fields: the fields that the function needs. By default it gets them all.
            replace: rewrite the field if it exists. The function can read the old values.

        Raises: `SchemaError` if the field exists and `replace` is false, if the values do not fit
        it, or if it is one that ends episodes; `UsageError` if the store has never had a step.
        """
        add_field(self._store(), name, field, fill, checks.reusable(fields), bool(replace))

    @reporting_memory
    def drop_field(self, name: str) -> None:
        """Remove a field, or all the fields nested under a name, and commit.

        A part of `obs` takes its `next_obs` along. `compact` frees the disk space.

        Raises: `UsageError` if there is no such field; `SchemaError` if it ends episodes, or if no
        field would be left.
        """
        edit_fields(self._store(), [name], {}, {})

    @reporting_memory
    def rename_field(self, old: str, new: str) -> None:
        """Rename a field, or all the fields nested under a name, and commit. No data is rewritten.

        Raises: `UsageError` if there is no such field; `SchemaError` if the new name is taken, if
        the change would alter which fields end episodes, or if it moves a field into or out of
        `obs` in a store with `next_obs`.
        """
        edit_fields(self._store(), [], {changes.checked_name(old): new}, {})

    @reporting_memory
    def update_metadata(self, metadata: Mapping[str, Json]) -> None:
        """Merge keys into the store's own metadata, and commit. A value of None removes its key.

        Raises: `UsageError` if a key is not text, or a value is not JSON.
        """
        tags.update_metadata(self._store(), metadata)

    @reporting_memory
    def update_episodes(self, ids: ArrayLike, metadata: Mapping[str, Json]) -> None:
        """Merge keys into some episodes' metadata, and commit. A value of None removes its key.

        Raises: `KeyError` if an episode does not exist; `UsageError` if a key is not text, a value
        is not JSON, or an episode's metadata is not a dict. No episode is changed then.
        """
        tags.update_episodes(self._store(), ids, metadata)

    @reporting_memory
    def trim(
        self,
        episode_id: int,
        start: int | None = 0,
        stop: int | None = None,
        *,
        ended: str | None = None,
    ) -> None:
        """Keep only `episode[start:stop]`, as a whole episode, and commit.

        The kept steps keep their ids. An episode that loses its end counts as "cut", unless
        `ended` is "terminated" or "truncated". That sets the flag of the last step that is kept.

        Raises: `KeyError` if the episode does not exist; `UsageError` if no step would be left, or
        if the store lacks the flag that `ended` names.
        """
        bounds = [
            None if at is None else checks.whole("start and stop", at, -(2**62))
            for at in (start, stop)
        ]
        kept = {checks.whole("episode_id", episode_id, 0): slice(*bounds)}
        edits.trim(self._store(), kept, ended)

    @reporting_memory
    def update_priorities(self, ids: ArrayLike, values: ArrayLike) -> int:
        """Set the priorities of some steps, as they are before the sampler's `eps` and `alpha`.

        Ids of steps that have been removed are skipped, and the last of a repeated id wins. `[n]`
        values are spread over `[n, length]` ids. A reader's priorities are its own, and are not
        stored.

        Returns: the number of ids that were not skipped.

        Raises: `UsageError` if a priority is negative, NaN or infinite, or if the shapes do not
        match.
        """
        if not are_plain_priorities(ids, values):
            ids, values = edits.checked_priorities(self._whole_ids(ids), values)
        return edits.update_priorities(self._store(), ids, values)

    def priorities(self, ids: ArrayLike) -> Array:
        """Read the priorities of some steps, as they are before the sampler's `eps` and `alpha`.

        Returns: a float64 array in the shape of `ids`.

        Raises: `KeyError` if a step does not exist.
        """
        ids = self._whole_ids(ids)
        return edits.require_priorities(ids, edits.read_priorities(self._store(), ids))

    @reporting_memory
    def delete(self, ids: ArrayLike) -> int:
        """Remove some steps. Ids of steps that have already been removed are skipped.

        Returns: the number of steps removed.
        """
        return edits.delete(self._store(), self._whole_ids(ids))

    @reporting_memory
    def delete_episodes(self, ids: ArrayLike) -> int:
        """Remove some episodes, with all their steps.

        Returns: the number of episodes removed.

        Raises: `KeyError` if any of them does not exist. None is removed then.
        """
        return edits.delete_episodes(self._store(), ids)

    @reporting_memory
    def expire(self, field: str, *, below: float, by: str | None = None) -> int:
        """Remove the steps whose `field`, such as a policy's version, is less than `below`.

        Args:
            by: a field that groups steps, as in `sample_groups`. A group that has any such step is
                removed whole.

        Returns: the number of steps removed.

        Raises: `UsageError` if there is no such field, or it does not hold one number for each
        step, or if `by` is not a single field.
        """
        return self._run(lambda whole: edits.expire(cast(StorePopulation, whole), field, below, by))

    @reporting_memory
    def clear(self) -> None:
        """Remove every step. The schema, the settings and the checkpoints stay."""
        edits.clear(self._store())

    @reporting_memory
    def resize(self, n: int | None) -> None:
        """Change the capacity to `n` steps, evicting at once if need be. None removes the limit."""
        edits.resize(self._store(), n)

    @reporting_memory
    def compact(self) -> None:
        """Run compaction now, to free the disk space of removed steps and dropped fields.

        What a checkpoint needs is kept. Compaction does not change what is sampled.
        """
        self._store().require_writer().compact()

    def use(self, connector: Connector, on: str = "sample", name: str | None = None) -> Connector:
        """Append a connector, which is a function from `Batch` to `Batch`, to the buffer's chain.

        The store saves a connector's state with each commit, but not its code, so call this after
        every `open`.

        Args:
            on: "sample" runs it on every sampled batch, and "add" on steps before they are stored.
            name: the name under which its state is saved and restored. The default is its class's
                name.

        Returns: the same connector.

        Raises: `UsageError` if it is not a callable object, if the name is in use and either
        connector has state, or if the saved state does not fit it.
        """
        store = self._store()
        with store.reading() as state:
            if on == "add":
                store.require_writer()
            store.chain.use(connector, on, name, state.connectors, View(weakref.ref(self._handle)))
            if store.writer:
                store.writer.leave_short_path()
        return connector

    @reporting_memory
    def checkpoint(self, name: str, *, metadata: Json = None) -> None:
        """Commit, and give that commit a name to which `open` can rewind.

        A checkpoint copies no steps, but keeps its steps on disk after they are evicted. It
        replaces any checkpoint of the same name. Under `acknowledge="checkpoint"`, it makes the
        uses so far last, and removes the steps that they have used up.

        Args:
            name: text of 1 to 200 characters.
            metadata: JSON to keep with the checkpoint.
        """
        self._store().require_writer().committer.checkpoint(name, metadata)

    @reporting_memory
    def delete_checkpoint(self, name: str) -> None:
        """Delete a checkpoint, and free the disk space that only it needed.

        Raises: `UsageError` if there is no such checkpoint.
        """
        self._store().require_writer().committer.delete_checkpoint(name)

    @property
    def checkpoints(self) -> dict[str, Json]:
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
        """The most steps that the store keeps, or None if there is no limit."""
        return self._config().capacity

    @property
    def max_bytes(self) -> int | None:
        """The size in bytes to which the shards are held, or None if there is no limit."""
        return self._config().max_bytes

    @property
    def eviction(self) -> Eviction:
        """The policy that decides which steps are kept once the store is full."""
        return cast(Eviction, self._config().eviction)

    @property
    def sampler(self) -> SamplerOption:
        """The sampler that `sample` and `sample_sequences` use."""
        return cast(SamplerOption, self._config().sampler)

    @property
    def max_uses(self) -> int | None:
        """How many times a step is sampled before it is removed, or None if there is no limit."""
        return self._config().max_uses

    @property
    def acknowledge(self) -> str:
        """When a use under `max_uses` lasts: at its "sample", or at the next "checkpoint"."""
        return cast(str, self._config().acknowledge)

    def stats(self) -> dict[str, Any]:
        """Report the store's counts and sizes, and this buffer's use of its cache.

        Returns: a dict of numbers. `steps` and `episodes` are those held now. `added`, `evicted`,
        `deleted` and `sampled` count steps over the store's life, and `uses_at_eviction` is how
        often an evicted step had been sampled, on average. `bytes` is the size of all the store's
        files, `pinned_bytes` that of the shards that only checkpoints need, and `raw_bytes` that of
        the steps uncompressed. `cache_bytes`, `cache_hits`, `cache_misses` and `chunks_decoded` are
        this buffer's own. So are `index_bytes`, the RAM that the index's loaded parts take, and
        `scratch_bytes`, the size of its nameless working files.
        """
        store = self._store()
        return store.run(store.stats)

    @reporting_memory
    def close(self) -> None:
        """Commit, leave the store readable by plain zarr, and release it.

        Closing again does nothing.

        Raises: `StorageError` if the commit fails. The store is released all the same.
        """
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
        if store is None or store.access.is_closed:
            return f"<diskreplay.Buffer, {'not yet opened' if self._handle.ticket else 'closed'}>"
        return f"<diskreplay.Buffer {self.url!r}, {len(self)} steps>"

    @reporting_memory
    def _add(self, call: Callable[[Writer], Result]) -> Result:
        store = self._store()
        writer = store.require_writer()
        with store.limiter.adding() if store.limiter else nullcontext():
            result = call(writer)
        writer.advice.give(depth=5)
        return result

    def _config(self) -> Config:
        return self._store().run(lambda state: state.config)


def _checked_limit(limit: Any, mode: str) -> RateLimit | None:
    if not isinstance(limit, RateLimit | None):
        raise UsageError(f"limit must be a dr.RateLimit, not {limit!r}")
    if limit and mode == "r":
        raise UsageError("limit holds a writer's draws to its adds, so mode='r' takes none")
    return limit
