"""No module imports itself through others, even inside a function or only for a type."""

from graphlib import TopologicalSorter

import grimp


def test_no_modules_import_each_other_in_a_cycle():
    packages = ("dunscaith", "dunscaith_local", "dunscaith_slurm")
    graph = grimp.build_graph(*packages, "hydra_plugins.dunscaith_launcher", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert imports["dunscaith.query.sweep"]
    TopologicalSorter(imports).prepare()  # its CycleError names the modules
