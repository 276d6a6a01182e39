"""The rules of the source's layout that import-linter cannot check."""

import ast
from collections import Counter

from tests.rigs import PROJECT

SOURCES = [*(PROJECT / "app").rglob("*.py"), *(PROJECT / "mcp_bridge").rglob("*.py")]


def type_names(file):
    """Its classes and aliases."""
    for node in ast.parse(file.read_text()).body:
        if isinstance(node, ast.ClassDef):
            yield node.name
        elif (
            isinstance(node, ast.Assign) and isinstance(target := node.targets[0], ast.Name) and not target.id.isupper()
        ):
            yield target.id


def test_no_class_lives_in_an_init_file():
    packages = (file for file in SOURCES if file.name == "__init__.py")
    assert [
        file for file in packages if any(isinstance(n, ast.ClassDef) for n in ast.walk(ast.parse(file.read_text())))
    ] == []


def test_one_name_means_one_thing():
    names = Counter(name for file in SOURCES for name in type_names(file) if name[0].isupper())
    assert [name for name, count in names.items() if count > 1] == []
