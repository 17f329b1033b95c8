"""A mixture as one LeRobot dataset: its parts one after another, at one rate."""

from collections.abc import Iterator
from math import ceil
from typing import Any

import numpy as np

from diskreplay.cotraining.mixture import Mixture, drawing_options, rate_of, recipes_of
from diskreplay.cotraining.robot import Robot
from diskreplay.errors import UsageError
from diskreplay.formats.datasets.lerobot.features import Features
from diskreplay.formats.job import Job
from diskreplay.formats.recording import FLAGS, Recording
from diskreplay.integrations.lerobot.frames import Origin, Survey, numbered, unbroken_episodes
from diskreplay.reading.source import Source
from diskreplay.schema import facts
from diskreplay.schema.field import Field, is_text


def linkable_sources(mixture: Mixture, job: Job) -> list[Source[Any]]:
    """Gives the job the mixture's rate."""
    if unkept := drawing_options(mixture):
        raise UsageError(
            f"a link cannot keep {', '.join(unkept)}: LeRobot chooses the rows, the chunks and the "
            "normalising itself, so link a mixture without"
        )
    if job.exclude or job.fps:
        raise UsageError("a Mixture has its own fields= and fps=, so link takes no exclude or fps")
    job.fps = rate_of(mixture)
    return [recipe.robot.source for recipe in recipes_of(mixture)]


def survey(mixture: Mixture, sources: list[Source[Any]], job: Job) -> Survey:
    """`sources` stand for those of the parts."""
    recipes = recipes_of(mixture)
    fields = {
        name: Field(form.shape, str if form.kind == "text" else form.dtype)
        for name, form in recipes[0].forms.items()
        if name != "timestamp" and name not in job.exclude  # Times are counted at the new rate.
    }
    features = Features(fields | {"task": Field((), str)}, job)
    origins, episodes = [], []
    for recipe, source in zip(recipes, sources, strict=True):
        stored = recipe.robot.stored
        names = {key: stored[name] for name, key in features.keys.items() if name in stored}
        origins.append(Origin(source, names))
        episodes.append(_resampled(recipe.robot, source, features))
    return numbered(features, origins, episodes)


def _resampled(robot: Robot, source: Source[Any], features: Features) -> Iterator[Recording]:
    """Each row is the step nearest in time."""
    episodes = list(_with_tasks(robot, source, features))
    assert robot.rate is not None
    rows = ceil(max(map(len, episodes), default=0) * features.fps / robot.rate) + 1
    nearest = robot.shifts(np.arange(rows), features.fps)
    for episode in episodes:
        steps = nearest[: nearest.searchsorted(len(episode))]
        columns = {name: column[steps] for name, column in episode.columns.items()}
        for flag in set(FLAGS).intersection(columns):  # The last step may be passed over.
            columns[flag][-1] = episode.columns[flag][-1]
        yield Recording(episode.name, columns)


def _with_tasks(robot: Robot, source: Source[Any], features: Features) -> Iterator[Recording]:
    texts = "task", *features.annotations.names
    needed = {name: robot.stored[name] for name in (*FLAGS, *texts) if name in robot.stored}
    instruction, metadata = facts.instruction_field(source.schema), source.metadata
    if "task" not in needed or not is_text(robot.fields["task"]):
        needed = {n: own for n, own in (needed | {"task": instruction}).items() if own}
    for episode in unbroken_episodes(source, needed):
        columns = dict.fromkeys(texts, np.full(len(episode), "", object)) | episode.columns
        tasks = facts.tasks(columns["task"], needed.get("task"), episode.metadata, metadata)
        yield Recording(episode.name, columns | {"task": np.array(tasks, object)})
