"""The key under which a module's compiled kernels are cached on disk.

Numba invalidates a cached kernel only when the kernel's own source file changes, but the machine
code also contains functions and constants from other modules. The key is therefore a hash of the
kernel's module and of every fieldwise module that it imports, directly or transitively.

The `__init__.py` of a package counts only if the package itself, or a name that it defines, is
imported. `fieldwise/__init__.py` refers to nearly every module, so following the parents of each
import would make every edit recompile every kernel.
"""

import ast
import hashlib
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parents[2]
KEY_LENGTH = 10  # Hexadecimal digits. The key is part of a file name, so it is kept short.

# Parsing whole modules would add tens of milliseconds to every start-up, so only the text that
# this pattern matches is parsed. A match inside a comment or a string can only add a dependency.
_IMPORT_STATEMENT = re.compile(
    r"""
    [\n;:] [ \t]*+                              # The start of a statement.
    (
        (?: from [\w. \t]+? )? \b import \b [ \t]*+
        (?:
            \( (?: [\w\s,] | \#.* )*+ \)        # Names in parentheses, with comments.
            | [\w., \t*]++                      # Names on one line.
        )
    )
    """,
    re.VERBOSE,
)


@cache
def compute_cache_key(source_path: Path, package_directory: Path = PACKAGE_DIRECTORY) -> str:
    """Hash the contents of the module at `source_path` and of all its dependencies."""
    dependencies = find_dependencies(source_path, package_directory)
    sources = sorted(map(_read_source, dependencies))
    return hashlib.sha256("".join(sources).encode()).hexdigest()[:KEY_LENGTH]


def find_dependencies(source_path: Path, package_directory: Path = PACKAGE_DIRECTORY) -> set[Path]:
    """Return `source_path` and every file of the package that it imports transitively."""
    dependencies = {source_path}
    pending = [source_path]
    while pending:
        new_paths = _find_imported_paths(pending.pop(), package_directory) - dependencies
        dependencies |= new_paths
        pending += new_paths
    return dependencies


@cache
def _read_source(source_path: Path) -> str:
    return source_path.read_text(encoding="utf-8")


@cache
def _find_imported_paths(source_path: Path, package_directory: Path) -> frozenset[Path]:
    """Return the files of the package that the module at `source_path` imports directly."""
    paths = set()
    for statement in _parse_imports(_read_source(source_path), package_directory.name):
        if isinstance(statement, ast.Import):
            for alias in statement.names:
                paths.add(_resolve_module(alias.name, package_directory))
            continue
        if statement.level:
            relative_name = (statement.module or "").replace(".", "/")
            module_path = _find_source_file(source_path.parents[statement.level - 1], relative_name)
        else:
            module_path = _resolve_module(statement.module or "", package_directory)
        if module_path and module_path.name == "__init__.py":
            # Each imported name is either a submodule or defined by the package itself.
            for alias in statement.names:
                paths.add(_find_source_file(module_path.parent, alias.name) or module_path)
        else:
            paths.add(module_path)
    return frozenset(path for path in paths if path)


def _parse_imports(source: str, package_name: str) -> Iterator[ast.Import | ast.ImportFrom]:
    """Yield the import statements of `source` that are relative or contain `package_name`."""
    # A backslash continues a statement, but not a comment that ends in one.
    joined_source = re.sub(r"(?m)^([^#\n]*)\\\n", r"\1 ", source) if "\\\n" in source else source
    for text in _IMPORT_STATEMENT.findall("\n" + joined_source):
        if package_name not in text and not text.removeprefix("from").lstrip().startswith("."):
            continue
        try:
            [statement] = ast.parse(text).body
        except SyntaxError:  # Prose in a docstring that resembles an import.
            continue
        if isinstance(statement, ast.Import | ast.ImportFrom):
            yield statement


@cache
def _resolve_module(module_name: str, package_directory: Path) -> Path | None:
    """Return the source file of an absolute `module_name`, or None if it is not in the package."""
    top_level_name, _, submodule_name = module_name.partition(".")
    if top_level_name != package_directory.name:
        return None
    return _find_source_file(package_directory, submodule_name.replace(".", "/"))


def _find_source_file(directory: Path, relative_name: str) -> Path | None:
    """Return the source file of the package or module `directory / relative_name`, if it exists."""
    for path in directory / relative_name / "__init__.py", directory / f"{relative_name}.py":
        if path.is_file():
            return path
    return None
