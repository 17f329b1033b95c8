"""What an imported dataset says of itself, and how that joins what its store says."""

from collections.abc import Mapping
from typing import Any

from diskreplay.base import checks
from diskreplay.buffer import Buffer
from diskreplay.formats.job import Job
from diskreplay.formats.recording import Recording, gather_facts
from diskreplay.schema import facts
from diskreplay.schema.field import Field
from diskreplay.store.editing import tags
from diskreplay.store.editing.edits import editing
from diskreplay.store.state import State
from diskreplay.store.tags import dataset_metadata, episode_metadata, next_episode
from diskreplay.view import store_of


class Description:
    """Is given each episode in turn, and at the end changes the store's metadata."""

    def __init__(self, buffer: Buffer, job: Job) -> None:
        self._store, self._job = store_of(buffer), job
        self._known = self._store.run(dataset_metadata)
        self._first_new = self._store.run(next_episode)
        self._gathered: dict[str, Any] = {}
        self._is_checked = False

    def add(self, episode: Recording, fields: Mapping[str, Field]) -> Any:
        """Returns the episode's metadata, less what the store's will say of its whole dataset."""
        gather_facts(self._gathered, episode)
        metadata, about = episode.metadata, episode.fact("dataset")
        if (
            about is not None
            and not self._job.has_metadata
            and about == self._gathered.get("dataset", about)
        ):
            metadata = {key: value for key, value in metadata.items() if key != "dataset"}
        metadata = self._by_field(metadata)
        if not self._is_checked:
            self._is_checked = True
            new = facts.Facts(self._metadata(), [metadata].copy, "the dataset")
            way = "--exclude leaves it out"
            self._store.run(lambda s: facts.require_same_order([self._old(s), new], fields, way))
        return metadata

    def finish(self) -> None:
        """The store's writer has yet to commit, so this is a part of the import's one commit."""
        if self._job.dry_run:
            return
        with editing(self._store) as state:
            first = self._first_new
            added = [metadata for _, metadata in episode_metadata(state, first)]
            parts = [self._old(state), facts.Facts(self._metadata(), added.copy)]
            whole = facts.Joining(parts, state.known_fields)
            episodes = tags.changed_episodes(
                state,
                lambda number, metadata: whole.episode(number >= first, metadata),
                0 if whole.handed_down[0] or parts[0].corrections else first,
            )
            with self._store.changing():
                tags.restate(state, whole.metadata, episodes)
        if disputed := dict.fromkeys(place[0] for own in whole.handed_down for place in own):
            self._job.note(
                f"the store and the dataset differ in {', '.join(disputed)}, so each episode's "
                "metadata now gives its own"
            )

    def _old(self, state: State) -> facts.Facts:
        def episodes() -> Any:
            numbered = episode_metadata(state)
            return (metadata for number, metadata in numbered if number < self._first_new)

        return facts.Facts(self._known, episodes)

    def _metadata(self) -> dict[str, Any]:
        given = self._job.metadata if self._job.has_metadata else self._gathered
        given = {key: value for key, value in given.items() if value is not None}
        return self._by_field(checks.json_value("metadata", given))

    def _by_field(self, metadata: Any) -> Any:
        """What describes a column follows it through `--map` and `--exclude`."""
        if not (self._job.map or self._job.exclude):
            return metadata
        columns = facts.described_fields(metadata).items()
        return facts.following(metadata, {u: self._job.outcome(key, u) for key, u in columns})
