import fsspec
import pytest

import diskreplay as dr
from diskreplay.multi import find_stores
from tests.support import python


@pytest.fixture
def fleet(tmp_path):
    folder = tmp_path / "fleet [a]"
    for name in ("run-10", "run-2", "other"):
        dr.open(folder / name).close()
    (folder / "notes").mkdir()
    (folder / "run-log.txt").write_text("")
    return folder


def test_a_folder_names_its_child_stores_in_natural_order(fleet):
    assert find_stores(fleet) == [str(fleet / name) for name in ("other", "run-2", "run-10")]


def test_a_glob_names_only_stores(fleet):
    expected = [str(fleet / "run-2"), str(fleet / "run-10")]
    assert find_stores(fleet.parent / "*" / "run-*") == expected
    assert find_stores(fleet.parent / "**" / "run-*") == expected


def test_a_list_keeps_its_order_and_names_each_store_once(fleet):
    found = find_stores([fleet / "run-10", f"file://{fleet}"])
    assert found == [str(fleet / name) for name in ("run-10", "other", "run-2")]


@pytest.mark.parametrize("name", ["notes", "absent", "run-log.txt", "no-*"])
def test_an_entry_that_names_no_store_is_refused(fleet, name):
    with pytest.raises(dr.UsageError, match="no diskreplay store"):
        find_stores([fleet / "other", fleet / name])


@pytest.mark.parametrize("given", [[], None, 3, "", [None], "nonsense://x"])
def test_what_is_not_an_address_is_refused(given):
    with pytest.raises(dr.UsageError):
        find_stores(given)


def test_urls_are_searched_like_folders(tmp_path):
    root = f"memory://{tmp_path.name}"
    for key in ("a/_log/head", "b/_log/head", "c/file"):
        fsspec.filesystem("memory").pipe(f"{root}/{key}", b"x")
    assert find_stores(root) == find_stores(f"{root}/*") == [f"{root}/a", f"{root}/b"]
    assert find_stores(f"{root}/b/") == [f"{root}/b"]


def test_finding_does_not_load_the_store(fleet):
    code = "import sys; from diskreplay.multi import find_stores; find_stores(sys.argv[1])"
    assert (
        python(f"{code}; print('diskreplay.store.store' in sys.modules)", fleet).strip() == "False"
    )
