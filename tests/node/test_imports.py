"""The shim starts once for each task from a shared file system, so what it imports is pinned."""

import ast
from pathlib import Path

import dunscaith.node

PERMITTED = {
    *("__future__", "collections.abc", "contextlib", "ctypes", "enum", "errno", "fcntl", "json"),
    *("math", "os", "re", "resource", "select", "signal", "socket", "stat", "subprocess", "sys"),
    *("getopt", "itertools", "marshal", "pwd", "termios", "threading", "time"),
}
TREES = {
    path: ast.parse(path.read_text()) for path in Path(dunscaith.node.__file__).parent.rglob("*.py")
}


def imports(tree):
    """Less those that only a type checker sees."""
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            yield from imports(node)


def test_it_imports_only_itself_and_a_little_of_the_standard_library():
    found = {name for tree in TREES.values() for name in imports(tree)}
    assert {name for name in found if not name.startswith("dunscaith.node")} == PERMITTED


def test_it_imports_nothing_inside_a_function():
    for name, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef):
                assert list(imports(node)) == [], f"{name}: {node.name}"
