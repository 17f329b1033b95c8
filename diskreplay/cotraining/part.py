"""One robot's data, as a user describes it to a mixture."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any


@dataclass(frozen=True)
class Part:
    """One dataset of a `Mixture`.

    Attributes:
        source: a store's path or URL, a buffer, a view, or the result of `dr.open_many`.
        share: its share of every batch, in any unit. If no part has one, the shares are the parts'
            sizes. Otherwise a part without one has 1.
        rename: the mixture's name for some of its fields, or for the fields under a name.
        relative: for some vectors, the field whose value at the drawn step is subtracted from
            them, as in `{"action": "obs/state"}`. With `("obs/state", mask)`, only the elements
            where the mask is true are changed. The names are the mixture's.
        fps: its steps a second. By default its metadata gives them.
    """

    source: Annotated[Any, "str | PathLike | Buffer | View | Many"]
    _: KW_ONLY
    share: float | None = None
    rename: Mapping[str, str] | None = None
    relative: Mapping[str, Any] | None = None
    fps: float | None = None
