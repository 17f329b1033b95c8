import json
import os
import subprocess
import sys

import numpy as np
import pytest

import diskreplay as dr
from tests.support import cli, disk_use, episode, fingerprint, python

REPORTS = "info", "episodes", "show", "stats", "checkpoints"
RETURNS = [sum(range(100 * k, 101 * k + 1)) for k in range(13)]


def test_info_gives_counts_fields_and_sizes(run, store):
    with dr.open(store) as buffer:
        buffer.checkpoint("before")
        buffer.delete_episodes([12])
        buffer.annotate("value", lambda each: np.zeros(each.size, np.float16))
    report = run("info", store, "--json").json
    assert (report["steps"], report["episodes"], report["deleted"]) == (78, 12, 13)
    assert (report["bytes"], report["writer"]) == (disk_use(store), None)
    assert report["checkpoints"] == {"before": {"steps": 91}}
    assert list(report["fields"]) == [*episode(0, 1), "value"]
    obs = report["fields"]["obs"]
    assert (obs["shape"], obs["dtype"], obs["raw_bytes"]) == ([2], "float32", 78 * 8)
    assert obs["bytes"] == sum(file.stat().st_size for file in store.glob("obs/c.*"))
    lines = run("info", store).lines
    assert {"checkpoints before (91 steps)", "value float16 scalar mutable - -"} < set(lines)


def test_info_reads_neither_shards_nor_the_index_and_imports_no_store(store):
    for shard in store.glob("*/c.*"):
        shard.write_bytes(b"")
    code = """
import sys
from diskreplay.cli import main
sys.argv[1:] = ["info", sys.argv[1]]
try:
    main()
finally:
    print([name for name in ("zarr", "diskreplay.store.store") if name in sys.modules])
"""
    lines = python(code, store).splitlines()
    assert lines[1].split()[:2] == ["steps", "91"] and lines[-1] == "[]"


def test_help_imports_no_array_library():
    code = """
import sys
from diskreplay.cli import main
sys.argv[1:] = ["--help"]
try:
    main()
finally:
    print([name for name in ("numpy", "rich", "fsspec") if name in sys.modules])
"""
    out = python(code)
    assert out.splitlines()[-1] == "[]" and all(f"\n  {name} " in out for name in REPORTS)


def test_info_adds_up_a_list_a_glob_or_a_folder_of_stores(run, tmp_path):
    for number in (1, 2, 10):
        with dr.open(tmp_path / f"run-{number}") as buffer:
            buffer.add_episode(episode(0, number) | ({"x": [0]} if number == 1 else {}))
    for given in ([tmp_path], [tmp_path / "run-*"], sorted(tmp_path.iterdir())):
        report = run("info", *given, "--json").json
        assert (report["steps"], report["episodes"]) == (13, 3)
        assert list(report["fields"]) == list(episode(0, 1))
        assert sorted(each["steps"] for each in report["stores"]) == [1, 2, 10]
    assert run("info", tmp_path).lines[-1] == "Not alike in every store: x"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", range(13)),
        ("--sort length --limit 2", [12, 11]),
        ("--sort return --reverse --limit 3", [0, 1, 2]),
        ("--reverse --limit 2", [12, 11]),
        ("--ended cut --ended truncated --max-length 6", [1, 2, 4, 5]),
        ("--stream left --min-length 9", [8, 10, 12]),
        (f"--stream 1 --min-return {RETURNS[3]} --max-return {RETURNS[7]}", [3, 5, 7]),
        ("--where odd=true --where k=5", [5]),
        ("--where nothing=1 --sort return", []),
    ],
)
def test_episodes_are_filtered_and_sorted(run, store, options, expected):
    assert run("episodes", store, *options.split(), "--json").json == [
        {
            "id": k,
            "length": k + 1,
            "return": RETURNS[k],
            "ended": ("terminated", "truncated", "cut")[k % 3],
            "stream": ("left", 1)[k % 2],
            "metadata": {"k": k, "odd": k % 2 > 0},
        }
        for k in expected
    ]
    assert run("episodes", store, *options.split(), "--ids").lines == [",".join(map(str, expected))]


