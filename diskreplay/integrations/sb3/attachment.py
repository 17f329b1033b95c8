"""How the models of one process share a store, since a loaded buffer is not told its model."""

import itertools
import weakref
from typing import Any

import diskreplay as dr
from diskreplay.base.urls import shown_url
from diskreplay.integrations import saves
from diskreplay.integrations.attachment import Attachment, Trainer

_SB3 = Trainer(
    "sb3",
    "point the model at it, as in SAC.load(file, env, replay_buffer_kwargs={'path': NEW_PATH}), "
    "and call load_replay_buffer again",
)
_serials = itertools.count()
_attachments: weakref.WeakValueDictionary[int, "SharedAttachment"] = weakref.WeakValueDictionary()


class SharedAttachment(Attachment):
    """`is_displaced` says whether another model in this process has taken the store over."""

    def __init__(self, path: Any, options: dict[str, Any]) -> None:
        super().__init__(_SB3, path, options)
        self.is_displaced = False
        _attachments[next(_serials)] = self

    @classmethod
    def find(cls, save: saves.Save) -> "SharedAttachment":
        """The store that has a saved checkpoint.

        The paths of this process's models come first. That finds a store that has moved, prefers
        a copy that the user chose to its original, and supplies the credentials that no save holds.
        """
        places = [(each.url, each.options) for _, each in sorted(_attachments.items())[::-1]]
        reasons: dict[str, str] = {}
        for url, options in [*places, (save["url"], save["options"])]:
            found = cls(url, options)
            found.load(save)
            try:
                found.reader()
            except dr.Error as error:
                is_saved_place = shown_url(url) == shown_url(save["url"])
                if is_saved_place and isinstance(error, dr.CorruptionError):
                    raise
                is_explained = isinstance(error, dr.UsageError)
                reasons.setdefault(url, str(error.__cause__ if is_explained else error))
            else:
                return found
        raise _SB3.cannot_read(save, "; ".join(reasons.values()))

    def reader(self) -> dr.Buffer:
        self._require_undisplaced()
        return super().reader()

    def start_writing(self, **settings: Any) -> dr.Buffer:
        """Takes the store over from any other model in this process."""
        self._require_undisplaced()
        rivals = [each for each in self._writers() if each is not self]
        for rival in rivals:
            rival.close()
        store = super().start_writing(**settings)
        for rival in rivals:
            rival.is_displaced = True
        return store

    def save(self, capacity: int, keep_saves: int | None) -> saves.Save:
        """Copying a model that only plays must not take the store from one that trains."""
        self._require_undisplaced()
        writers = [] if self.loaded else self._writers()
        return Attachment.save(writers[0] if writers else self, capacity, keep_saves)

    def _writers(self) -> list["SharedAttachment"]:
        writers = (each for each in _attachments.values() if each.is_writing)
        return [each for each in writers if shown_url(each.url) == shown_url(self.url)]

    def _require_undisplaced(self) -> None:
        if self.is_displaced:
            raise dr.LockedError(
                "another model in this process has taken over the store at "
                f"{shown_url(self.url)}; give each model a path of its own"
            )
