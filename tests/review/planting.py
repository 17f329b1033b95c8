"""Putting faults into episodes, each of which is a flat dict of arrays."""

import json

import numpy as np

import diskreplay as dr


def write(path, episodes, fps=None, **options):
    with dr.open(path, **options) as buffer:
        if fps:
            buffer.update_metadata({"fps": fps})
        for steps in episodes:
            buffer.add_episode(steps)
    return path


def found(run, path, *options):
    outcome = run("check", path, "--json", *options)
    problems = json.loads(outcome.out)["problems"]
    assert outcome.status == bool(problems)
    assert all(list(each) == ["episode", "kind", "field", "step", "detail"] for each in problems)
    return [tuple(each.values())[:4] for each in problems]


def taken(steps, rows):
    return {name: values[rows].copy() for name, values in steps.items()}


def changed(steps, name, where, value):
    steps = taken(steps, slice(None))
    steps[name][where] = value
    return steps


def frozen(steps, camera, start, stop):
    return changed(steps, camera, slice(start, stop), steps[camera][start])


def waiting(steps, count, fps=None):
    """It rests for `count` more steps at its start."""
    steps = taken(steps, np.r_[[0] * count, : len(steps["action"])])
    if fps:
        steps["timestamp"] = (np.arange(len(steps["action"])) / fps).astype(
            steps["timestamp"].dtype
        )
    return steps
