"""When a replay buffer opens its store: late, and as the writer only once it must write.

RLlib builds a replay buffer whenever it restores an algorithm, even one that only plays.
"""

from copy import deepcopy
from typing import Any

from diskreplay.buffer import Buffer
from diskreplay.buffer import open as open_store
from diskreplay.errors import UsageError
from diskreplay.integrations import saves
from diskreplay.multi.discovery import stores_at
from diskreplay.urls import shown_url


class Attachment:
    """`options` are arguments of `dr.open` that suit a reader and a writer alike."""

    def __init__(
        self, url: str, capacity: int, options: dict[str, Any], connectors: list[Any]
    ) -> None:
        self._url, self._capacity = url, capacity
        self._options, self._connectors = options, connectors
        self._store: Buffer | None = None
        self._is_writing = False
        # What a restored buffer reads, until its first write rewinds the store to it.
        self._saved: dict[str, str] | None = None

    def exists(self) -> bool:
        if self._store is not None or self._saved:
            return True
        return stores_at(self._url, self._options.get("storage_options")) == [self._url]

    def reader(self) -> Buffer:
        """The open store, which may be the writer."""
        if self._store is None:
            options = self._options | ({"seed": None} if self._saved else {})
            return self._open("r", options)
        return self._store

    def writer(self) -> Buffer:
        if self._store is None or not self._is_writing:
            self.close()
            store = self._open("a", self._options | {"capacity": self._capacity})
            self._is_writing, self._saved = True, None
            return store
        return self._store

    def save(self, keep_saves: int | None) -> dict[str, str]:
        """Names a checkpoint that holds the present steps, and no credential."""
        if self._saved:
            return dict(self._saved)
        name = saves.save(self.writer(), "rllib", keep_saves)
        return {"url": shown_url(self._url), "checkpoint": name}

    def restore(self, saved: dict[str, str]) -> None:
        self.close()
        self._saved = {"url": saved["url"], "checkpoint": saved["checkpoint"]}

    def close(self) -> None:
        store, self._store, self._is_writing = self._store, None, False
        if store is not None:
            store.close()

    def _open(self, mode: str, options: dict[str, Any]) -> Buffer:
        checkpoint = self._require_checkpoint(self._saved) if self._saved else None
        store = open_store(self._url, mode, checkpoint=checkpoint, **options)
        try:
            for connector in self._connectors:
                store.use(deepcopy(connector))  # Its state is the store's.
        except BaseException:
            store.close()
            raise
        self._store = store
        return store

    def _require_checkpoint(self, saved: dict[str, str]) -> str:
        options = self._options.get("storage_options")
        try:
            with open_store(self._url, "r", storage_options=options) as store:
                if saved["checkpoint"] in store.checkpoints:
                    return saved["checkpoint"]
            fault = f"{shown_url(self._url)} has no such checkpoint (see keep_saves)"
        except UsageError as error:
            fault = str(error)
        raise UsageError(
            f"this replay buffer was saved as checkpoint {saved['checkpoint']!r} of the store at "
            f"{saved['url']}, but {fault}. If the store has moved, build the algorithm from "
            "on_disk(config, NEW_PATH), and call its restore_from_path"
        )
