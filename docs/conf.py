"""Sphinx settings. `make docs` builds the site into build/docs."""

import sys
from pathlib import Path

from fieldwise import __version__

sys.path.append(str(Path(__file__).parent))  # For the extension `reference`.

project = "fieldwise"
release = __version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "numpydoc", "reference"]

myst_heading_anchors = 4  # Headings to this depth get the anchors that GitHub gives them.
default_role = "literal"  # Single backticks in a docstring are code, as in Markdown.
autodoc_typehints = "none"  # A docstring gives the types, in terms that a user knows.
numpydoc_show_class_members = False  # Autodoc lists them.
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_show_copyright = False
html_copy_source = False
