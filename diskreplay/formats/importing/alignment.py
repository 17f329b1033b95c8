"""Which action goes with which observation, where a source has as many of one as of the other."""

import numpy as np

from diskreplay.errors import UsageError
from diskreplay.formats.job import Job
from diskreplay.formats.names import MARKERS, top, usual_name
from diskreplay.formats.recording import FLAGS, Recording, chosen, ending_flags, split_observations

_OF_THE_ACTION = ("action", "reward", "discount", "info", *FLAGS)


class Alignment:
    """The first episode decides, unless `--observed` or the format does."""

    def __init__(self, job: Job) -> None:
        self._job, self._observed = job, job.observed

    def __call__(self, episode: Recording) -> Recording:
        if episode.under("next_obs"):
            if self._job.observed == "after":
                raise UsageError("the source gives both of a step's observations; omit --observed")
            return episode
        self._observed = self._observed or self._guess(episode)
        if self._observed == "before":
            return episode
        if not self._job.observed and not _starts_blank(episode):
            raise UsageError(
                f"{episode.name} has an action in its first row, and earlier episodes have none; "
                "pass --observed before if a row's action was chosen on seeing its observation, "
                "or --observed after if it led to it"
            )
        return _shifted(episode, self._job)

    def _guess(self, episode: Recording) -> str:
        if self._job.is_aligned or self._job.declared or not episode.under("action"):
            return "before"
        if _starts_blank(episode) and ("discount" in episode.columns or _starts_with_nan(episode)):
            self._job.note(
                "an episode's first row has no action, as in DrQ-v2, so each row's action and "
                "reward are taken to have led to its observation; --observed before keeps the "
                "rows as they are"
            )
            return "after"
        if episode.under("obs"):
            self._job.note(
                "each row's action is taken to follow its observation; if it led to it, "
                "pass --observed after"
            )
        return "before"


def _first_values(episode: Recording, *tops: str) -> list[np.ndarray]:
    return [np.asarray(episode.columns[name][:1]) for each in tops for name in episode.under(each)]


def _starts_blank(episode: Recording) -> bool:
    firsts = _first_values(episode, "action", "reward")
    return all(((first == 0) | (first != first)).all() for first in firsts)


def _starts_with_nan(episode: Recording) -> bool:
    return all((first != first).all() for first in _first_values(episode, "action"))


def _shifted(episode: Recording, job: Job) -> Recording:
    """Row 0 is the reset. Each later one has a step's action and the observation that it led to."""
    result, has_obs = Recording(episode.name, {}, episode.metadata), bool(episode.under("obs"))
    for name, rows in episode.columns.items():
        if usual_name(top(name).removeprefix("source_")) in _OF_THE_ACTION:
            result.columns[name] = rows[1:]
        elif top(name) == "obs":
            result.columns |= split_observations(name, rows)
        elif has_obs or name in (*MARKERS, *job.map.values()):
            result.columns[name] = rows[:-1]
        else:
            job.note(f"{name!r} is taken to be an observation; --map gives it another name")
            result.columns |= split_observations(f"obs/{name}", rows)
    if "discount" in episode.columns and not episode.columns.keys() & {"done", *FLAGS}:
        job.note("an episode counts as terminated if its last discount is 0, and else as truncated")
        is_terminal = not np.asarray(episode.columns["discount"][-1:]).any()
        result.columns |= chosen(ending_flags(len(result), is_terminal, not is_terminal), job)
    return result
