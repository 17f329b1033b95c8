"""`serve`, which runs a buffer as a Ray actor, and the handle through which it is used."""

import inspect
import os
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Generator, Mapping
from functools import partial, wraps
from typing import Any, Self

import ray
from ray.exceptions import ActorDiedError, GetTimeoutError, RayActorError, RayTaskError

from diskreplay.base import checks
from diskreplay.base.urls import absolute_url, shown_url
from diskreplay.batch import Batch
from diskreplay.buffer import Buffer
from diskreplay.buffer import open as open_store
from diskreplay.errors import StorageError, UsageError
from diskreplay.integrations.ray.service import Service, joined
from diskreplay.server.asker import Asker
from diskreplay.server.client import Client, outbox_of
from diskreplay.server.outbox import Outbox
from diskreplay.server.wire import Message

_POLL_SECONDS = 0.2
_MOST_CALLERS = 1024


def serve(
    url: str | os.PathLike[str],
    *,
    timeout: float = 60,
    actor_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> "RemoteBuffer":
    """Opens a store in a Ray actor, so that actors and learners on any node can share it.

    Ray restarts the actor if it dies, and it continues from the store's last commit.

    Args:
        url: the store. It must be in a bucket or on a shared file system, unless `actor_options`
            pins the actor to one node.
        timeout: how many seconds a call waits for a dead actor to come back.
        actor_options: Ray's actor options, such as `name`, `lifetime` and `resources`.
        options: arguments of `dr.open`.

    Returns: a `RemoteBuffer`. Closing it ends the actor.

    Raises: `UsageError` for an unknown option, `mode="r"` or a `memory://` URL; the errors of
    `dr.open`; `StorageError` if the actor does not start.
    """
    url, timeout = absolute_url(url), checks.number("timeout", timeout)
    try:
        inspect.signature(open_store).bind(url, **options)
    except TypeError as error:
        raise UsageError(f"serve passes its options to dr.open: {error}") from None
    if url.startswith("memory://") or options.get("mode") == "r":
        raise UsageError("serve needs a store that it can write, and find again after a restart")
    settings = {"max_restarts": -1, "max_concurrency": _MOST_CALLERS}
    settings |= checks.mapping("actor_options", actor_options)
    actor: Any = ray.remote(Service).options(**settings).remote(url, options)
    handle = RemoteBuffer(actor, shown_url(url), timeout)
    try:
        len(handle)
    except BaseException:
        ray.kill(actor)
        raise
    handle._is_original = True  # noqa: SLF001
    return handle


def _sent(call: Callable[..., None]) -> Any:
    """A client's call, which travels in a batch."""

    @wraps(call)
    def send(self: "RemoteBuffer", /, *arguments: Any, **options: Any) -> None:
        call(self._client or self._connect(), *arguments, **options)

    return send


def _asked(call: Callable[..., Any]) -> Any:
    """A buffer's call, whose result is waited for."""

    @wraps(call)
    def ask(self: "RemoteBuffer", /, *arguments: Any, **options: Any) -> Any:
        return self._asker.ask(call.__name__, arguments, options)

    return ask


def _managed(call: Callable[..., Any]) -> Any:
    """A call that only a store's owner makes."""

    @wraps(call)
    def manage(self: "RemoteBuffer", /, *arguments: Any, **options: Any) -> Any:
        return self._manage(call.__name__, *arguments, **options)

    return manage


class RemoteBuffer:
    """A handle to a buffer in a Ray actor. Get one from `serve`, and pass it to tasks and actors.

    Each copy of the handle adds steps as a `dr.Client` does: in batches, and on streams of its own.
    Its other calls wait for their result, and raise `StorageError` if the actor stays dead.
    """

    add, extend, add_batch = _sent(Client.add), _sent(Client.extend), _sent(Client.add_batch)
    add_rollout, add_episode = _sent(Client.add_rollout), _sent(Client.add_episode)
    end_episode, discard_episode = _sent(Client.end_episode), _sent(Client.discard_episode)

    sample, sample_sequences = _asked(Buffer.sample), _asked(Buffer.sample_sequences)
    sample_groups, sample_episodes = _asked(Buffer.sample_groups), _asked(Buffer.sample_episodes)
    get, ids, priorities = _asked(Buffer.get), _asked(Buffer.ids), _asked(Buffer.priorities)
    update, update_priorities = _asked(Buffer.update), _asked(Buffer.update_priorities)
    delete, expire, stats = _asked(Buffer.delete), _asked(Buffer.expire), _asked(Buffer.stats)
    checkpoint, delete_checkpoint = _managed(Buffer.checkpoint), _managed(Buffer.delete_checkpoint)
    __len__ = _asked(Buffer.__len__)

    def __init__(self, actor: Any, name: str, timeout: float) -> None:
        self._actor, self._name, self._timeout = actor, name, timeout
        self._client: Client | None = None
        self._is_original = self._is_closed = False
        self._connecting = threading.Lock()
        # A copy that is dropped must part at once, so its asker does not keep it alive.
        outbox = partial(RemoteBuffer._outbox, weakref.proxy(self))
        self._asker = Asker(partial(_ActorLink, actor), name, timeout, secrets.token_hex(8), outbox)

    @property
    def actor(self) -> Any:
        """Ray's own handle to the actor, for calls such as `ray.kill`."""
        return self._actor

    @property
    def checkpoints(self) -> dict[str, Any]:
        """The metadata of each checkpoint, by name and oldest first."""
        return self._manage("checkpoints")

    @property
    def schema(self) -> dict[str, Any]:
        """The store's fields, by name."""
        return self._manage("schema")

    def batches(self, n: int, *, prefetch: int = 2, **options: Any) -> Generator[Batch, None, None]:
        """Samples batches endlessly, as `Buffer.batches` does. Prefetching hides the latency.

        Returns: a generator of batches.
        """
        return self._asker.batches(n, prefetch, options, self)

    def flush(self) -> None:
        """Waits until this copy's steps, and all others that have arrived, are committed."""
        self._client.flush() if self._client else self._manage("flush")

    def close(self) -> None:
        """Flushes this copy's steps and cuts its open episodes.

        The handle that `serve` returned also closes the store and ends the actor.
        """
        if self._is_closed:
            return
        client, self._client = self._client, None
        self._asker.close()
        try:
            if client:
                client.close()
        finally:
            try:
                if self._is_original:
                    self._manage("close")
            finally:
                self._is_closed = True
                if self._is_original:
                    ray.kill(self._actor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        if error[0] is not None and self._client:
            self._client.__exit__(*error)
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._actor, self._name, self._timeout)

    def _connect(self) -> Client:
        with self._connecting:
            self._require_open()
            dial = partial(_ActorLink, self._actor)
            self._client = self._client or Client(dial, dial, self._name, self._timeout)
            return self._client

    def _require_open(self) -> None:
        if self._is_closed:
            raise UsageError(f"the buffer for {self._name} is closed")

    def _outbox(self) -> Outbox | None:
        self._require_open()
        return None if (client := self._client) is None else outbox_of(client)

    def _manage(self, name: str, /, *arguments: Any, **options: Any) -> Any:
        """Sees this copy's own adds. It is made again if the actor dies before it answers."""
        if outbox := self._outbox():
            outbox.settle()
        deadline = None
        while True:
            try:
                return ray.get(self._actor.manage.remote(name, arguments, options))
            except RayTaskError as error:
                raise error.cause from None
            except RayActorError as error:
                deadline = deadline or time.monotonic() + self._timeout
                if isinstance(error, ActorDiedError) or time.monotonic() > deadline:
                    raise StorageError(f"the actor that serves {self._name} is gone") from error
                time.sleep(_POLL_SECONDS)


class _ActorLink:
    def __init__(self, actor: Any) -> None:
        self._actor, self._id = actor, secrets.token_hex(8)
        self._is_new, self._is_interrupted = True, False

    def exchange(self, message: Message) -> Message:
        is_first, self._is_new = self._is_new, False
        reply = self._actor.exchange.remote(self._id, joined(message), is_first)
        while not self._is_interrupted:
            try:
                text, (data,), size = ray.get(reply, timeout=_POLL_SECONDS)
            except GetTimeoutError:
                continue
            except RayTaskError as error:
                raise error.cause from None
            except ActorDiedError as error:
                raise StorageError("the buffer's actor is gone for good") from error
            except RayActorError:
                raise ConnectionError("the buffer's actor is not running") from None
            # What Ray gives may lie in its shared memory, where it cannot be changed.
            return Message(text, [data.copy()], size)
        raise ConnectionAbortedError

    def interrupt(self) -> None:
        self._is_interrupted = True

    def close(self) -> None:
        """The actor ends a connection that falls silent."""
