"""CSV and TSV, as programs write them and as spreadsheets save them."""

import json
import re

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.formats import import_dataset
from tests.formats.support import endings, episodes_of, imported, joined, mentions, same, sizes

CLEAN = """\
episode,obs_0,obs_1,action,reward,done,task
0,-0.5,1234.5,1,0.0,false,café
0,0.25,2.0,0,1.5,true,café
1,1e-3,3.0,2,-1.0,false,stop
"""


def commas(text):
    return text.replace(",", ";").replace(".", ",")


def lines(change):
    return "".join(change(line) + "\n" for line in CLEAN.splitlines())


SAVED = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": commas(CLEAN),
    "quoted decimal commas": re.sub(r"(-?\d+)\.(\d+)", r'"\1,\2"', CLEAN),
    "thousands points": commas(CLEAN).replace("1234", "1.234"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "thousands spaces": commas(CLEAN).replace("1234", "1\xa0234"),
    "byte order mark": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "letter case": CLEAN.upper().replace("CAFÉ", "café").replace("STOP", "stop"),
    "blank rows": CLEAN.replace("\n", "\n\n,,,,,,\n  \n"),
    "title": "Run 7, cart and pole\nRows,3\n\n" + CLEAN,
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "spaces": CLEAN.replace(",", " , "),
    "words": CLEAN.replace("obs_", "Obs "),
    "states": CLEAN.replace("obs_", "state_"),
    "brackets": re.sub(r"obs_(\d)", r"obs[\1]", CLEAN),
    "whole numbers": CLEAN.replace(".0,", ",").replace(",1,", ",1.0,"),
    "minus signs": CLEAN.replace(",-", ",\u2212"),
    "last separator": lines(lambda line: line + ","),
    "reversed": lines(lambda line: ",".join(line.split(",")[::-1])),
    "pandas' index": "".join(f"{n - 1 if n else ''},{r}\n" for n, r in enumerate(CLEAN.split())),
    "lists": re.sub(r"(?m)^(\d),([^,]+),([^,]+)", r'\1,"[\2, \3]"', CLEAN).replace("_0,obs_1", ""),
    "NumPy's header": "# " + CLEAN,
}


