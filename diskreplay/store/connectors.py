"""The connectors in use, and their state in the commits."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from diskreplay.base import checks
from diskreplay.batch import Batch, Episode
from diskreplay.errors import UsageError
from diskreplay.native.threads import is_ours
from diskreplay.storage.ledger import Ledger
from diskreplay.store import connector_state

Undo = Callable[[], None]
# A hidden attribute of a batch: the ids of the curiosities whose bonuses `intrinsic_reward` sums.
SCORERS = "_scorers"
RESCALED = "_rescaled"  # Another: the fields that a connector has put on another scale.

_bound: WeakValueDictionary[int, Any] = WeakValueDictionary()  # Each connector's reader, by its id.


class Link(NamedTuple):
    connector: Any
    on: str
    name: str


class Chain:
    def __init__(self) -> None:
        self.links: list[Link] = []
        self.on_add: list[Link] = []
        self.on_sample: list[Link] = []
        self.is_running = False  # Whether a writing call is waiting for a connector.
        self._readers: list[tuple[Any, Any]] = []
        self._followed: dict[str, Any] = {}  # The stored state that each connector last had.
        self.observers: list[Callable[[Episode], Any]] = []
        self._see_adds: list[Link] = []
        # Whether one of our threads may commit. It must not ask a connector, which may be in use.
        self.keeps_snapshots = False
        self._snapshots: dict[str, Any] = {}

    def use(self, connector: Any, on: str, name: str | None, stored: Ledger, reader: Any) -> None:
        checks.one_of("on", on, ("sample", "add"))
        if not callable(connector) or isinstance(connector, type):
            raise UsageError(f"a connector must be a callable object, not {connector!r}")
        if not isinstance(name, str | None):
            raise UsageError(f"a connector's name must be text, not {name!r}")
        link = Link(connector, on, name or type(connector).__name__)
        for other in self.links:
            if other.name == link.name and (_has_state(link) or _has_state(other)):
                raise UsageError(f"a connector named {link.name!r} is in use; pass another name=")
        if link.name in stored:
            _restore(link, stored[link.name])
        elif _has_state(link):
            _state_of(link)  # Refuse now what would fail every commit.
        self.attach(link, stored, reader)
        self.take_snapshots([link])

    def take_snapshots(self, links: Sequence[Link]) -> None:
        """Keep the states that some connectors have as a call ends, for our threads to commit."""
        for link in links if self.keeps_snapshots else ():
            if _has_state(link) and not _is_built_in(link.connector):
                with suppress(Exception):  # The call has succeeded. A `flush` will raise it.
                    self._snapshots[link.name] = connector_state.copied(link.connector.state_dict())

    def adding(self) -> AbstractContextManager[None]:
        """As `atomic`, for the connectors that an add may call."""
        return self._adding() if self._see_adds else _NOTHING_TO_UNDO

    @contextmanager
    def _adding(self) -> Iterator[None]:
        with atomic(self._see_adds):
            yield
        self.take_snapshots(self._see_adds)

    def attach(self, link: Link, stored: Ledger, reader: Any) -> None:
        self._followed[link.name] = stored.get(link.name)
        if hasattr(link.connector, "bind"):
            _bind(link.connector, reader)
            self._readers.append((link.connector, reader))
        self.links.append(link)
        (self.on_add if link.on == "add" else self.on_sample).append(link)
        observe = getattr(link.connector, "observe", None)
        if observe and observe not in self.observers:
            self.observers.append(observe)
        if observe or link.on == "add":
            self._see_adds.append(link)

    def rebind(self) -> None:
        """Take back any connector that another buffer has bound since."""
        for connector, reader in self._readers:
            if _bound.get(id(connector)) is not reader:
                _bind(connector, reader)

    @contextmanager
    def running(self) -> Iterator[None]:
        self.rebind()
        self.is_running = True
        try:
            yield
        finally:
            self.is_running = False

    def follow(self, stored: Ledger) -> None:
        """In a reader, take up the states that the writer has changed."""
        for link in filter(_has_state, self.links):
            if link.name in stored and stored[link.name] != self._followed[link.name]:
                _restore(link, stored[link.name])
                self._followed[link.name] = stored[link.name]

    def save(self, stored: Ledger) -> bool:
        """Bring the stored states up to date. True if any differed."""
        states = {}
        for link in filter(_has_state, self.links):
            if not is_ours() or _is_built_in(link.connector):
                states[link.name] = _state_of(link)
                self._snapshots.pop(link.name, None)  # It is older than this.
            elif link.name in self._snapshots:
                states[link.name] = _encoded(link, self._snapshots[link.name])
        changed = {name: state for name, state in states.items() if stored.get(name) != state}
        stored.update(changed)
        return bool(changed)


def atomic(links: Sequence[Link]) -> AbstractContextManager[None]:
    """If the block raises, each connector gets back the state that it had. Blocks may nest."""
    return _undoing(links) if links else _NOTHING_TO_UNDO


_NOTHING_TO_UNDO = nullcontext()


@contextmanager
def _undoing(links: Sequence[Link]) -> Iterator[None]:
    undos = [_savepoint(link.connector) for link in links if _has_state(link)]
    try:
        yield
    except BaseException:
        with ExitStack() as stack:  # One that fails does not stop the others.
            for undo in undos:
                stack.callback(undo)
        raise


def restorer(connector: Any, *names: str) -> Undo:
    """A savepoint of attributes that are only ever replaced, never changed in place."""
    return partial(vars(connector).update, {name: getattr(connector, name) for name in names})


def carry_marks(source: Batch, target: Batch) -> None:
    """Tell a batch that is made from another what connectors have done to that one."""
    if SCORERS in vars(source):
        vars(target).setdefault(SCORERS, vars(source)[SCORERS])
    if RESCALED in vars(source):
        vars(target)[RESCALED] = tuple({*vars(target).get(RESCALED, ()), *vars(source)[RESCALED]})


def run(links: list[Link], batch: Batch) -> Batch:
    for connector, _, name in links:
        result = connector(batch)
        if not isinstance(result, Mapping):
            raise UsageError(f"connector {name!r} returned {type(result).__name__}, not a Batch")
        if not isinstance(result, Batch) or result.ids is None:
            result = _like(batch, result)
        carry_marks(batch, result)
        batch = result
    return batch


def _like(batch: Batch, fields: Mapping[str, Any]) -> Batch:
    """A connector may return new fields alone. The draw's ids and weights carry over."""
    result, items = batch.__copy__(), list(fields.items())
    result.clear()
    result.update(items)
    if isinstance(fields, Batch):
        result.lengths = batch.lengths | fields.lengths
    return result


