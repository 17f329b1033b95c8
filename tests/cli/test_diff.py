import pytest

import diskreplay as dr
from tests.cli.contents import episodes_of
from tests.support import episode


@pytest.fixture
def edited(run, store):
    """Beside it is `then`, a copy from the moment of its checkpoint."""
    with dr.open(store) as buffer:
        buffer.annotate("value", lambda each: each["reward"])
        buffer.checkpoint("then")
    assert run("copy", store, store.with_name("then")).status == 0
    with dr.open(store) as buffer:
        buffer.add_episode(episode(5000, 4))
        buffer.delete_episodes([2]), buffer.trim(9, 1, -2), buffer.update_episodes([4], {"k": "x"})
        buffer.update(buffer.ids()[:1], value=-7), buffer.update_metadata({"fps": 30})
        buffer.rename_field("reward", "gain"), buffer.drop_field("action")
    return store


def test_diff_lists_each_kind_of_change(run, edited):
    assert run("diff", edited, "--json").json == {
        "from": "then",
        "to": None,
        "added": [13],
        "removed": [2],
        "trimmed": [{"id": 9, "from": 10, "to": 7}],
        "continued": [],
        "retagged": [{"id": 4, "changes": {"k": {"from": 4, "to": "x"}}}],
        "fields": {
            "added": [],
            "removed": ["action"],
            "renamed": {"reward": "gain"},
            "changed": ["value"],
        },
        "metadata": {"fps": {"from": None, "to": 30}},
    }
    assert run("diff", edited, "--to", "then").lines[1:] == ["nothing has changed"]


def test_an_id_that_a_rewind_gives_again_is_another_episode(run, edited):
    with dr.open(edited, checkpoint="then") as buffer:
        assert buffer.add_episode(episode(5000, 4)) == 13
    report = run("diff", edited, "--from", "before-rewind", "--json").json
    assert (report["added"], report["removed"]) == ([2, 13], [13])


def test_diff_needs_a_checkpoint(run, store):
    assert run("diff", store).refused("no checkpoint")


def test_reading_commands_take_a_checkpoint(run, edited):
    then = edited.with_name("then")
    for command in ("episodes", "show", "stats", "fields"):
        assert run(command, edited, "--checkpoint", "then").lines == run(command, then).lines
    assert run("info", edited, "--checkpoint", "then", "--json").json["steps"] == 91
    for command in ("copy", "merge", "rewrite"):
        made = edited.with_name(command)
        assert run(command, edited, made, "--checkpoint", "then").status == 0
        assert episodes_of(made) == episodes_of(then)
    assert list(run("info", edited.with_name("copy"), "--json").json["checkpoints"]) == ["then"]
    exporting = "export", edited, edited.with_name("out.npz"), "--format", "npz", "--json"
    assert run(*exporting, "--checkpoint", "then").json["steps"] == 91


@pytest.mark.parametrize(
    "command",
    ["info", "episodes", "show", "stats", "fields", "view", "render a.gif", "split a b", "copy a"],
)
def test_an_unknown_checkpoint_is_named(run, store, command, monkeypatch):
    monkeypatch.chdir(store.parent)
    name, *rest = command.split()
    assert run(name, store, *rest, "--checkpoint", "typo").refused("no checkpoint 'typo'")
