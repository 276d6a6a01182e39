"""What the source imports and what the package declares are the same libraries."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.rigs import PROJECT

USED_BY_OTHERS = {"httptools", "sniffio"}  # uvicorn and httpcore use them if they are there
INTERNALS_USED = {"httptools", "mcp", "mcp-types", "sse-starlette", "uvicorn"}
DECLARED = {
    canonicalize_name(requirement.name): requirement.specifier
    for requirement in map(
        Requirement, tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]["dependencies"]
    )
}


def imported_modules():
    for path in [*PROJECT.glob("app/**/*.py"), *PROJECT.glob("mcp_bridge/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module


def test_each_library_that_is_imported_is_declared_and_no_other():
    outside = {name.partition(".")[0] for name in imported_modules()} - sys.stdlib_module_names - {"evex", "mcp_bridge"}
    libraries = packages_distributions()
    assert {canonicalize_name(libraries[name][0]) for name in outside} | USED_BY_OTHERS == DECLARED.keys()


def test_a_library_whose_internals_we_use_has_an_upper_bound():
    assert [name for name in INTERNALS_USED if not any(bound.operator == "<" for bound in DECLARED[name])] == []
