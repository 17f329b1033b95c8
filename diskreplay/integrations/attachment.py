"""When a trainer's replay buffer opens its store: late, and as the writer only once it must write.

A trainer builds a replay buffer whenever it loads a model, even one that only plays.
"""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, NamedTuple, TypeVar

import diskreplay as dr
from diskreplay.base.urls import shown_url
from diskreplay.integrations import credentials, saves
from diskreplay.multi.discovery import stores_at

Kind = TypeVar("Kind")


class Trainer(NamedTuple):
    """`name` marks a trainer's checkpoints. `way_to_load` gives a saved model other settings."""

    name: str
    way_to_load: str

    def cannot_read(self, save: saves.Save, reason: str) -> dr.UsageError:
        return dr.UsageError(
            f"this replay buffer was saved as checkpoint {save['checkpoint']!r} of the store at "
            f"{shown_url(save['url'])}, which cannot be read ({reason}). keep_saves may have "
            f"deleted it. If the store has moved, {self.way_to_load}"
        )


class Attachment:
    """The tie between one replay buffer and its store.

    Attributes:
        options: arguments of `dr.open` that suit a reader and a writer alike.
        loaded: the save that is read, until the first write rewinds the store to it.
    """

    def __init__(
        self, trainer: Trainer, path: Any, options: dict[str, Any], connectors: Iterable[Any] = ()
    ) -> None:
        self._trainer, self._connectors = trainer, list(connectors)
        self._access = credentials.supply(path, options.get("storage_options"))
        self.url = self._access.url
        self.options: dict[str, Any] = options | {"storage_options": self._access.options or None}
        self.loaded: saves.Save | None = None
        self.store: dr.Buffer | None = None
        self.is_writing = False

    def exists(self) -> bool:
        if self.store is not None or self.loaded:
            return True
        with self._explaining_credentials():
            return stores_at(self.url, self.options["storage_options"]) == [self.url]

    def reader(self) -> dr.Buffer:
        """The open store, which may be the writer."""
        if self.store is not None:
            return self.store
        if not self.loaded:
            return self._open("r")
        try:
            return self._open("r", seed=None)  # So the checkpoint's own generator goes on.
        except dr.UsageError as error:
            raise self._trainer.cannot_read(self.loaded, str(error)) from error

    def writer(self, capacity: int) -> dr.Buffer:
        return self.reader() if self.is_writing else self.start_writing(capacity=capacity)

    def start_writing(self, **settings: Any) -> dr.Buffer:
        if self.loaded:
            self.reader()  # Explains a save that is gone, before a writer can make a new store.
        self.close()
        store = self._open("a", **settings)
        self.is_writing, self.loaded = True, None
        return store

    def save(self, capacity: int, keep_saves: int | None) -> saves.Save:
        """Names a checkpoint that holds the present steps."""
        if self.loaded:
            return saves.naming(self.url, self.loaded["checkpoint"])
        name = saves.checkpoint(self.writer(capacity), self._trainer.name, keep_saves)
        return saves.naming(self.url, name)

    def load(self, save: saves.Save) -> None:
        self.close()
        self.loaded = save

    def close(self) -> None:
        store, self.store, self.is_writing = self.store, None, False
        if store is not None:
            store.close()

    def _open(self, mode: str, **settings: Any) -> dr.Buffer:
        checkpoint = self.loaded["checkpoint"] if self.loaded else None
        with self._explaining_credentials():
            store = dr.open(self.url, mode, checkpoint=checkpoint, **self.options | settings)
        try:
            for connector in self._connectors:
                store.use(deepcopy(connector))  # Its state is the store's.
        except BaseException:
            store.close()
            raise
        self.store = store
        return store

    @contextmanager
    def _explaining_credentials(self) -> Iterator[None]:
        try:
            yield
        except dr.StorageError as error:
            if not self._access.is_whole:
                error.add_note(
                    "The store's credentials were kept out of this model's settings. Give them "
                    f"through the environment, or {self._trainer.way_to_load}."
                )
            raise


def builder(kind: type[Kind], method: str) -> Kind | None:
    """The model whose `method` is building a replay buffer. No trainer passes it to the buffer."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == method and isinstance(model := frame.f_locals.get("self"), kind):
            return model
    return None
