"""What particular programs mean by their HDF5 and npz files, beyond what the arrays show."""

from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.formats.containers.text import read_json
from diskreplay.formats.job import Job
from diskreplay.formats.tables import arrays
from diskreplay.formats.tables.arrays import Group, Tables
from diskreplay.formats.tables.stacked import unstack
from diskreplay.formats.tables.table import FlatTable


def tables(root: Group, file: Path, job: Job) -> Tables:
    for table in _maniskill(arrays.tables(root, file.name, job), file):
        for convention in () if job.declared else (_aloha, _d3rlpy, _imitation, unstack):
            convention(table, job)
        yield table


def _aloha(table: FlatTable, job: Job) -> None:
    if {"observations/qpos", "action"} <= table.columns.keys():
        job.is_aligned, table.is_whole = True, "terminated" not in table.names.values()
        table.columns.pop("compress_len", None)  # A JPEG shows its own end.


def _d3rlpy(table: FlatTable, job: Job) -> None:
    if {"columns", "num_episodes"} <= table.facts.keys():
        job.is_aligned = True
        job.compare_count("episodes", table.facts["num_episodes"], job.total)


def _imitation(table: FlatTable, job: Job) -> None:
    """`indices` splits the actions, and the observations have a further row for each episode."""
    if not {"indices", "obs", "acts", "terminal"} <= table.columns.keys():
        return
    splits = table.columns.pop("indices").whole().astype(np.int64)
    table.ends, job.layout = np.append(splits, table.columns["acts"].shape[0]), "imitation's arrays"
    job.note("imitation's 'terminal' does not tell a time-out apart, and counts as terminated")
    if "infos" in table.columns and job.choose("infos", "info"):
        job.note("'infos' is left out: it is a pickle, and loading one can run code")
    table.columns.pop("infos", None)


def _maniskill(tables: Tables, file: Path) -> Tables:
    """A JSON file of the same name describes the environment and each `traj_N`."""
    about: dict[str, Any] | None = None
    for table in tables:
        if table.label.startswith("traj_") and file.with_suffix(".json").is_file():
            if about is None:
                about = read_json(file.with_suffix(".json"))
                listed = {f"traj_{e['episode_id']}": e for e in about.pop("episodes", ())}
                table.facts |= about
            table.metadata |= listed.get(table.label, {})
            if env_id := about.get("env_info", {}).get("env_id"):
                table.metadata["env_id"] = env_id
        yield table
