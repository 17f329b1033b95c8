"""When a replay buffer opens its store: late, and as the writer only once it must write.

Stable-Baselines3 builds a replay buffer whenever it loads a model, even one that only plays.
"""

import itertools
import weakref
from typing import Any

import diskreplay as dr
from diskreplay.integrations import saves
from diskreplay.urls import absolute_url

_serials = itertools.count()
_attachments: weakref.WeakValueDictionary[int, "Attachment"] = weakref.WeakValueDictionary()


class Attachment:
    """The tie between one replay buffer and its store.

    Attributes:
        options: arguments of `dr.open` that suit a reader and a writer alike.
        checkpoint: what a loaded buffer reads, until its first write rewinds the store to it.
        is_displaced: whether another model in this process has taken the store over.
    """

    def __init__(self, url: Any, options: dict[str, Any], checkpoint: str | None = None) -> None:
        self.url = absolute_url(url)
        self.options = options
        self.checkpoint = checkpoint
        self.store: dr.Buffer | None = None
        self.is_writing = False
        self.is_displaced = False
        _attachments[next(_serials)] = self

    @classmethod
    def find(cls, url: str, options: dict[str, Any], checkpoint: str) -> "Attachment":
        """The store that has a saved checkpoint.

        The paths of this process's models come first. That finds a store that has moved, prefers
        a copy that the user chose to its original, and supplies the credentials that no save holds.
        """
        places = [(each.url, each.options) for _, each in sorted(_attachments.items())[::-1]]
        reasons: dict[str, Exception] = {}
        for place, its_options in [*places, (url, options)]:
            found = cls(place, its_options, checkpoint)
            try:
                found.reader()
            except dr.Error as error:
                if place == url and isinstance(error, dr.CorruptionError):
                    raise
                reasons[place] = error
            else:
                return found
        raise dr.UsageError(
            f"this replay buffer was saved as checkpoint {checkpoint!r} of the store at {url}, "
            f"which cannot be read ({'; '.join(map(str, reasons.values()))}). If the store has "
            "moved, point the model at it, as in SAC.load(file, env, replay_buffer_kwargs="
            "{'path': NEW_PATH}), and call load_replay_buffer again"
        )

    def reader(self) -> dr.Buffer:
        """The open store, which may be the writer."""
        if self.store is None:
            self._require_undisplaced()
            # With no seed, a checkpoint's own generator goes on.
            options: dict[str, Any] = self.options | ({"seed": None} if self.checkpoint else {})
            self.store = dr.open(self.url, "r", checkpoint=self.checkpoint, **options)
        return self.store

    def writer(self, capacity: int, schema: dict[str, dr.Field] | None = None) -> dr.Buffer:
        """Open the store to write, taking it over from any other model in this process."""
        self._require_undisplaced()
        self.close()
        rivals = self._writers()
        for rival in rivals:
            rival.close()
        self.store = dr.open(
            self.url, capacity=capacity, schema=schema, checkpoint=self.checkpoint, **self.options
        )
        self.is_writing, self.checkpoint = True, None
        for rival in rivals:
            rival.is_displaced = True
        return self.store

    def save(self, capacity: int, keep_saves: int | None) -> str:
        """The name of a checkpoint that holds the present steps."""
        if self.checkpoint is not None:
            return self.checkpoint
        self._require_undisplaced()
        # Copying a model that only plays must not take the store from one that trains.
        writers = self._writers()
        store = writers[0].reader() if writers else self.writer(capacity)
        return saves.save(store, "sb3", keep_saves)

    def close(self) -> None:
        store, self.store, self.is_writing = self.store, None, False
        if store is not None:
            store.close()

    def _writers(self) -> list["Attachment"]:
        return [each for each in _attachments.values() if each.is_writing and each.url == self.url]

    def _require_undisplaced(self) -> None:
        if self.is_displaced:
            raise dr.LockedError(
                f"another model in this process has taken over the store at {self.url}; "
                "give each model a path of its own"
            )
