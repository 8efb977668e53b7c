"""Rules of docs/architecture.md that import-linter cannot check."""

import ast
import re
from functools import cache
from pathlib import Path

import pytest

import fieldwise
from fieldwise.losses import TASKS
from fieldwise.model.family import FAMILIES

SOURCE_ROOT = Path(fieldwise.__file__).parent
PACKAGES = sorted(path.parent for path in SOURCE_ROOT.rglob("__init__.py"))
MAX_PACKAGE_FILES = 16


@cache
def list_checked_nodes():
    """Return the calls and comparisons of the source, each with the name of its file."""
    return [
        (path.relative_to(SOURCE_ROOT).as_posix(), node)
        for path in sorted(SOURCE_ROOT.rglob("*.py"))
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, (ast.Compare, ast.MatchValue))
        or (isinstance(node, ast.Call) and isinstance(node.func, ast.Name))
    ]


def iter_nodes(excluded=()):
    """Yield those nodes with their locations, except in the `excluded` files."""
    return ((f"{name}:{x.lineno}", x) for name, x in list_checked_nodes() if name not in excluded)


def find_string_comparisons(strings, home):
    return [
        location
        for location, node in iter_nodes(excluded=[home])
        if isinstance(node, (ast.Compare, ast.MatchValue))
        and any(isinstance(x, ast.Constant) and x.value in strings for x in ast.walk(node))
    ]


@pytest.mark.parametrize("package", PACKAGES, ids=lambda path: path.name)
def test_a_package_is_small_and_states_what_it_may_import(package):
    assert package.name == "cli" or len(list(package.glob("*.py"))) <= MAX_PACKAGE_FILES
    assert "May import" in ast.get_docstring(ast.parse((package / "__init__.py").read_text()))


def test_only_the_loss_and_family_modules_compare_their_names():
    assert find_string_comparisons(set(TASKS), "losses.py") == []
    # "linear" also names a tensor.
    assert find_string_comparisons(set(FAMILIES) - {"linear"}, "model/family.py") == []


def test_nothing_tests_the_type_of_an_encoder():
    assert [
        location
        for location, node in iter_nodes()
        if isinstance(node, ast.Call)
        and node.func.id in ("isinstance", "issubclass")
        and "Encoder" in ast.unparse(node.args[1])
    ] == []


def test_only_the_command_and_the_server_name_flags_in_messages():
    nodes = [item for item in iter_nodes() if not item[0].startswith(("cli/", "serving/"))]
    docstrings = {id(node.value) for _, node in nodes if isinstance(node, ast.Expr)}
    assert [
        location
        for location, node in nodes
        if isinstance(node, ast.Constant) and id(node) not in docstrings
        if re.search(r"(^|\W)--[a-z]", str(node.value))
    ] == []
