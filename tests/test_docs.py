"""Run the examples of the README and the manual. test_reference.py checks their links."""

import re

import pytest
from doc_examples import PAGES, ROOT, run_docstring_examples, run_page

from fieldwise import distributed

RAY_PAGE = ROOT / "docs" / "scale.md"


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if "```python" in page.read_text() and page != RAY_PAGE],
    ids=lambda page: page.name,
)
def test_the_examples_of_a_page_give_the_results_that_it_states(page, cli):
    run_page(page, cli)


def test_the_examples_that_need_ray_run_on_one_cluster(cli):
    with distributed.connect(cpus=2):
        run_page(RAY_PAGE, cli)
        for name in distributed.__all__:
            run_docstring_examples(f"fieldwise.distributed.{name}")


def test_every_source_file_that_the_architecture_page_names_exists():
    text = (ROOT / "docs" / "architecture.md").read_text()
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", text)
    roots = ROOT, ROOT / "src" / "fieldwise"
    assert len(paths) > 20
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []
