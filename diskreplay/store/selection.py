"""The scope of a view of one store, as its steps and the episodes that match change."""

from collections import defaultdict
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from diskreplay.base.conditions import Conditions
from diskreplay.sampling.members import Members
from diskreplay.sampling.scope import Scope, Subset
from diskreplay.store.marked import Marked
from diskreplay.store.matcher import Matcher
from diskreplay.store.state import State
from diskreplay.store.values import Values

Search = TypeVar("Search", Matcher, Marked)

_in_use: WeakValueDictionary[object, Any] = WeakValueDictionary()


def shared(kind: type[Search], values: Values, state: State, conditions: Conditions) -> Search:
    """A set of stores makes its views anew at each change, and they go on with what is known."""
    key = kind, id(state), repr(conditions)
    search = _in_use[key] = _in_use.get(key) or kind(values, state, conditions)
    return search


class Selection:
    """It cuts the unspent steps down in turn: by episodes, by marked steps, or to a count.

    Attributes:
        version: rises when the scope may have changed.
    """

    def __init__(self, values: Values, state: State, subsets: tuple[Subset, ...]) -> None:
        self._index, self._cuts = state.index, list[Any]()
        self._recent_uses = state.recent_uses
        for subset in subsets:
            matcher = shared(Matcher, values, state, subset.where) if subset.where else None
            # This leaves out the episodes whose ids have passed to others.
            episodes = subset.witnesses.same_in(state) if subset.witnesses else subset.episodes
            marked = shared(Marked, values, state, subset.steps) if subset.steps else None
            self._cuts += [
                cut for cut in (matcher, episodes, marked, subset.last) if cut is not None
            ]
        self._members: dict[int, Members] = defaultdict(partial(Members, state.index))
        self._scope, self.version = Scope(0, 0, 0), 0
        self._basis: object = None

    def scope(self) -> Scope:
        cuts: list[Any] = [cut.ids() if type(cut) is Matcher else cut for cut in self._cuts]
        # Each `Members` keeps the last array that it was given, so no other has its address.
        marked = {at: cut.positions() for at, cut in enumerate(cuts) if type(cut) is Marked}
        regroupings = [cuts[at].regroupings for at in marked]
        if self._basis != (basis := (self._index.version, *map(id, cuts), *regroupings)):
            scope, self._basis = self._recent_uses.scope(), None
            for at, cut in enumerate(cuts):
                if isinstance(cut, int):
                    scope = scope.newest(self._index, cut)
                elif at in marked:
                    scope = scope.among(marked[at], cut.regroupings)
                else:
                    scope = scope.among(self._members[at].of(cut), self._members[at].regroupings)
            self._scope, self._basis, self.version = scope, basis, self.version + 1
        return self._scope
