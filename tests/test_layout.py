"""Rules about imports that import-linter's contracts, in pyproject.toml, cannot express."""

import graphlib

import grimp
import pytest


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph("pathways_plugin", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert imports["pathways_plugin.__main__"] == {"pathways_plugin.cli.main"}
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))
