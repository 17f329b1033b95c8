"""The questions that the page may ask. All of them only read."""

import math
import re
import threading
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qs

import numpy as np

from diskreplay.base import conditions
from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.viewer import marks
from diskreplay.viewer.charts import charts
from diskreplay.viewer.listing import Listing, Page
from diskreplay.viewer.numbers import Report
from diskreplay.viewer.playback import Playback
from diskreplay.viewer.stores import Stores
from diskreplay.viewer.tracker import Tracker
from diskreplay.viewer.watcher import Watcher

_MAX_PAGE = 500
_OPEN_EPISODES = 8


class Query:
    def __init__(self, text: str) -> None:
        self._values = parse_qs(text)

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def all(self, name: str) -> list[str]:
        return self._values.get(name, [])

    def text(self, name: str, default: str | None = None) -> str:
        value = self._values[name][-1] if name in self else default
        if value is None:
            raise UsageError(f"the parameter {name!r} is missing")
        return value

    def whole(self, name: str, default: str | None = None) -> int:
        return _whole(name, self.text(name, default))


class Api:
    """`routes` maps each name to a function that returns JSON values, or bytes.

    An episode is named `STORE:ID`, with its store's own id, or by that id alone in a lone store.
    """

    def __init__(self, stores: Stores, watcher: Watcher) -> None:
        self._stores, self._watcher = stores, watcher
        self._playbacks: dict[str, Playback] = {}
        self._lock = threading.Lock()
        self.routes: dict[str, Any] = {
            "summary": lambda query: self._watcher.summary(),
            "charts": self._charts,
            "episodes": self._episodes,
            "episode": self._episode,
            "steps": lambda query: self._playback(query).step_ids(query.whole("start", "0")),
            "not_finite": lambda query: self._playback(query).not_finite(),
            "labels": lambda query: marks.labels_of(self._playback(query).timeline),
            "problems": lambda query: marks.problems_in(self._playback(query).timeline),
            "frames": lambda query: self._playback(query).frames(*_place(query), _range(query)),
            "texts": lambda query: self._playback(query).texts(*_place(query)),
            "values": lambda query: self._playback(query).values(
                *_place(query), query.whole("line", "0")
            ),
            "series": lambda query: self._playback(query).series(
                *_place(query), query.whole("stop"), query.whole("line", "0")
            ),
        }

    def _charts(self, query: Query) -> Report:
        listing = self._watcher.listing
        return charts(listing.table, self._rows(listing, query)) | {"digits": listing.digits}

    def _episodes(self, query: Query) -> Report:
        limit = query.whole("limit", "50")
        if not 0 < limit <= _MAX_PAGE:
            raise UsageError(f"limit must be from 1 to {_MAX_PAGE}, not {limit}")
        first, holding = (self._id_in_set(query.text(name, "")) for name in ("first", "holding"))
        listing = self._watcher.listing
        where = conditions.checked(query.all("where"))
        rows = self._rows(listing, query)
        page = listing.page(rows, Page(query.whole("offset", "0"), limit, first, holding))
        return page | {"doubt": "" if len(rows) else self._stores.doubt_about(where)}

    def _rows(self, listing: Listing, query: Query) -> Array:
        sort, descending, ids = query.text("sort", "episode"), query.whole("descending", "0"), None
        if where := conditions.checked(query.all("where")):
            found = [store.matching(where) for store in self._stores.shown.values()]
            ids = np.concatenate([np.zeros(0, np.int64), *found])
        return listing.rows(sort, bool(descending), query.text("ended", ""), ids)

    def _episode(self, query: Query) -> Report:
        """With `step_id`, it also gives that step's number, or that of the nearest one."""
        store, own_id = self._locate(query.text("id"))
        playback = self._open(store, own_id)
        id_in_set = store.in_set(own_id)
        report = self._watcher.listing.describe(id_in_set) | playback.describe(query.all("switch"))
        if "step_id" in query:
            step = playback.timeline.nearest(step_id := query.whole("step_id"))
            report |= {"step": step, "has_step": bool(playback.timeline.ids[step] == step_id)}
        return report | {"id": str(id_in_set)}

    def _locate(self, ref: str) -> tuple[Tracker, int]:
        name, _, digits = ref.rpartition(":")
        own_id = _whole("an episode's id", digits)
        return self._stores.named(name), own_id

    def _id_in_set(self, ref: str) -> int:
        """-1 if it names nothing."""
        with suppress(KeyError, UsageError):
            store, own_id = self._locate(ref)
            return store.in_set(own_id)
        return -1

    def _playback(self, query: Query) -> Playback:
        key = query.text("key")
        if (playback := self._playbacks.get(key)) is None:
            playback = self._open(*self._locate(key.rsplit(":", 2)[0]))
        if playback.key != key:
            raise KeyError("the episode has changed")
        return playback

    def _open(self, store: Tracker, episode_id: int) -> Playback:
        playback = Playback(store, episode_id)
        with self._lock:
            self._playbacks.pop(playback.key, None)
            self._playbacks[playback.key] = playback
            if len(self._playbacks) > _OPEN_EPISODES:
                del self._playbacks[next(iter(self._playbacks))]
        return playback


def _place(query: Query) -> tuple[str, int]:
    return query.text("field"), query.whole("start", "0")


def _range(query: Query) -> tuple[float, float] | None:
    if "range" not in query:
        return None
    with suppress(ValueError):
        low, high = map(float, query.text("range").split(" to "))
        if low != high and math.isfinite(high - low):
            return low, high
    raise UsageError(f"a range is written as '0 to 5000', not {query.text('range')!r:.40}")


def _whole(name: str, text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,19}", text) or int(text) >= 2**63:
        raise UsageError(f"{name} must be a whole number, not {text!r:.40}")
    return int(text)
