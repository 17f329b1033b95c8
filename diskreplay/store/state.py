"""Everything that a commit holds, and how it goes into one and comes back out."""

import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import CorruptionError, NotEnoughData
from diskreplay.index import persistence, runs
from diskreplay.index import records as r
from diskreplay.index.index import Index, Keeping
from diskreplay.index.priorities import Scale
from diskreplay.index.rosters import Rosters
from diskreplay.kernels.rng import derive_seed
from diskreplay.kernels.runs import successors_among
from diskreplay.options import Prioritized, Reservoir
from diskreplay.sampling.keeper import Keeper
from diskreplay.sampling.state import DrawState
from diskreplay.schema.field import Field, is_text
from diskreplay.schema.schema import Schema
from diskreplay.storage.catalog import Catalog, Segment, bounded
from diskreplay.storage.commit import NEWEST_FORMAT, USUAL_FORMAT, Blob, Commit, blaming
from diskreplay.storage.labels import Label
from diskreplay.storage.ledger import Ledger
from diskreplay.storage.log import Log
from diskreplay.storage.pages import Directory, PageFile, Shelf
from diskreplay.storage.pins import Pins
from diskreplay.storage.tail import TAIL, Tail
from diskreplay.store import manifest
from diskreplay.store.config import Config
from diskreplay.store.expiry import Expiry
from diskreplay.store.recent_uses import RecentUses
from diskreplay.store.vocabulary import Vocabulary

# Each commit is a file and a request, so none counts for less than this when deciding to fold.
LEAST_COMMIT_WEIGHT = 4096
_KEPT_BIRTHS = 256


class Touched(NamedTuple):
    """The segments whose mutable values differ from those at a `lineage` and a count of `edits`."""

    lineage: int
    edits: int
    segments: set[int]


