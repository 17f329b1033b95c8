"""The shape of the package. import-linter checks its layers, but misses some circles."""

from graphlib import TopologicalSorter

import grimp


def test_no_files_import_one_another_in_a_circle():
    """Imports count even inside functions and under `TYPE_CHECKING`. An error names the circle."""
    graph = grimp.build_graph("diskreplay", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(TopologicalSorter(imports).static_order())
    assert order.index("diskreplay.errors") < order.index("diskreplay.buffer")
