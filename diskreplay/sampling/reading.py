"""What a call asks to have read around each step, whatever the store."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from diskreplay.base import checks
from diskreplay.errors import UsageError

MAX_WIDTH = 2**20

Fields = Iterable[str] | str | None
Offsets = Mapping[str, Iterable[int]] | None


class Reach(NamedTuple):
    """How far a window extends from its step. It stops early at the episode's edges.

    Attributes:
        full: the window must not stop early going forward.
        across: going forward, it passes into the stream's next episodes.
        members: how many steps, from its own on, count as drawn. In a sequence, all do.
        stride: only a step whose number in its episode is a multiple of this has a window.
    """

    back: int = 0
    ahead: int = 0
    full: bool = False
    across: bool = False
    members: int = 1
    stride: int = 1


class Reading(NamedTuple):
    """Checked options. No `gamma` means no discounts, and `marks_firsts` adds `is_first`."""

    n_step: int = 1
    gamma: float | None = None
    stack: int | None = None
    offsets: tuple[tuple[str, tuple[int, ...]], ...] = ()
    fields: tuple[str, ...] | None = None
    marks_firsts: bool = False

    @classmethod
    def checked(cls, n_step: Any, gamma: Any, stack: Any, offsets: Any, fields: Any) -> "Reading":
        return cls(
            checks.whole("n_step", n_step),
            checks.number("gamma", gamma, 0, 1),
            None if stack is None else checked_length("stack", stack),
            () if offsets is None else _checked_offsets(offsets),
            checked_fields(fields),
        )

    @property
    def reach(self) -> Reach:
        shifts = [shift for _, each in self.offsets for shift in each]
        back = max([(self.stack or 1) - 1, *(-shift for shift in shifts)])
        return Reach(back, max([self.n_step - 1, *shifts]))


def checked_fields(fields: Any) -> tuple[str, ...] | None:
    """Anything that is not text is kept as its `repr`, for the error that names no such field."""
    if fields is None:
        return None
    names = fields if isinstance(fields, Iterable) and not isinstance(fields, str) else [fields]
    return tuple(name if isinstance(name, str) else repr(name) for name in names)


def checked_length(name: str, value: Any, least: int = 1) -> int:
    if (width := checks.whole(name, value, least)) > MAX_WIDTH:
        raise UsageError(f"{name} spans {width} steps; the limit is {MAX_WIDTH}")
    return width


def _checked_offsets(offsets: Any) -> tuple[tuple[str, tuple[int, ...]], ...]:
    if not isinstance(offsets, Mapping):
        raise UsageError(f"offsets must map field names to lists of shifts, not {offsets!r}")
    checked = {}
    for key, given in checks.reusable(offsets).items():
        shifts = checks.id_array(name := f"offsets[{key!r}]", given)
        if shifts.ndim != 1 or not len(shifts):
            raise UsageError(f"{name} must be a list of one or more shifts, not {given!r}")
        checked[key] = tuple(shifts.tolist())
        checked_length(name, min(max(map(abs, checked[key])), 2**63 - 1), least=0)
    return tuple(checked.items())
