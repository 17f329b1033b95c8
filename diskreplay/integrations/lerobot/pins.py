"""The checkpoints that hold a link's stores as they were when it was made."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from diskreplay import buffer
from diskreplay.base.urls import shown_url
from diskreplay.buffer import Buffer
from diskreplay.errors import LockedError, UsageError
from diskreplay.integrations.credentials import supply, withhold
from diskreplay.store.store import Store
from diskreplay.view import store_of

Options = Mapping[str, Any] | None
Place = tuple[str, str | None]  # A store's address, and the checkpoint that it is read at.
_OWN_CHECKPOINT = (
    "link a checkpoint of it, with --checkpoint or dr.open(path, 'r', checkpoint=name)"
)


class Pin(NamedTuple):
    """A store at a checkpoint. It is written in the link, so it has no credential.

    Attributes:
        digest: that of the checkpoint's commit, as a name can be given to another.
        is_ours: whether the link made the checkpoint, and so may delete it.
    """

    path: str
    storage_options: dict[str, Any]
    checkpoint: str
    digest: str
    is_ours: bool

    def open(self, options: Options = None, **settings: Any) -> Buffer:
        url, known, _ = supply(self.path, self.storage_options)
        settings |= {"checkpoint": self.checkpoint, "storage_options": known | dict(options or {})}
        try:
            reader = buffer.open(url, "r", **settings)
        except UsageError as error:
            raise UsageError(f"this link cannot read {self.path}: {error}; link again") from None
        if _digest(reader) != self.digest:
            reader.close()
            raise UsageError(
                f"checkpoint {self.checkpoint!r} of {self.path} has been replaced since this link "
                "was made; link again"
            )
        return reader

    def release(self, store: Store | None, options: Options = None) -> None:
        """`store` is this one, if it is open already."""
        if not self.is_ours:
            return
        if store:
            with _writing(store) as writer:
                writer.require_writer().committer.delete_checkpoint(self.checkpoint)
        else:
            with self.open(options) as reader:
                self.release(store_of(reader))


def place_of(store: Store) -> Place:
    """A frozen copy has the place of its writer."""
    return shown_url(store.request.url), None if store.is_writable else store.request.checkpoint


def pin(store: Store, name: str, metadata: Any) -> Pin:
    """A reader of a checkpoint is pinned already, and its store is left as it is."""
    request, (_, given) = store.request, place_of(store)
    if given is None:
        _make_checkpoint(store, name, metadata)
    options = request.storage_options
    with buffer.open(request.url, "r", checkpoint=given or name, storage_options=options) as reader:
        digest = _digest(reader)
    if given is not None and digest != store.run(lambda state: state.digest):
        raise UsageError(f"checkpoint {given!r} has been replaced since it was opened")
    public = withhold({"path": request.url, "storage_options": options})
    return Pin(public["path"], public["storage_options"], given or name, digest, given is None)


def _make_checkpoint(store: Store, name: str, metadata: Any) -> None:
    url = store.backend.url
    if store.run(lambda state: state.config.awaits_checkpoints):
        raise UsageError(f"a new checkpoint would acknowledge the uses in {url}; {_OWN_CHECKPOINT}")
    try:
        with _writing(store) as writer:
            writer.require_writer().committer.checkpoint(name, metadata)
    except LockedError:
        raise LockedError(
            f"a link needs a checkpoint, and only the writer that has {url} open can make one; "
            f"give link that writer's buffer, or {_OWN_CHECKPOINT}"
        ) from None


@contextmanager
def _writing(store: Store) -> Iterator[Store]:
    if store.is_writable:
        yield store
    else:
        with buffer.open(store.request.url, storage_options=store.request.storage_options) as own:
            yield store_of(own)


def _digest(reader: Buffer) -> str:
    return store_of(reader).run(lambda state: state.digest)
