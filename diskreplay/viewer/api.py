"""The questions that the page may ask. All of them only read."""

import re
import threading
from collections.abc import Mapping
from typing import Any

from diskreplay.errors import UsageError
from diskreplay.viewer.playback import Playback
from diskreplay.viewer.watcher import Watcher

_MAX_PAGE = 500
_OPEN_EPISODES = 8


class Query:
    def __init__(self, values: Mapping[str, str]) -> None:
        self._values = values

    def text(self, name: str, default: str | None = None) -> str:
        value = self._values.get(name, default)
        if value is None:
            raise UsageError(f"the parameter {name!r} is missing")
        return value

    def whole(self, name: str, default: str | None = None) -> int:
        return _whole(name, self.text(name, default))


class Api:
    """`routes` maps each name to a function that returns JSON values, or bytes."""

    def __init__(self, source: Any, title: str) -> None:
        self._source = source
        self._watcher = Watcher(source)
        self._playbacks: dict[str, Playback] = {}
        self._lock = threading.Lock()
        self.routes: dict[str, Any] = {
            "summary": lambda query: {**self._watcher.summary(), "title": title},
            "charts": lambda query: self._watcher.listing.charts(),
            "episodes": self._episodes,
            "episode": self._episode,
            "frames": lambda query: self._playback(query).frames(*_place(query)),
            "texts": lambda query: self._playback(query).texts(*_place(query)),
            "values": lambda query: self._playback(query).values(
                *_place(query), query.whole("line", "0")
            ),
            "series": lambda query: self._playback(query).series(
                *_place(query), query.whole("stop"), query.whole("line", "0")
            ),
        }

    def close(self) -> None:
        self._watcher.stop()

    def _episodes(self, query: Query) -> Any:
        limit = query.whole("limit", "50")
        if not 0 < limit <= _MAX_PAGE:
            raise UsageError(f"limit must be from 1 to {_MAX_PAGE}, not {limit}")
        order = query.text("sort", "id"), bool(query.whole("descending", "0"))
        offset = query.whole("offset", "0")
        return self._watcher.listing.page(*order, query.text("ended", ""), offset, limit)

    def _episode(self, query: Query) -> Any:
        episode_id = query.whole("id")
        row = self._watcher.listing.describe(episode_id) or {}
        return {**row, **self._open(episode_id).describe()}

    def _playback(self, query: Query) -> Playback:
        key = query.text("key")
        playback = self._playbacks.get(key) or self._open(_whole("key", key.partition(":")[0]))
        if playback.key != key:
            raise KeyError("the episode has changed")
        return playback

    def _open(self, episode_id: int) -> Playback:
        playback = Playback(self._source, episode_id)
        with self._lock:
            self._playbacks.pop(playback.key, None)
            self._playbacks[playback.key] = playback
            if len(self._playbacks) > _OPEN_EPISODES:
                del self._playbacks[next(iter(self._playbacks))]
        return playback


def _place(query: Query) -> tuple[str, int]:
    return query.text("field"), query.whole("start", "0")


def _whole(name: str, text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,19}", text) or int(text) >= 2**63:
        raise UsageError(f"{name} must be a whole number, not {text!r:.40}")
    return int(text)
