"""No modules of the source import each other in a circle, even inside a function or for a type."""

import tomllib
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

ROOT = Path(__file__).parents[1]


def test_the_imports_form_no_circle():
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["root_packages"]
    graph = grimp.build_graph(*packages, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(TopologicalSorter(imports).static_order())  # A circle raises an error that lists it.
    assert (
        order.index("llm_engine.layers.graph") < order.index("llm_engine.config") < order.index("clusterctl.__main__")
    )
