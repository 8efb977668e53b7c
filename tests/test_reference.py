"""Build the documentation site, and check the docstrings of the public names."""

import doctest
import inspect
import io
import pkgutil
import re
import runpy
import shutil
from types import SimpleNamespace
from typing import get_args

import pytest
from doc_examples import PAGES, ROOT, extract_blocks, run_docstring_examples
from numpydoc.docscrape import NumpyDocString
from sphinx.application import Sphinx
from sphinx.util.docutils import docutils_namespace

from fieldwise.cli.main import COMMANDS

reference = SimpleNamespace(**runpy.run_path(ROOT / "docs" / "reference.py"))


def find_public_objects():
    objects = {}
    for names in reference.list_public_names().values():
        for name in names:
            value = objects[name] = pkgutil.resolve_name(name)
            if inspect.isclass(value):
                members = reference.list_public_members(value)
                objects |= {f"{name}.{member}": getattr(value, member) for member in members}
    return objects


PUBLIC_OBJECTS = find_public_objects()
CALLABLES = {name: value for name, value in PUBLIC_OBJECTS.items() if callable(value)}


def list_parameters(value):
    if inspect.isclass(value) and issubclass(value, Exception):
        return []
    return [name for name in inspect.signature(value).parameters if name != "self"]


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_a_public_name_has_its_parameters_and_an_example(name):
    value = PUBLIC_OBJECTS[name]
    assert value.__doc__, "It has no docstring."
    if name not in CALLABLES:  # A property.
        return
    sections = NumpyDocString(inspect.cleandoc(value.__doc__))
    entries = [*sections["Parameters"], *sections["Other Parameters"]]
    documented = re.findall(r"\w+", " ".join(entry.name for entry in entries if entry.desc))
    assert sorted(documented) == sorted(list_parameters(value))
    examples = doctest.DocTestParser().get_examples("\n".join(sections["Examples"]))
    assert examples, "It has no example."
    assert "+SKIP" not in value.__doc__, "Its example must run."


# test_docs.py runs the examples of `fieldwise.distributed`, with the cluster of docs/scale.md.
@pytest.mark.parametrize("name", [name for name in CALLABLES if ".distributed." not in name])
def test_the_example_of_a_public_name_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_docstring_examples(name)


def iter_classes(annotation):
    if inspect.isclass(annotation):
        yield annotation
    for argument in get_args(annotation):
        yield from iter_classes(argument)


def test_every_class_that_a_public_name_returns_is_public():
    functions = [value for value in CALLABLES.values() if not inspect.isclass(value)]
    annotations = [inspect.signature(function).return_annotation for function in functions]
    returned = {cls for annotation in annotations for cls in iter_classes(annotation)}
    own_classes = {cls for cls in returned if cls.__module__.startswith("fieldwise")}
    assert own_classes
    assert own_classes - set(CALLABLES.values()) == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manual_uses_only_public_names(page):
    text = page.read_text()
    code = extract_blocks(text, "python")
    names = re.findall(r"\bfieldwise(?:\.\w+)+", code) + re.findall(r"`(fieldwise(?:\.\w+)+)", text)
    for module, imported in re.findall(r"^from (fieldwise\S*) import (.*)", code, re.M):
        names += [f"{module}.{name}" for name in imported.split(", ")]
    values = {name: pkgutil.resolve_name(name) for name in names}
    public_values = PUBLIC_OBJECTS.values()
    assert [n for n, x in values.items() if callable(x) and x not in public_values] == []
    assert reference.INTERNAL_MEMBERS.isdisjoint(re.findall(r"(?:model|catalogue)_?\.(\w+)", code))


def test_the_site_has_every_page_name_and_command_and_reports_only_the_broken_links(tmp_path):
    """One build checks both the real pages, and that an added page's faults are detected."""
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    for path in ROOT.glob("*.md"):
        shutil.copy(path, tmp_path)
    source, site = tmp_path / "docs", tmp_path / "site"
    (source / "added.md").write_text(
        "# Added\n\n[a](absent.md) [b](data.md#absent-there) [c](#absent-here) [d](data.md)\n"
    )
    warnings = io.StringIO()
    with docutils_namespace():
        Sphinx(source, source, site, tmp_path / "doctrees", "html", None, None, warnings).build()
    lines = warnings.getvalue().splitlines()
    assert [line for line in lines if "added.md" not in line] == []
    assert sorted(re.search("absent[-\\w]*", line)[0] for line in lines) == [
        *("absent", "absent-here", "absent-there")
    ]

    index, api, commands = [(site / f"{n}.html").read_text() for n in ("index", "api", "commands")]
    pages = [path.stem for path in source.glob("*.md") if path.stem != "index"]
    assert [page for page in pages if f'href="{page}.html"' not in index] == []
    assert [name for name in PUBLIC_OBJECTS if f'id="{name}"' not in api] == []
    assert [name for name in COMMANDS if f"fieldwise {name} [OPTIONS]" not in commands] == []
