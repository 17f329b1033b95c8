"""What is left of a store whose newest commit cannot be loaded: commits, labels and segments."""

from contextlib import suppress
from typing import Any

from diskreplay.backends.backend import Backend
from diskreplay.errors import CorruptionError
from diskreplay.health.evidence import UNREADABLE, follow_ledger
from diskreplay.schema.schema import Schema
from diskreplay.storage import labels
from diskreplay.storage.catalog import Catalog, Segment
from diskreplay.storage.commit import Commit
from diskreplay.storage.labels import Label
from diskreplay.storage.ledger import Ledger
from diskreplay.storage.log import Log
from diskreplay.store import checkpoints, manifest
from diskreplay.store.config import Config


class Remains:
    """Attributes:
    commits: those whose headers are intact, by number.
    about: the newest header or label that describes the store: its uid, config and schema.
    catalog: every segment that a label or a commit lists, and that has any object left.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.commits: dict[int, Commit] = {}
        self.labels: dict[int, Label] = {}
        log = Log(backend)
        for number in log.numbers():
            with suppress(CorruptionError):
                self.commits[number] = next(log.read(number, number))
        for number in sorted(checkpoints.numbered_labels(backend).values()):
            with suppress(CorruptionError):
                self.labels[number] = labels.read(backend, number)
        self.about, self.schema, self.catalog = self._describe()
        self.labels = {
            number: label
            for number, label in self.labels.items()
            if label.about.get("store") == self.about.get("store")
        }
        self._list_segments()

    def ledger(self, name: str) -> Ledger:
        """A ledger as all the commits tell it, those of older chains included."""
        ledger = Ledger()
        for commit in self.commits.values():
            follow_ledger(ledger, name, commit)
        return ledger

    def _accounts(self) -> list[dict[str, Any]]:
        """Headers, then labels, each newest first."""
        headers = [commit.header for commit in reversed(self.commits.values())]
        return [*headers, *(label.about for label in reversed(self.labels.values()))]

    def _describe(self) -> tuple[dict[str, Any], Schema | None, Catalog]:
        described: tuple[dict[str, Any], Schema | None, Catalog] = {}, None, Catalog()
        for about in self._accounts():
            with suppress(*UNREADABLE):
                Config.from_json(about["config"])
                schema = about["schema"] and manifest.checked_schema(about["schema"], None)
                catalog = Catalog()
                catalog.load_layout(about["layout"], schema)
                if schema:
                    return about, schema, catalog
                described = described if described[0] else (about, None, catalog)
        return described

    def _list_segments(self) -> None:
        catalog, present = self.catalog, self.backend.list().keys()
        for about in self._accounts():  # An array is laid out when it is first sealed.
            with suppress(*UNREADABLE):
                other = Catalog()
                other.load_layout(about["layout"], self.schema)
                if other.segment_rows == catalog.segment_rows:
                    catalog.specs = other.specs | catalog.specs
                    for path, number in other.next_shard.items():
                        catalog.next_shard[path] = max(number, catalog.next_shard.get(path, 0))
        listings = [label.about["segment"] for label in self.labels.values()]
        for listing in [*listings, *self.ledger("segments").values()]:
            with suppress(*UNREADABLE):
                segment = Segment.from_json(listing)
                is_new = segment.number not in catalog.segments
                manifest.check_segment(catalog, segment)
                if is_new and present & set(catalog.keys_of(segment)):
                    catalog.add(segment)
