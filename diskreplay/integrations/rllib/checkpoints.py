"""Adding a part of ours to the checkpoints of an RLlib class."""

from abc import abstractmethod
from functools import cache
from typing import Any


class SavesPart:
    """Saves the state of `_saved_part()` as the component `_saved_as`."""

    _saved_as: str

    @abstractmethod
    def _saved_part(self) -> Any:
        """Something with `get_state` and `set_state`."""

    def get_state(
        self, components: Any = None, *, not_components: Any = None, **kwargs: Any
    ) -> Any:
        stock: Any = super()
        state = stock.get_state(components, not_components=not_components, **kwargs)
        # RLlib has no public test of whether a component is asked for.
        if stock._check_component(self._saved_as, components, not_components):  # noqa: SLF001
            state[self._saved_as] = self._saved_part().get_state()
        return state

    def set_state(self, state: Any) -> None:
        stock: Any = super()
        stock.set_state(state)
        if self._saved_as in state:
            self._saved_part().set_state(state[self._saved_as])


@cache
def extended(stock: type, mixin: type) -> type:
    """A class of the same name with `mixin` first among its bases, unless it has that already."""
    if issubclass(stock, mixin):
        return stock
    return type(stock.__name__, (mixin, stock), {"__module__": mixin.__module__})