def test_returns_follow_episodes_across_interleaved_streams_and_blocks(run, path, monkeypatch):
    monkeypatch.setattr("diskreplay.store.scan.MAX_BLOCK_STEPS", 7)
    random = np.random.default_rng(0)
    with dr.open(path, capacity=250) as buffer:
        for _ in range(100):
            buffer.add_batch({"reward": random.normal(size=3), "done": random.random(3) < 0.1})
        totals = {each.id: each["reward"].sum(dtype=np.float64) for each in buffer.episodes}
    for sort in ("length", "return"):
        rows = run("episodes", path, "--sort", sort, "--json").json
        assert {row["id"]: row["return"] for row in rows} == pytest.approx(totals)
        assert [row[sort] for row in rows] == sorted((row[sort] for row in rows), reverse=True)
    assert run("episodes", path).lines[-1].endswith("20 shown (--limit 0 shows all)")
    assert len(run("episodes", path, "--limit", 0).lines) == len(totals) + 4


def test_without_rewards_there_are_lengths_but_no_returns(run, path):
    with dr.open(path) as buffer:
        buffer.add_episode({"x": [1, 2]})
    assert run("episodes", path).lines[2] == "0 2 - cut 0"
    assert run("episodes", path, "--sort", "return").refused("reward")
    assert run("stats", path, "--json").json["returns"] is None


@pytest.mark.slow
def test_top_priorities_are_listed_beside_a_writer_and_no_file_changes(run, path):
    with dr.open(path, sampler=dr.Prioritized(), flush_every=None) as buffer:
        first, second, third = (buffer.add(x=x, priority=x) for x in (1.0, 9.0, 3.0))
        buffer.flush()
        before = fingerprint(path)
        rows = json.loads(cli("show", path, "--top", 3, "--json").stdout)
        assert [(row["id"], row["priority"]) for row in rows] == [
            (second, 9),
            (third, 3),
            (first, 1),
        ]
        assert [run(command, path).status for command in REPORTS] == [0] * len(REPORTS)
        assert str(os.getpid()) in run("info", path, "--json").json["writer"]
        assert fingerprint(path) == before


