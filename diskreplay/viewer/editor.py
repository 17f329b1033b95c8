"""The changes that the page may ask for, if it knows the secret."""

import secrets
import threading
from collections.abc import Callable
from typing import Any

import diskreplay as dr
from diskreplay.base import conditions
from diskreplay.batch import Array
from diskreplay.errors import LockedError, UsageError
from diskreplay.multi.discovery import Options
from diskreplay.store.editing import edits
from diskreplay.view import store_of
from diskreplay.viewer.api import Query
from diskreplay.viewer.history import Edit, History
from diskreplay.viewer.numbers import Report

_FLAG_VALUES = {"true": True, "false": False}


class Editor:
    """`routes` maps each name to a function that returns the new status.

    Args:
        on_change: is called after each change, before the page hears of it.
    """

    def __init__(self, url: str, options: Options, on_change: Callable[[], None]) -> None:
        self.secret = secrets.token_urlsafe(24)
        self._history, self._on_change = History(url, options), on_change
        self._lock = threading.Lock()
        self.routes: dict[str, Callable[[Query], Report]] = {
            "status": lambda query: self._status(),
            "undo": lambda query: self._change(self._history.undo),
            "tag": lambda query: self._make(_tag(query)),
            "task": lambda query: self._make(_task(query)),
            "trim": lambda query: self._make(_trim(query)),
            "label": lambda query: self._make(_label(query)),
        }

    def admits(self, secret: str) -> bool:
        return secrets.compare_digest(secret.encode(), self.secret.encode())

    def close(self) -> None:
        with self._lock:
            self._history.close()

    def _status(self) -> Report:
        """`obstacle` says why nothing can be changed now, and `undo` what can be taken back."""
        with self._lock:
            try:
                last = self._history.undoable()
            except LockedError as error:
                return {"obstacle": f"Another process is writing: {error}", "undo": ""}
        return {"obstacle": "", "undo": last.summary if last else ""}

    def _make(self, edit: Edit) -> Report:
        return self._change(lambda: self._history.make(edit))

    def _change(self, change: Callable[[], Edit]) -> Report:
        with self._lock:
            edit = change()
        self._on_change()
        return self._status() | {"episode": edit.episode, "summary": edit.summary}


def _tag(query: Query) -> Edit:
    """Read as a condition is, so that the same words find the episode again."""
    episode, text = query.whole("episode"), query.text("text", "")
    found = conditions.checked(text) if "=" in text else ()
    if not found or found[0].operator != "=":
        raise UsageError(f"a tag is written KEY=VALUE, not {text!r:.60}")
    tags = {found[0].key: found[0].value}
    summary = f"tag episode {episode} with {text}"
    return Edit(episode, summary, lambda buffer: buffer.update_episodes([episode], tags))


def _task(query: Query) -> Edit:
    episode, task = query.whole("episode"), query.text("text", "") or None
    summary = f"correct the task of episode {episode}"
    return Edit(episode, summary, lambda buffer: buffer.update_episodes([episode], {"task": task}))


def _trim(query: Query) -> Edit:
    episode, start, stop = map(query.whole, ("episode", "start", "stop"))

    def apply(buffer: dr.Buffer) -> None:
        _chosen_steps(buffer, query)
        buffer.trim(episode, start, stop, ended=query.text("ended", "") or None)

    return Edit(episode, f"trim episode {episode} to steps {start} to {stop - 1}", apply)


def _label(query: Query) -> Edit:
    episode, start, stop = map(query.whole, ("episode", "start", "stop"))
    name, text = query.text("field"), query.text("text", "")

    def apply(buffer: dr.Buffer) -> None:
        ids = _chosen_steps(buffer, query)
        if name not in buffer.schema:
            kind: Any = bool if text in _FLAG_VALUES else str
            buffer.add_field(name, dr.Field((), kind, mutable=True), fill=kind())
        # `Buffer.update` takes fields as keywords, so it could not set one named "ids".
        edits.update(store_of(buffer), ids, {name: _value(name, buffer.schema[name], text)})

    return Edit(episode, f"set {name} in steps {start} to {stop - 1} of episode {episode}", apply)


def _value(name: str, field: dr.Field, text: str) -> Any:
    if field.dtype.kind != "b":
        return text
    if text and text not in _FLAG_VALUES:
        raise UsageError(f"{name!r} is a flag, so it takes true or false, not {text!r:.60}")
    return text == "true"


def _chosen_steps(buffer: dr.Buffer, query: Query) -> Array:
    """Steps are given by their numbers, which hold only for the episode as the page saw it."""
    ids = buffer.episodes.get(query.whole("episode"), fields=[]).ids
    if (len(ids), ids[-1]) != (query.whole("length"), query.whole("last_id")):
        raise UsageError("the episode has changed since the page showed it")
    start, stop = query.whole("start"), query.whole("stop")
    if not start < stop <= len(ids):
        raise UsageError(f"the episode has {len(ids)} steps, not those from {start} to {stop - 1}")
    return ids[start:stop]
