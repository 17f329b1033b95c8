"""The reading calls."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Mapping
from functools import partial
from typing import Any, Protocol, TypeVar

from diskreplay import checks
from diskreplay.batch import Array, Batch, Episode
from diskreplay.errors import UsageError
from diskreplay.prefetch import prefetched

Result = TypeVar("Result")
Fields = Iterable[str] | str | None
Offsets = Mapping[str, Iterable[int]] | None
# A draw that has been chosen and read. Calling it runs the connectors and counts the uses.
Delivery = Callable[[], Any]


class Source(Protocol):
    """One store or several, for the length of a call. A draw moves generators and nothing else."""

    @property
    def size(self) -> int: ...

    def ids(self) -> Array: ...

    def get(self, ids: Any, options: tuple[Any, ...]) -> Batch: ...

    def sample(self, n: Any, options: tuple[Any, ...], replace: bool, beta: Any) -> Delivery: ...

    def sample_sequences(
        self, n: Any, length: Any, pad: bool, across: bool, beta: Any, fields: Any
    ) -> Delivery: ...

    def sample_groups(
        self, n: Any, by: Any, size: Any, pad: bool, replace: bool, fields: Any
    ) -> Delivery: ...

    def sample_episodes(self, n: Any) -> Delivery: ...


class Readable(ABC):
    """What can be drawn from: a buffer, a view, or several stores as one."""

    @abstractmethod
    def _run(self, read: Callable[[Source], Result]) -> Result:
        """Call `read` under every lock that it needs. If it raises, no generator has moved."""

    def __len__(self) -> int:
        return self._run(lambda draws: draws.size)

    def ids(self) -> Array:
        """The ids of the live steps, oldest first."""
        return self._run(lambda draws: draws.ids())

    def sample(
        self,
        n: int,
        *,
        n_step: int = 1,
        gamma: float = 0.99,
        stack: int | None = None,
        offsets: Offsets = None,
        replace: bool = True,
        beta: float | None = None,
        fields: Fields = None,
    ) -> Batch:
        """Draw `n` steps with the sampler. A step whose window has lost a step is not drawn.

        Args:
            n_step: `reward` becomes the discounted sum over m <= n_step steps, and `next_obs` and
                the flags are the last one's. `discounts` is `gamma ** m`, or 0 if terminated.
            stack: `obs` and `next_obs` become `[n, stack, ...]`, oldest first. An episode's first
                frame repeats.
            offsets: time shifts for each field, as in `{"action": range(16)}`. An episode's edges
                repeat, and `valid[field]` marks the real entries.
            replace: whether a step may come twice.
            beta: overrides a prioritized sampler's for this call.
            fields: read only these.
        """
        options = n_step, gamma, stack, offsets, fields
        return self._run(lambda draws: draws.sample(n, options, replace, beta)())

    def get(
        self,
        ids: Any,
        *,
        n_step: int = 1,
        gamma: float = 0.99,
        stack: int | None = None,
        offsets: Offsets = None,
        fields: Fields = None,
    ) -> Batch:
        """Read steps by id, cut as by `sample`. `KeyError` if any of a window is gone."""
        return self._run(lambda draws: draws.get(ids, (n_step, gamma, stack, offsets, fields)))

    def sample_sequences(
        self,
        n: int,
        length: int,
        *,
        pad: bool = False,
        across_episodes: bool = False,
        beta: float | None = None,
        fields: Fields = None,
    ) -> Batch:
        """Draw `[n, length, ...]` runs of one stream. The sampler draws each first step.

        Args:
            pad: let any step start a sequence, and fill its end with zeros; see `mask`.
            across_episodes: run on into the stream's next episodes, and add the field `is_first`.
        """
        options = pad, across_episodes, beta, fields
        return self._run(lambda draws: draws.sample_sequences(n, length, *options)())

    def sample_groups(
        self,
        n: int,
        by: str,
        *,
        size: int | None = None,
        pad: bool = False,
        replace: bool = False,
        fields: Fields = None,
    ) -> Batch:
        """Draw `n` values of the field `by`, equally likely, each with its steps in order.

        Args:
            size: take a random run of this many members, in place of all.
            pad: with `size`, also draw smaller groups.
        """
        return self._run(lambda draws: draws.sample_groups(n, by, size, pad, replace, fields)())

    def sample_episodes(self, n: int) -> list[Episode]:
        """Draw, equally likely and with replacement, episodes that have lost no step."""
        return self._run(lambda draws: draws.sample_episodes(n)())

    def batches(self, n: int, *, prefetch: int = 2, **options: Any) -> Generator[Batch, None, None]:
        """Endless results of `sample`, or of `sample_sequences` if `options` has `length`.

        Up to `prefetch` batches are drawn ahead, and count as drawn even if never taken.
        """
        call: Any = self.sample_sequences if "length" in options else self.sample
        try:
            inspect.signature(call).bind(n, **options)
        except TypeError as error:
            raise UsageError(f"batches passes its options to {call.__name__}: {error}") from None
        draw = partial(call, checks.whole("n", n), **options)
        return prefetched(draw, checks.whole("prefetch", prefetch, least=0))