class State:
    """The state of a store, at a commit or ahead of it.

    Attributes:
        number, base, digest: the commit that this state follows, and its chain's snapshot.
        format: the format version of that commit, or of one that has been captured since.
        session: changes with the writer, and with every edit of the fields but `annotate`.
        next_file: the first number that no page file has had.
        retired: the page files that only checkpoints need, by number. Each entry is the commits
            from which and until which it was listed, its pages, its size and its digest.
        weight: about how many bytes loading that chain goes through.
        ids_open: whether ids from `next_id` on may have been handed out and not committed.
        recording_from: the first id that the writer gave, until it closes.
        left_open: the lengths of the open episodes that earlier crashes left, by id.
        skips_resets: whether any call has taken rows from next-step environments.
        unsealed_from: the live steps from this id on are in the tail.
        edits: rises whenever a mutable field changes, or an episode is trimmed.
        touched: the segments whose mutable values have been set since a writer opened the store.
        births: the session of each recent writer that added steps, by the id of its first episode.
        pace: the ratio, the `min_size` and the offset of the writer's rate limit, if it has one.
        views: the progress of the views and mixes that resume with the writer.
        lineage: the number of the latest rewind's commit.
        is_dirty: whether there is anything to commit.
        is_torn: following a commit failed halfway, so this state must not be used.
    """

    def __init__(
        self, scratch: str | None, config: Config, seed: int = 0, shelf: Shelf | None = None
    ) -> None:
        self.uid, self.session, self._scratch = uuid.uuid4().hex, "", scratch
        self.shelf = shelf = shelf or Shelf()
        self.number, self.base, self.digest, self.weight = -1, 0, "", 0
        self.format = USUAL_FORMAT
        self.config = config
        self.schema: Schema | None = None
        self.tail: Tail | None = None
        self.index = Index(scratch, derive_seed(seed, 0), shelf)
        self.draws = DrawState(derive_seed(seed, 1))
        self.views = Keeper()
        self.catalog = Catalog(shelf)
        self.checkpoints = Ledger("checkpoints", shelf, is_numbered=False)
        self.connectors, self.metadata = Ledger("connectors"), Ledger("metadata")
        self.retired = Ledger("retired", check=manifest.check_retired)
        self.episode_metadata = Ledger("episodes", shelf)
        self.stream_names = Ledger("streams", shelf, check=manifest.check_stream_name)
        # The number of each actor's last call that was applied.
        self.clients = Ledger("clients", check=manifest.check_client)
        self.blocks = Ledger("blocks", check=manifest.check_block)
        self.receipts = Ledger("receipts", shelf, check=manifest.check_receipt)  # Of appends.
        self.births = Ledger("births", check=manifest.check_birth)
        self.vocabulary = Vocabulary(shelf)
        self.recent_uses = RecentUses(self.index)
        self.expiries: dict[str, tuple[Schema, Expiry]] = {}  # Derived, and never stored.
        self.touched: Touched | None = None
        self.pace: list[float] | None = None
        self.recording_from: int | None = None
        self.left_open: dict[int, int] = {}
        self.skips_resets = False
        self.ids_open = self.is_dirty = self.is_torn = False
        self.unsealed_from = self.edits = self.lineage = self.next_file = 0

    @classmethod
    def load(cls, log: Log, number: int, shelf: Shelf | None = None) -> "State":
        """The state at a commit. No page is read. Two states share a `shelf` to share parts."""
        newest = log.header(number)
        with blaming(newest):
            shelf = shelf or Shelf(log.backend, newest.header.get("pages"))
        state = cls(log.backend.scratch, Config(), shelf=shelf)
        state.follow(log.read(newest.header["base"], number))
        return state

    @cached_property
    def pins(self) -> Pins:
        return Pins(self.checkpoints.values())

    @cached_property
    def rosters(self) -> Rosters:
        return Rosters(self.index)

    def set_checkpoint(self, name: str, entry: dict[str, Any] | None) -> None:
        """Enter a checkpoint, or with None, remove it."""
        if "pins" in vars(self):
            if name in self.checkpoints:
                self.pins.remove(self.checkpoints[name])
            if entry is not None:
                self.pins.add(entry)
        if entry is None:
            self.checkpoints.pop(name, None)
        else:
            self.checkpoints[name] = entry

    @property
    def next_format(self) -> int:
        """The version of the next commit. It never falls, as checkpoints keep older commits."""
        is_beyond_release_2 = self.config.awaits_checkpoints
        is_beyond_release_2 |= self.receipts.is_paged or bool(self.receipts)
        fields = [*self.known_fields.values(), *self.catalog.homes.values()]
        is_beyond_release_2 |= any(field.mutable and is_text(field) for field in fields)
        codecs = [field.compression for field in fields]
        is_beyond_release_2 |= "depth" in codecs or self.config.compression.names("depth")
        return max(self.format, NEWEST_FORMAT if is_beyond_release_2 else USUAL_FORMAT)

    @property
    def stored_scale(self) -> Scale | None:
        """What a commit is to hold the masses of pages for."""
        sampler = self.config.sampler
        if isinstance(sampler, Prioritized) and self.index.steps.is_paged:
            return Scale(sampler.alpha, sampler.eps)
        return None

    @property
    def keeping(self) -> Keeping:
        eviction, rule = self.config.eviction, r.FIFO
        if isinstance(eviction, Reservoir):
            rule = r.STEP_RESERVOIR if eviction.unit == "step" else r.EPISODE_RESERVOIR
        return Keeping(rule, self.config.capacity or 2**62)

    @property
    def known_fields(self) -> dict[str, Field]:
        """Before the first step, the declared ones."""
        return self.schema.fields if self.schema else self.config.declared

    def dropped_fields(self) -> dict[str, Field]:
        """By home, the fields that are gone, and whose shards some segments may still hold."""
        current = self.schema.by_home() if self.schema else {}
        return {h: f for h, f in self.catalog.stored_fields(None).items() if h not in current}

    def require_schema(self) -> Schema:
        if self.schema is None:
            raise NotEnoughData("the store has no steps yet")
        return self.schema

    def metadata_of(self, episode_id: int) -> Any:
        metadata = self.episode_metadata.get(str(episode_id))
        return {} if metadata is None else deepcopy(metadata)

    def note_birth(self) -> None:
        """This tells apart the takes of two copies of a store, even if they are equal."""
        self.births[str(self.index.counters[r.NEXT_EPISODE])] = self.session
        for key in sorted(self.births, key=int)[:-_KEPT_BIRTHS]:
            del self.births[key]

    def coded(self, columns: Mapping[str, Array]) -> Mapping[str, Array]:
        """Some fields as the index takes them. The codes must be stored before the next call."""
        if not (names := [name for name in self.require_schema().coded if name in columns]):
            return columns
        if self.vocabulary.is_overgrown(len(self.index)):
            self.prune_texts()
        return {**columns, **{name: self.vocabulary.codes(columns[name]) for name in names}}

    def prune_texts(self) -> None:
        if self.schema and (self.vocabulary.ledger.is_paged or self.vocabulary.ledger):
            tables = [self.index.mutable[name] for name in self.schema.coded]
            self.vocabulary.prune(tables, self.index.live_positions())

    def set_mutable(self, positions: Array, columns: Mapping[str, Array]) -> None:
        """Set some fields at distinct positions. What may fail comes before the first is set."""
        index, columns = self.index, self.coded(columns)
        for name in columns:
            index.mutable[name].load(positions)
        if self.touched:
            rows = index.describe(positions).refs >> 1
            self.touched.segments.update((rows[rows < TAIL] >> index.segment_shift).tolist())
        for name, values in columns.items():
            index.mutable[name].put(positions, values)
        self.edits += 1

    def remove_used_up(self, positions: Array) -> None:
        """Remove the drawn steps that have reached `max_uses`, now or at the next checkpoint."""
        used_up = positions[self.index.uses.read(positions) >= self.config.max_uses]
        if self.config.awaits_checkpoints:
            self.recent_uses.note(positions, used_up)
        else:
            self.index.remove(used_up, by_hand=False)

    def ledgers(self) -> dict[str, Ledger]:
        return {
            "segments": self.catalog.ledger,
            "checkpoints": self.checkpoints,
            "connectors": self.connectors,
            "metadata": self.metadata,
            "episodes": self.episode_metadata,
            "streams": self.stream_names,
            "clients": self.clients,
            "blocks": self.blocks,
            "retired": self.retired,
            "receipts": self.receipts,
            "births": self.births,
            "texts": self.vocabulary.ledger,
            "unacknowledged": self.recent_uses.ledger,
        }

    def directories(self) -> list[Directory]:
        ledgers = [ledger.directory for ledger in self.ledgers().values()]
        return [table.directory for table in self.index.tables()] + ledgers

    def listed_files(self) -> list[PageFile]:
        return [file for each in self.directories() for file in each.files.values()]

    def page_files(self) -> list[PageFile]:
        """All that must be kept, whether this state lists them or a checkpoint does."""
        retired = [
            PageFile(int(number), born, pages, 0, size, bytes.fromhex(digest))
            for number, (born, _, pages, size, digest) in self.retired.items()
        ]
        return self.listed_files() + retired

    def retire(self, file: PageFile, died: int) -> None:
        self.retired[str(file.number)] = [file.born, died, file.pages, file.size, file.digest.hex()]

    def tail_positions(self, from_id: int = 0, below_id: int | None = None) -> Array:
        lo = self.index.position_from(max(from_id, self.unsealed_from))
        hi = None if below_id is None else self.index.position_from(below_id)
        return self.index.live_positions(lo, hi)

    def live_segments(self) -> dict[int, int]:
        """How many live steps each segment has, for those with any."""
        live = self.index.segments.data[: self.index.segments.count]
        (numbers,) = live.nonzero()
        return dict(zip(numbers.tolist(), live[numbers].tolist(), strict=True))

    def drop_dead(self, lazily: bool = True) -> None:
        """Forget what only dead steps needed. This changes no result, so damage just stops it."""
        index, metadata = self.index, self.episode_metadata
        with suppress(CorruptionError):
            index.drop_dead_steps()
            generation = index.episodes.generation
            dropped = index.drop_dead_episodes(lazily).tolist()
            if index.episodes.generation == generation and index.episodes.is_paged:
                metadata.abandon(dropped, dropped[-1] + 1 if dropped else 0)
            elif dropped or not lazily:
                kept = set(map(str, index.episodes.all()["id"].tolist())) if metadata else set()
                for key in [key for key in metadata if key not in kept]:
                    del metadata[key]

    def store_masses(self) -> None:
        try:
            self.index.priorities.store_masses(self.stored_scale)
        except CorruptionError:  # A commit must go on beside a damaged page.
            self.index.priorities.store_masses(None)

    def segment_positions(self, segment: Segment) -> Array:
        """The positions of a segment's live steps."""
        index = self.index
        lo, hi = index.position_from(segment.first_id), index.position_from(segment.last_id + 1)
        index.steps.load_range(lo := max(lo, index.head), hi)
        steps = index.steps.span(lo, hi)
        is_here = steps["row"] >> index.segment_shift == segment.number
        return lo + np.flatnonzero(is_here & (steps["flags"] & r.LIVE != 0))

    def capture(self, whole: bool, unsaved_from: int) -> tuple[dict[str, Any], dict[str, Blob]]:
        """The next commit, as copies: a snapshot, or a delta with the tail from an id on."""
        self.format = self.next_format
        self.recent_uses.save()
        index, blobs = persistence.capture(self.index, whole)
        for ledger in self.ledgers().values():
            blobs |= ledger.capture(whole)
        positions = self.tail_positions(0 if whole else unsaved_from)
        if self.tail and len(positions):
            slots = self.index.steps.column("row", positions) - TAIL
            blobs |= self.tail.capture(slots, successors_among(self.index.steps, positions))
        header = {
            "format": self.format,
            "store": self.uid,
            "number": self.number + 1,
            "base": self.number + 1 if whole else self.base,
            "parent": self.digest,
            "time": time.time(),
            "config": self.config.to_json(),
            "schema": self.schema and self.schema.to_json(),
            "layout": self.catalog.layout_to_json(),
            "stored_bytes": dict(self.catalog.stored_bytes),
            "listed": self.catalog.listed_to_json(),
            "pages": self.shelf.to_json(),
            "checkpoints": None
            if self.checkpoints.is_paged
            else {name: entry["steps"] for name, entry in self.checkpoints.items()},
            "index": index,
            "draws": self.draws.to_json(),
            "tail_half": self.tail.half if self.tail else 0,
        }
        marks = (
            "ids_open",
            "recording_from",
            "unsealed_from",
            "edits",
            "lineage",
            "next_file",
            "session",
            "skips_resets",
        )
        header |= {"pace": self.pace} if self.pace else {}
        header |= {"left_open": list(map(list, self.left_open.items()))} if self.left_open else {}
        header |= {"views": self.views.saved} if self.views.saved else {}
        return header | {name: getattr(self, name) for name in marks}, blobs

    def confirm(self) -> None:
        """Note that the last capture is durable."""
        for table in self.index.tables():
            table.confirm()
        for ledger in self.ledgers().values():
            ledger.confirm()

    def follow(self, commits: Iterator[Commit]) -> None:
        """Apply a chain, or deltas that continue this state."""
        commit, is_fresh, self.is_torn = None, self.number < 0, True
        for commit in commits:
            self._apply(commit)
        if commit is not None:
            with blaming(commit):
                self.draws = DrawState.from_json(commit.header["draws"])
                self.views = Keeper.from_json(commit.header.get("views", []))
                self.config = Config.from_json(commit.header["config"])
                self.pace = manifest.checked_pace(commit.header.get("pace"))
                if not self.index.is_paged:  # Pages are checked as they are read.
                    self._check_index(thoroughly=is_fresh)
        self.is_torn = False

    def label(self, positions: Array) -> Label:
        """What a segment that holds these live steps says about itself, but for their rows."""
        assert self.schema is not None
        lines = runs.label_lines(self.index, positions)
        about = {
            "store": self.uid,
            "config": self.config.to_json(),
            "schema": self.schema.to_json(),
            "streams": self.stream_names.some(runs.stream_keys(lines)),
        }
        return Label(lines, about)

    def use_segment_rows(self, rows: int) -> None:
        self.catalog.segment_rows = rows
        self.index.segment_shift = max(rows.bit_length() - 1, 0)

    def adopt_schema(self, schema: Schema) -> None:
        """Take these fields, with an empty tail."""
        tail = Tail(schema, 0)
        self.index.adopt_mutable(self.index.mutable_tables(schema))
        self.schema, self.tail = schema, tail

    def check(self) -> None:
        """Read every page, and raise `ValueError` unless the parts agree."""
        for table in self.index.tables():
            table.load_range()
        for ledger in self.ledgers().values():
            len(ledger)
        self._check_index(thoroughly=True, ledgers_too=True)

    def _check_index(self, thoroughly: bool, ledgers_too: bool = False) -> None:
        """`thoroughly` takes a pass over the steps. `ledgers_too` reads those that are paged."""
        if not thoroughly:
            persistence.check_records(self.index)
            return
        persistence.check_links(self.index, 2 * self.tail.half if self.tail else 0)
        if ledgers_too or not self.stream_names.is_paged:
            manifest.check_streams(self.stream_names, self.index.streams.all())
        if ledgers_too or not self.catalog.ledger.is_paged:
            manifest.check_segments(self.catalog, self.live_segments(), self.schema)
        sealed = int(self.index.segments.data[: self.index.segments.count].sum())
        in_tail = self.index.steps.read(self.tail_positions())["row"] >= TAIL
        if not in_tail.all() or len(in_tail) != len(self.index) - sealed:
            raise ValueError("its index and its tail disagree")

    def _apply(self, commit: Commit) -> None:
        first_id = 0 if commit.is_snapshot else self.index.next_id
        with blaming(commit):
            self._apply_layout(commit)
        persistence.apply(self.index, commit, self.schema)
        with blaming(commit):
            self._apply_contents(commit, first_id)

    def _apply_layout(self, commit: Commit) -> None:
        header = commit.header
        if not commit.is_snapshot and (self.number < 0 or header["parent"] != self.digest):
            raise ValueError("it does not follow the commit before it")
        if header.get("pages", self.shelf.to_json()) != self.shelf.to_json():
            raise ValueError("it changes the size of the index's pages")
        if header["schema"] != (self.schema and self.schema.to_json()):
            self.schema = manifest.checked_schema(header["schema"], self.schema)
        self.catalog.load_layout(header["layout"], self.schema)
        self.use_segment_rows(self.catalog.segment_rows)

    def _apply_contents(self, commit: Commit, first_id: int) -> None:
        header, is_snapshot = commit.header, commit.is_snapshot
        self.checkpoints.check = partial(manifest.check_checkpoint, header["number"])
        for name, ledger in self.ledgers().items():
            (self.catalog if name == "segments" else ledger).apply(commit)
        self._apply_tail(commit, first_id)
        self.uid, self.number, self.base = header["store"], header["number"], header["base"]
        self.ids_open = bool(header["ids_open"])
        since = header.get("recording_from", 0 if self.ids_open else None)
        self.recording_from = since if since is None else bounded("an id", since, 2**63 - 1)
        self.left_open = {
            bounded("an id", episode, 2**63 - 1): length
            for episode, length in header.get("left_open", ())
        }
        for mark in ("unsealed_from", "edits", "lineage"):
            setattr(self, mark, bounded(mark, header[mark], 2**63 - 1))
        self.next_file = bounded("the next page file", header.get("next_file", 0), 10**11)
        self.digest, self.format = commit.digest, header["format"]
        self.skips_resets = bool(header.get("skips_resets", True))
        self.session = header.get("session", "")
        sizes = {name: commit.sizes(name) for name in header["blobs"]}
        self.weight = self.weight * (not is_snapshot) + commit_weight(sizes, is_snapshot)

    def _apply_tail(self, commit: Commit, first_id: int) -> None:
        if self.schema is None:
            return
        half = manifest.checked_tail(commit, self.schema, self.catalog.segment_rows)
        manifest.check_slots(commit, self.index, first_id)
        if self.tail is None or self.tail.half != half:
            self.tail = Tail(self.schema, half if commit.has("tail/slots") else 0, self._scratch)
        self.tail.follow(self.schema)
        if commit.has("tail/slots"):
            self.tail.apply(commit)


def commit_weight(sizes: dict[str, tuple[int, int]], is_snapshot: bool) -> int:
    """From each blob's stored and plain size. A snapshot's index counts plain, as the next one
    is foreseen so. A delta's counts at least a quarter of that, as loading must go through it."""
    total = 0
    for name, (stored, plain) in sizes.items():
        is_index = not name.startswith(("tail/", "ledger/"))
        total += max(stored, plain // (1 if is_snapshot else 4)) if is_index else stored
    return max(total, LEAST_COMMIT_WEIGHT)