def _savepoint(connector: Any) -> Undo:
    if _is_built_in(connector):
        return connector.__savepoint__()
    return partial(connector.load_state_dict, connector_state.copied(connector.state_dict()))


def _is_built_in(connector: Any) -> bool:
    """It has a cheap savepoint, which does not cover what a subclass's `state_dict` adds."""
    for members in map(vars, type(connector).__mro__):
        if "__savepoint__" in members or "state_dict" in members:
            return "__savepoint__" in members
    return False


def _bind(connector: Any, reader: Any) -> None:
    connector.bind(reader)
    _bound[id(connector)] = reader


def _has_state(link: Link) -> bool:
    return hasattr(link.connector, "state_dict")


def _state_of(link: Link) -> list[Any]:
    if not hasattr(link.connector, "load_state_dict"):
        raise UsageError(f"connector {link.name!r} has state_dict but no load_state_dict")
    return _encoded(link, link.connector.state_dict())


def _encoded(link: Link, state: Any) -> list[Any]:
    try:
        return [type(link.connector).__name__, connector_state.encode(state)]
    except UsageError as error:
        raise UsageError(f"the state of connector {link.name!r}: {error}") from None


def _restore(link: Link, stored: list[Any]) -> None:
    kind, state = stored
    try:
        link.connector.load_state_dict(connector_state.decode(state))
    except Exception as error:
        raise UsageError(
            f"the state stored under {link.name!r}, from a {kind}, does not fit this "
            f"{type(link.connector).__name__} ({type(error).__name__}: {error}); "
            "pass another name= to start afresh"
        ) from error
