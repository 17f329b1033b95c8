"""One import or export: its options, its progress, and what it has to tell the user."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from diskreplay.errors import UsageError
from diskreplay.formats.names import mapping_rule, top, way_without
from diskreplay.schema.facts import Facts
from diskreplay.schema.field import Field
from diskreplay.schema.nesting import is_under
from diskreplay.schema.schema import fields_from_json

Progress = Callable[[int, int | None], None]


@dataclass(frozen=True)
class Report:
    """Describes what an import or an export did.

    Attributes:
        format: the name of the dataset's format.
        episodes, steps: how many were imported or exported.
        fields: the names of the fields that were imported or exported.
        notes: a sentence for each thing that was left out, repaired or assumed.
        dropped_steps: how many last steps `derive_next_obs` dropped.
        repeated_observations: how many terminal observations `derive_next_obs` repeated.
        layout: how the source arranges its episodes, if its format allows several ways.
        types: the dtype and shape of each imported field, as in "float32[4]".
        bytes: after a dry run, an estimate of how much the store would grow. Otherwise None.
    """

    format: str
    episodes: int
    steps: int
    fields: list[str]
    notes: list[str]
    dropped_steps: int
    repeated_observations: int
    layout: str = ""
    types: dict[str, str] = field(default_factory=dict)
    bytes: int | None = None


@dataclass
class Job:
    """The options are those of `import_dataset` and `export_dataset`.

    Attributes:
        destination: where an export ends up, which is not where it is written.
        total: how many episodes there are, once a reader knows.
        done: how many of them have been read or skipped.
        is_aligned: whether the format settles which action goes with which observation.
        aliases: for a local copy, the URL that the user knows it by.
        videos: the fields that come from video, and `video_steps` about how many steps have it.
        warnings: the notes that cannot wait for the end, and have yet to be given.
        declared: the fields, if the dataset is an export of ours and so lists them.
        metadata: in an import, that which a manifest gives.
        has_metadata: whether a manifest has given it, as those of release 1.0 do not.
        facts: in an export, what the metadata says of the episodes.
        all_metadata: lists that of the stores and all their episodes, exported or not.
    """

    exclude: tuple[str, ...] = ()
    derive_next_obs: bool = False
    progress: Progress | None = None
    complete_only: bool = False
    episode_length: int | None = None
    ends_at: tuple[str, ...] = ()
    last_row: str | None = None
    fps: float | None = None
    video: bool = False
    destination: Path = Path()
    map: dict[str, str] = field(default_factory=dict)
    observed: str | None = None
    bgr: bool = False
    evict: bool = False
    dry_run: bool = False

    layout: str = ""
    is_aligned: bool = True
    aliases: dict[str, str] = field(default_factory=dict)
    skipped: int = 0
    total: int | None = None
    video_steps: int = 0
    videos: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    declared: dict[str, Field] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    facts: Facts = field(default_factory=lambda: Facts({}))
    all_metadata: Callable[[], Iterable[Any]] = tuple
    has_metadata: bool = False
    episodes: int = 0
    steps: int = 0
    dropped_steps: int = 0
    repeated_observations: int = 0
    done: int = 0
    _renames: dict[str, str] | None = None
    _notes: Counter[str] = field(default_factory=Counter)
    _offered: dict[str, None] = field(default_factory=dict)
    _matched: set[str] = field(default_factory=set)
    _mapped: set[str] = field(default_factory=set)

    def note(self, text: str) -> None:
        """Tell the user something, once however often it comes up."""
        self._notes[text] += 0

    def warn(self, text: str) -> None:
        if text not in self._notes:
            self.warnings.append(text)
        self.note(text)

    def count(self, what: str, times: int = 1) -> None:
        """Add to a tally, which the user sees as "what: total"."""
        if times:
            self._notes[what] += int(times)

    def compare_count(self, what: str, claimed: Any, found: int | None) -> None:
        if claimed is not None and claimed != found:
            self.note(f"the metadata counts {claimed} {what}, but the files hold {found}")

    def advance(self) -> None:
        self.done += 1
        if self.progress:
            self.progress(self.done, None if self.total is None else max(self.total, self.done))

    def adopt(self, manifest: Any) -> None:
        """Take names, types and the store's metadata from the manifest that our exports carry."""
        self._renames = {str(column): str(name) for column, name in manifest["columns"].items()}
        listed = fields_from_json(manifest["fields"])
        self.declared = {self._renamed(name, name)[1]: field for name, field in listed.items()}
        self.has_metadata |= "metadata" in manifest
        self.metadata = dict(manifest.get("metadata", {})) | self.metadata

    def field_for(self, column: str, usual: str) -> str | None:
        """The field that a column of the source stands for, wanted or not."""
        name = usual if self._renames is None else self._renames.get(column)
        return name and self._renamed(column, name)[1]

    def choose(self, column: str, usual: str) -> str | None:
        """The field that a column of the source becomes, or None if it is not wanted."""
        unmapped = usual if self._renames is None else self._renames.get(column)
        if unmapped is None:
            return None
        rule, name = self._renamed(column, unmapped)
        self._offered[unmapped] = None
        self._mapped.add(rule)
        matches = self._excluding(column, name)
        self._matched |= matches
        if not (matches or rule) and name != unmapped:
            self.note(f"{column!r} is kept as {name}, since --map gives its name to another")
        return None if matches else name

    def outcome(self, column: str, usual: str) -> str | None:
        """What `map` and `exclude` make of a column, without counting it as offered."""
        name = self._renamed(column, usual)[1]
        return None if self._excluding(column, name) else name

    def _excluding(self, column: str, name: str) -> set[str]:
        spellings = {column, name}
        if is_under(name, "obs") or is_under(name, "next_obs"):
            observed = name.removeprefix("next_")
            spellings |= {observed, observed.removeprefix("obs/")}
        return {out for out in self.exclude if any(is_under(s, out) for s in spellings)}

    def _renamed(self, column: str, usual: str) -> tuple[str, str]:
        """The source in `map` that covers a column, if one does, and the column's field."""
        if rule := mapping_rule(self.map, column, usual):
            return rule
        taken = [*self.map.values(), *(f"next_{n}" for n in self.map.values() if top(n) == "obs")]
        return "", f"source_{column}" if any(is_under(usual, name) for name in taken) else usual

    def require_options_matched(self) -> None:
        self.require_map_matched()
        if unmatched := [name for name in self.exclude if name not in self._matched]:
            known = ", ".join(self._offered)
            raise UsageError(f"there is no field {unmatched[0]!r} to exclude; there are: {known}")

    def require_map_matched(self) -> None:
        if unmatched := [name for name in self.map if name not in self._mapped]:
            known = ", ".join(self._offered)
            raise UsageError(f"there is no column {unmatched[0]!r} to map; there are: {known}")

    def incomplete(self, problem: str, column: str | None = None, episodes: int = 1) -> None:
        """Refuse episodes that lack data, unless told to skip them. The caller then does."""
        if not self.complete_only:
            raise UsageError(self.with_ways_on(problem, column, episodes))
        self.count("incomplete episodes skipped", episodes)
        self.done, self.skipped = self.done + int(episodes), self.skipped + int(episodes)
        if self.skipped <= max(episodes, 5):
            self.note(problem)
        if self.total and 2 * self.skipped > max(self.total, self.done):
            self.warn("most episodes are incomplete, and are left out")

    def with_ways_on(self, problem: str, column: str | None, episodes: int = 1) -> str:
        """Skipping is no way on if it would leave nothing."""
        way = way_without(column) if column else ""
        if self.total and episodes >= self.total:
            return problem + way
        lead = f"{way}, or" if way else "; pass"
        return f"{problem}{lead} --complete-only to skip incomplete episodes"

    def as_given(self, text: str) -> str:
        for copy, url in self.aliases.items():
            text = text.replace(copy, url)
        return text

    def notes(self) -> list[str]:
        texts = (f"{text}: {n:,}" if n else text for text, n in self._notes.items())
        return [self.as_given(text) for text in texts]

    def derived_counts(self) -> dict[str, int]:
        return {
            "dropped_steps": self.dropped_steps,
            "repeated_observations": self.repeated_observations,
        }

    def report(self, format: str, fields: list[str]) -> Report:
        counts = self.dropped_steps, self.repeated_observations
        return Report(format, self.episodes, self.steps, fields, self.notes(), *counts, self.layout)
