"""One import or export: its options, its progress, and what it has to tell the user."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from diskreplay.errors import UsageError
from diskreplay.legacy import Unpickled
from diskreplay.schema.field import Field
from diskreplay.schema.nesting import is_under
from diskreplay.schema.schema import fields_from_json

Progress = Callable[[int, int | None], None]


@dataclass(frozen=True)
class Report(Unpickled):
    """What an import or an export did.

    Attributes:
        fields: the names of the fields that were carried over.
        notes: all that was left out, repaired or assumed, a sentence each.
        dropped_steps: last steps that `derive_next_obs` dropped.
        repeated_observations: terminal steps whose observation `derive_next_obs` repeated.
    """

    format: str
    episodes: int
    steps: int
    fields: list[str]
    notes: list[str]
    dropped_steps: int
    repeated_observations: int


@dataclass
class Job:
    """The options are those of `import_dataset` and `export_dataset`.

    Attributes:
        destination: where an export ends up, which is not where it is written.
        total: how many episodes there are, once a reader knows.
        done: how many of them have been read or skipped.
        videos: the fields that come from video, and `video_steps` about how many steps have it.
        warnings: the notes that cannot wait for the end, and have yet to be given.
        declared: the fields, if the dataset is an export of ours and so lists them.
    """

    exclude: tuple[str, ...] = ()
    derive_next_obs: bool = False
    progress: Progress | None = None
    complete_only: bool = False
    episode_length: int | None = None
    ends_at: tuple[str, ...] = ()
    last_row: str | None = None
    fps: int | None = None
    video: bool = False
    destination: Path = Path()

    total: int | None = None
    video_steps: int = 0
    videos: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    declared: dict[str, Field] = field(default_factory=dict)
    episodes: int = 0
    steps: int = 0
    dropped_steps: int = 0
    repeated_observations: int = 0
    done: int = 0
    _renames: dict[str, str] | None = None
    _notes: Counter[str] = field(default_factory=Counter)
    _counted: set[str] = field(default_factory=set)
    _offered: dict[str, None] = field(default_factory=dict)
    _matched: set[str] = field(default_factory=set)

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
            self._counted.add(what)

    def compare_count(self, what: str, claimed: Any, found: int | None) -> None:
        if claimed is not None and claimed != found:
            self.note(f"the metadata counts {claimed} {what}, but the files hold {found}")

    def advance(self) -> None:
        self.done += 1
        if self.progress:
            self.progress(self.done, None if self.total is None else max(self.total, self.done))

    def adopt(self, manifest: Any) -> None:
        """Take names and types from the manifest that our exports carry."""
        self._renames = {str(column): str(name) for column, name in manifest["columns"].items()}
        self.declared = fields_from_json(manifest["fields"])

    def choose(self, column: str, usual: str) -> str | None:
        """The field that a column of the source becomes, or None if it is not wanted."""
        name = usual if self._renames is None else self._renames.get(column)
        if name is None:
            return None
        self._offered[name] = None
        spellings = {column, name}
        if is_under(name, "obs") or is_under(name, "next_obs"):
            observed = name.removeprefix("next_")
            spellings |= {observed, observed.removeprefix("obs/")}
        matches = {out for out in self.exclude if any(is_under(s, out) for s in spellings)}
        self._matched |= matches
        return None if matches else name

    def require_exclusions_matched(self) -> None:
        if unmatched := [name for name in self.exclude if name not in self._matched]:
            known = ", ".join(self._offered)
            raise UsageError(f"there is no field {unmatched[0]!r} to exclude; there are: {known}")

    def incomplete(self, problem: str, column: str | None = None, episodes: int = 1) -> None:
        """Refuse episodes that lack data, unless told to skip them. The caller then does."""
        if not self.complete_only:
            raise UsageError(with_ways_on(problem, column))
        self.count("incomplete episodes skipped", episodes)
        if self._notes["incomplete episodes skipped"] <= max(episodes, 5):
            self.note(problem)
        self.done += episodes

    def notes(self) -> list[str]:
        counted = self._counted
        return [f"{text}: {n:,}" if text in counted else text for text, n in self._notes.items()]

    def derived_counts(self) -> dict[str, int]:
        return {
            "dropped_steps": self.dropped_steps,
            "repeated_observations": self.repeated_observations,
        }

    def report(self, format: str, fields: list[str]) -> Report:
        counts = self.derived_counts()
        return Report(format, self.episodes, self.steps, fields, self.notes(), **counts)


def with_ways_on(problem: str, column: str | None) -> str:
    ways = f"--exclude {column} to import without it, or " if column else ""
    return f"{problem}; pass {ways}--complete-only to skip incomplete episodes"


def names(option: str, given: Any) -> tuple[str, ...]:
    """An option that takes one name or several."""
    try:
        found = (given,) if isinstance(given, str) else tuple(given)
    except TypeError:
        found = (given,)
    if not all(isinstance(name, str) and name for name in found):
        raise UsageError(f"{option} must be names, not {given!r}")
    return found