def saved(folder, content, name="steps.csv"):
    (file := folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return file


@pytest.mark.parametrize("form", SAVED)
def test_every_way_of_saving_gives_the_same_store(tmp_path, path, form):
    report, episodes = imported(saved(tmp_path, SAVED[form]), path)
    assert (report.format, sizes(episodes), endings(episodes)) == (
        "csv",
        [2, 1],
        ["terminated", "cut"],
    )
    same(joined(episodes, "obs"), np.array([[-0.5, 1234.5], [0.25, 2], [0.001, 3]]))
    same(joined(episodes, "action"), np.array([1, 0, 2]))
    same(joined(episodes, "reward"), np.float32([0, 1.5, -1]))
    assert list(joined(episodes, "task")) == ["café", "café", "stop"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.replace("0.25", ""), "line 3, has an empty cell in column obs_0"),
        (CLEAN.replace("1.5", "#N/A"), "line 3, has '#N/A' in column reward"),
        (CLEAN.replace("true", "maybe"), "line 3, has 'maybe' in column done"),
        (CLEAN.replace("\n", "\n,m,m/s,,,,\n", 1), "line 2, has .* is due$"),
        (CLEAN.replace("0.25", '"0,25"'), "points and commas are mixed.*line 2.*line 3"),
        ('action,reward\n1,"1,234"\n', "decimals or thousands in '1,234'"),
        ("action;reward\n1;1.234\n", "decimals or thousands in '1.234'"),
        (CLEAN.replace("0.25", "0,25"), "line 3, has 8 cells"),
        (CLEAN[:-12], "line 4, has 5 cells"),
        (CLEAN.replace("stop", '"stop'), "is not CSV"),
        (CLEAN.replace("obs_1", "obs_2"), "skip or repeat a number: obs_0, obs_2"),
        (CLEAN.replace("task", "Reward"), "two columns named 'reward'"),
        (CLEAN.encode("cp1252"), "not UTF-8"),
        (CLEAN.partition("\n")[2], "no header"),
        (CLEAN.partition("\n")[0], "no episode"),
        ("", "no header"),
        (",".join(f"c{n}x" for n in range(5000)), "more than 4096 columns"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_unclear_is_refused_with_its_place(tmp_path, path, content, cause):
    with pytest.raises(dr.UsageError, match=cause):
        import_dataset(saved(tmp_path, content), path)


def test_vectors_go_by_number_and_large_integers_stay_exact(tmp_path, path):
    order = [10, *range(10)]
    header = [f"action_{n}" for n in order] + ["obs_x", "obs_y", "Time (ns)"]
    row = [*order, 0.5, 1.5, 2**62 + 1]
    text = "\n".join("\t".join(map(str, cells)) for cells in (header, row))
    _, (episode,) = imported(saved(tmp_path, text, "a.TSV"), path, map={"Time (ns)": "time"})
    same(episode["action"], np.arange(11.0)[None])
    assert (episode["obs/y"][0], episode["time"][0]) == (1.5, 2**62 + 1)


def test_a_column_with_no_usual_name_is_noted(tmp_path, path):
    text = f"episode,obs,action,rewrd,Run id\n0,1,2,0.5,{2**64 - 1}\n"
    report, (episode,) = imported(saved(tmp_path, text), path, map={"Run id": "run"})
    (note,) = [note for note in report.notes if "no usual name" in note]
    assert "'rewrd'" in note and "--exclude rewrd" in note
    assert (episode["rewrd"].tolist(), episode["run"].tolist()) == ([0.5], [2**64 - 1])


def test_a_folders_files_share_their_types(tmp_path, path):
    (folder := tmp_path / "logs").mkdir()
    saved(folder, "obs,action\n1,0.5\n", "run_10.csv")
    saved(folder, "action;obs\n1;2\n0;3\n", "run_9.csv")
    _, episodes = imported(folder, path)
    assert sizes(episodes) == [2, 1]
    same(joined(episodes, "action"), np.array([1, 0, 0.5]))


@pytest.mark.parametrize("heading", ["Step", "step", "Time Step"])
@pytest.mark.parametrize("counts", [[0, 1, 2, 0, 0, 1], [1, 2, 3, 1, 1, 2]])
def test_a_count_of_steps_that_restarts_marks_the_episodes(tmp_path, path, heading, counts):
    rows = [f"{count},{row},1" for row, count in enumerate(counts)]
    (file := tmp_path / "steps.csv").write_text("\n".join([f"{heading},Obs,Action", *rows]))
    report = import_dataset(file, path)
    assert [e["obs"].tolist() for e in episodes_of(path)] == [[0, 1, 2], [3], [4, 5]]
    assert mentions(report, "step", "restarts")


def test_a_count_of_steps_that_falls_to_no_start_is_only_doubted(tmp_path, path):
    (file := tmp_path / "steps.csv").write_text("Step,obs,action\n0,0,1\n3,1,1\n2,2,1\n")
    with pytest.warns(UserWarning, match="'step' falls"):
        assert import_dataset(file, path).episodes == 1


@pytest.mark.parametrize("spell", [str, lambda rows: str(np.array(rows)), json.dumps])
def test_cells_of_nested_lists_are_arrays(tmp_path, path, spell):
    values = np.arange(24).reshape(2, 2, 3, 2) / 4 - 1
    values[0, 0, 0, 0] = np.nan
    rows = [f'"{spell(value.tolist())}",1' for value in values]
    (file := tmp_path / "grids.csv").write_text("\n".join(["obs,action", *rows]))
    import_dataset(file, path)
    np.testing.assert_array_equal(episodes_of(path)[0]["obs"], values)


@pytest.mark.parametrize("cell", ["[[1, 2], [3]]", "[[1, 2, 3, 4]]", "[[1, 2], [3, x]]", "[[1, 2]"])
def test_a_nested_list_that_does_not_fit_is_refused(tmp_path, path, cell):
    (file := tmp_path / "grids.csv").write_text(f'obs,action\n"[[1, 2], [3, 4]]",1\n"{cell}",1\n')
    with pytest.raises(dr.UsageError, match=r"line 3.*a list of"):
        import_dataset(file, path)
