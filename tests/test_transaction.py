"""New stores and datasets appear whole, or not at all."""

import os

import pytest

import diskreplay as dr
from diskreplay import transaction
from tests.support import episode


def fill(destinations):
    for number, destination in enumerate(destinations):
        with destination.new_store() as buffer:
            buffer.add_episode(episode(0, number + 1))


def test_new_stores_appear_together_in_new_and_in_empty_folders(tmp_path):
    (tmp_path / "empty").mkdir()
    urls = [str(tmp_path / name) for name in ("deep/a", "deep/b", "empty")]
    with transaction.new_stores(urls, []) as destinations:
        fill(destinations)
        assert not (tmp_path / "deep").exists()
    assert sorted(os.listdir(tmp_path)) == ["deep", "empty"]
    assert [len(dr.open(url, "r")) for url in urls] == [1, 2, 3]


def test_a_place_that_is_taken_meanwhile_is_kept_and_the_other_stores_go(tmp_path):
    (tmp_path / "empty").mkdir()
    urls = [str(tmp_path / name) for name in ("deep/a", "empty", "taken")]
    with pytest.raises(dr.UsageError, match="taken already exists"):  # noqa: SIM117
        with transaction.new_stores(urls, []) as destinations:
            fill(destinations)
            (tmp_path / "taken").write_text("mine")
    assert sorted(each.name for each in tmp_path.rglob("*")) == ["empty", "taken"]
    assert (tmp_path / "taken").read_text() == "mine"


def test_a_store_that_another_writer_made_meanwhile_is_not_emptied(path):
    path.mkdir()
    with pytest.raises(dr.UsageError, match="already a store"):  # noqa: SIM117
        with transaction.new_stores([str(path)], []) as destinations:
            with dr.open(path) as rival:
                rival.add_episode(episode(0, 5))
            fill(destinations)
    assert len(dr.open(path, "r")) == 5


def test_a_file_takes_the_place_of_an_empty_folder_only_at_the_end(tmp_path, path):
    path.mkdir()
    with pytest.raises(KeyboardInterrupt), transaction.new_path(path) as scratch:
        scratch.write_text("half")
        raise KeyboardInterrupt
    assert list(tmp_path.rglob("*")) == [path] and path.is_dir()
    with transaction.new_path(path) as scratch:
        scratch.write_text("whole")
    assert list(tmp_path.rglob("*")) == [path] and path.read_text() == "whole"


def test_work_in_progress_and_lookalike_folders_are_not_taken_for_abandoned(tmp_path, path):
    (lookalike := tmp_path / f".{path.name}.partial-0123abcd").mkdir()
    with transaction.new_path(path) as scratch:
        scratch.write_text("whole")
        with pytest.raises(KeyboardInterrupt), transaction.new_path(path):
            raise KeyboardInterrupt
    assert path.read_text() == "whole" and set(tmp_path.iterdir()) == {path, lookalike}
