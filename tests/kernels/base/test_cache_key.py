import ast
import importlib.util
import shutil

import pytest

from fieldwise.kernels.base.cache_key import (
    PACKAGE_DIRECTORY,
    compute_cache_key,
    find_dependencies,
)

KERNEL_PATHS = sorted((PACKAGE_DIRECTORY / "kernels").rglob("*.py"))

# A package for `test_every_import_form_is_followed`, whose statements go into sub/kernel.py.
SAMPLE_MODULES = {
    "__init__.py": "import sample.unrelated",
    "limits.py": "",
    "unrelated.py": "",
    "sub/__init__.py": "",
    "sub/sibling.py": "",
    "sub/reimport.py": "",
    "sub/cyclic.py": "from sample.sub import kernel\nimport sample.limits",
    "other/__init__.py": "CONSTANT = 1",
    "other/module.py": "",
}


def copy_package(directory, edited_module=None):
    """Copy the package's source into `directory`, appending a line to `edited_module`."""
    package_directory = directory / PACKAGE_DIRECTORY.name
    shutil.copytree(
        PACKAGE_DIRECTORY, package_directory, ignore=shutil.ignore_patterns("__pycache__")
    )
    if edited_module:
        path = package_directory / edited_module
        path.write_text(path.read_text("utf-8") + "EDITED = True\n", "utf-8")
    return package_directory


def find_imports_with_ast(source_path):
    """Return the package's modules that `source_path` imports, according to a full parse."""
    package_name = ".".join(source_path.parent.relative_to(PACKAGE_DIRECTORY.parent).parts)
    module_names = []
    for node in ast.walk(ast.parse(source_path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            module_names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package_name)
            for alias in node.names:
                submodule = f"{base}.{alias.name}"
                module_names.append(submodule if find_module_path(submodule) else base)
    return {find_module_path(name) for name in module_names} - {None}


def find_module_path(module_name):
    path = PACKAGE_DIRECTORY.parent.joinpath(*module_name.split("."))
    if not path.is_relative_to(PACKAGE_DIRECTORY):
        return None
    path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    return path if path.exists() else None


@pytest.mark.parametrize(
    ("kernel_module", "edited_module", "changes_key"),
    [
        ("kernels/parsing/entries.py", "kernels/parsing/entries.py", True),
        ("kernels/parsing/entries.py", "limits.py", True),
        ("kernels/solvers/sgd.py", "kernels/scoring/tiles.py", True),
        ("kernels/parsing/records.py", "kernels/base/simd.py", True),  # Imported transitively.
        ("kernels/solvers/sgd.py", "kernels/parsing/cells.py", False),
        ("kernels/parsing/entries.py", "training/fit.py", False),
        ("kernels/parsing/entries.py", None, False),
    ],
)
def test_an_edit_changes_the_key_only_if_the_kernel_imports_the_module(
    tmp_path, kernel_module, edited_module, changes_key
):
    original_key = compute_cache_key(PACKAGE_DIRECTORY / kernel_module)
    package_directory = copy_package(tmp_path, edited_module)
    new_key = compute_cache_key(package_directory / kernel_module, package_directory)
    assert (new_key != original_key) == changes_key


def test_dependencies_equal_those_of_a_full_parse_for_every_kernel_module():
    direct_imports = {path: find_imports_with_ast(path) for path in KERNEL_PATHS}
    assert any(PACKAGE_DIRECTORY / "limits.py" in paths for paths in direct_imports.values())
    for source_path, imported_paths in direct_imports.items():
        expected = {source_path}.union(*map(find_dependencies, imported_paths))
        assert find_dependencies(source_path) == expected


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("from sample.limits import A, B as C", ["limits.py"]),
        ("from sample.limits import *", ["limits.py"]),
        ("from sample import limits", ["limits.py"]),
        ("from sample.other import module as alias", ["other/module.py"]),
        ("from sample.other import CONSTANT, module", ["other/__init__.py", "other/module.py"]),
        ("from sample.other import (  # A (comment).\n    module,\n)", ["other/module.py"]),
        ("from sample.sub.reimport import (A)", ["sub/reimport.py"]),
        ("from sample.other \\\n    import \\\n    module", ["other/module.py"]),
        ("# A comment that ends in \\\nimport sample.limits", ["limits.py"]),
        ("import sample.other", ["other/__init__.py"]),
        ("import os, sample.other.module as m, sample.limits", ["limits.py", "other/module.py"]),
        ("from . import sibling", ["sub/sibling.py"]),
        ("from .sibling import A", ["sub/sibling.py"]),
        ("from .. import limits", ["limits.py"]),
        ("from ..other.module import A", ["other/module.py"]),
        ("def f():\n    import sample.limits", ["limits.py"]),
        ("if True: import sample.limits; import sample.other", ["limits.py", "other/__init__.py"]),
        ("import sample.sub.cyclic", ["limits.py", "sub/cyclic.py"]),
        ('"""Prose:\nimport sample data first.\n"""\nimport sample.limits', ["limits.py"]),
        ("import sample_extras.limits\nfrom numpy import sample", []),
    ],
)
def test_every_import_form_is_followed(tmp_path, source, expected):
    package_directory = tmp_path / "sample"
    for name, text in {**SAMPLE_MODULES, "sub/kernel.py": source}.items():
        path = package_directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    dependencies = find_dependencies(package_directory / "sub/kernel.py", package_directory)
    assert dependencies == {package_directory / name for name in ["sub/kernel.py", *expected]}