@pytest.mark.parametrize(
    ("options", "counts"),
    [
        ("--ids 6,1-3 --ids 2", [300, 100, 101, 200]),
        ("--episode 2,1", [200, 201, 202, 100, 101]),
        ("--episode 12 --limit 2", [1200, 1201]),
        ("--top 2", [1212, 1211]),
        ("", range(1203, 1213)),
        ("--limit 1", [1212]),
    ],
)
def test_show_gives_the_values_of_the_steps_asked_for(run, store, options, counts):
    rows = run("show", store, *options.split(), "--fields", "action,next_obs", "--json").json
    assert [(row["episode"], row["step"], row["priority"], row["fields"]) for row in rows] == [
        (n // 100, n % 100, n + 1, {"action": n, "next_obs": [n + 1, -n - 1]}) for n in counts
    ]


def test_show_prints_small_values_and_outlines_large_ones(run, path):
    with dr.open(path) as buffer:
        for n in (1, 2):
            image = np.arange(n, n + 81, dtype=np.uint8).reshape(9, 9)
            buffer.add(image=image, at=[n / 3, 2**60, 1_700_000_000.25])
    assert run("show", path).lines[3] == "1 0 1 1 uint8[9x9] 2..82 [0.6667 1.153e+18 1700000000.25]"
    assert "image uint8[9x9] 1..81" in run("show", path, "--id", 0).lines


def test_stats_match_numpy_across_blocks(run, path, monkeypatch):
    monkeypatch.setattr("diskreplay.store.scan.MAX_BLOCK_STEPS", 16)
    random = np.random.default_rng(0)
    x = 1e9 + random.normal(size=(100, 3)) + np.arange(100)[:, None]
    x[5, 0], x[70], x[99, 1] = np.nan, np.nan, -np.inf
    edges = [np.arange(n % 4, dtype=np.int8) for n in range(100)]
    steps = {"x": x, "edges": edges, "note": ["ab", ""] * 50, "big": 2**62 + np.arange(100)}
    with dr.open(path, schema={"edges": dr.Field((None,), "int8")}) as buffer:
        buffer.extend(steps | {"reward": x[:, 0] - 1e9, "done": np.arange(100) % 10 == 9})
    report = run("stats", path, "--json").json
    finite, fields = x[np.isfinite(x)], report["fields"]
    assert fields["x"] == {
        "count": 300,
        "nans": 4,
        "infinities": 1,
        "min": finite.min(),
        "max": finite.max(),
        "mean": pytest.approx(finite.mean(), rel=1e-14),
        "std": pytest.approx(finite.std(), rel=1e-7),
    }
    assert (fields["big"]["min"], fields["big"]["max"]) == (2**62, 2**62 + 99)
    assert (fields["edges"]["count"], fields["edges"]["max"], fields["note"]["mean"]) == (150, 2, 1)
    assert (report["returns"]["nans"], sum(report["returns"]["counts"])) == (2, 8)
    assert any("2 not finite" in line for line in run("stats", path).lines)


def test_histograms_count_each_value_in_its_bin(run, store):
    report = run("stats", store, "--bins", 5, "--fields", "action", "--json").json
    priorities = [100 * k + t + 1 for k in range(13) for t in range(k + 1)]
    assert report["ended"] == {"open": 0, "terminated": 5, "truncated": 4, "cut": 4}
    for name, values in {"returns": RETURNS, "priorities": priorities}.items():
        edges, counts = report[name]["edges"], report[name]["counts"]
        assert counts == np.histogram(values, edges)[0].tolist()
        assert (sum(counts), len(counts)) == (len(values), 5)
    lines = run("stats", store, "--bins", 5).lines
    start = lines.index("lengths: min 1, median 7, mean 7, max 13") + 1
    assert [line.split()[:4] for line in lines[start : start + 5]] == [
        [str(low), "to", str(low + 2), "3" if low < 13 else "1"] for low in range(1, 14, 3)
    ]


def test_a_long_tail_gets_logarithmic_bins(run, path):
    with dr.open(path) as buffer:
        buffer.extend({"x": range(6)}, priority=[0.01, 0.02, 0.5, 0.6, 3, 100])
    priorities = run("stats", path, "--bins", 4, "--json").json["priorities"]
    assert priorities["edges"] == pytest.approx([0.01, 0.1, 1, 10, 100])
    assert priorities["counts"] == [2, 2, 1, 1]


def test_stored_text_cannot_drive_the_terminal(run, path):
    text = "\x1b[2J[bold]\u202e\n"
    with dr.open(path) as buffer:
        buffer.add_episode({text: [text, text]}, stream=text, metadata={text: text})
        buffer.checkpoint(text, metadata=text)
    for command in REPORTS:
        out = run(command, path).out
        assert "[2J[bold]" in out and all(line.isprintable() for line in out.split("\n"))
    assert run("show", path, "--json").json[0]["fields"] == {text: text}


@pytest.mark.slow
def test_any_locale_and_a_closed_pipe_are_no_fault(path):
    with dr.open(path) as buffer:
        buffer.extend({"note": ["größer"] * 9000})
    command = [sys.executable, "-m", "diskreplay", "show", path, "--limit", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, **pipes) as job:
        assert rb"gr\xf6\xdfer" in job.stdout.read(200)
        job.stdout.close()
        assert job.stderr.read() == b""


@pytest.mark.parametrize("is_cleared", [False, True])
@pytest.mark.parametrize("command", REPORTS)
def test_an_empty_store_is_reported(run, path, command, is_cleared):
    with dr.open(path, schema={"obs": dr.Field((2,), "float32")}) as buffer:
        if is_cleared:
            buffer.add_episode(episode(0, 2))
            buffer.clear()
    report = run(command, path, "--json").json
    assert report == [] or report["steps"] == report["episodes"] == 0
    assert run(command, path).lines


@pytest.mark.parametrize("command", REPORTS)
def test_a_missing_or_damaged_store_is_one_message(run, store, command):
    assert run(command, store / "typo").refused("no diskreplay store")
    assert not (store / "typo").exists()
    commits = sorted(store.glob("_log/commits/*"))
    commits[-1].write_bytes(commits[-1].read_bytes().replace(b'"live"', b'"LIVE"'))
    outcome = run(command, store)
    assert outcome.refused(f"{commits[-1]} is damaged") and outcome.refused("`diskreplay verify`")
    for file in [*commits, store / "_log/head"]:
        file.unlink()
    assert run(command, store).refused("are missing")


def test_bad_requests_name_their_cause(run, store):
    assert run("show", store, "--ids", "3,91").refused("no step 91")
    assert run("show", store, "--episode", "20-30").refused("no episode in 20-30")
    assert run("stats", store, "--fields", "ob").refused("no field 'ob'")
    for wrong in ("show --ids x", "show --ids 5-3", "show --top 1 --ids 1", "episodes --where k"):
        command, *options = wrong.split()
        assert run(command, store, *options).status == 2
