"""A store as one process has it open: as its writer, or as a reader."""

import threading
from collections.abc import Callable
from typing import TypeVar

from diskreplay.backends.backend import MissingObject
from diskreplay.errors import UsageError
from diskreplay.store.follower import Follower
from diskreplay.store.population import Draws
from diskreplay.store.recovery import Request, open_reader, open_writer
from diskreplay.store.writer import Writer

Result = TypeVar("Result")


class Handle:
    """`copy_seed` is 0 in the buffer that was opened, and tells its copies apart."""

    def __init__(self, request: Request, copy_seed: int = 0) -> None:
        self.request = request
        self.copy_seed = copy_seed
        self.writer: Writer | None = None
        self._has_news = False  # Since the last `refresh`.
        self._follower: Follower | None = None
        if request.mode == "r":
            self.store, self._follower = open_reader(request)
        else:
            self.store, self.writer = open_writer(request)
        self.draws = Draws(self.store, None, None, for_connector=False)

    def run(self, draws: Draws, read: Callable[[Draws], Result]) -> Result:
        """A reader that misses an object catches up: the writer may have evicted it."""
        with self.store.lock:
            while True:
                self.store.settle()
                drawer = draws.drawer
                mark = drawer.mark()
                try:
                    return read(draws)
                except BaseException as error:
                    drawer.rewind(mark)
                    if not (isinstance(error, MissingObject) and self._catch_up()):
                        raise

    def refresh(self) -> bool:
        with self.store.lock:
            self._catch_up()
            has_news, self._has_news = self._has_news, False
            return has_news

    def _catch_up(self) -> bool:
        self.store.settle()
        if self._follower is None or not self._follower.refresh():
            return False
        self._has_news = True
        self.store.chain.follow(self.store.state.connectors)
        return True

    def require_writer(self) -> Writer:
        if self.writer is None:
            why = "a pickled or forked copy" if self.copy_seed else "opened with mode='r'"
            raise UsageError(f"this buffer only reads {self.store.backend.url}: it is {why}")
        return self.writer

    def close(self) -> None:
        if self.writer:
            self.writer.close()
        with self.store.lock:
            self.store.shut()
            self.draws = Draws(self.store, None, None, for_connector=False)

    def close_unreferenced(self) -> None:
        """The collector may run this on one of our own threads, which closing would wait for."""
        if threading.current_thread().name.startswith("diskreplay"):
            threading.Thread(target=self.close).start()
        else:
            self.close()
