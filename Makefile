PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := $(BIN)/python -m pip install --quiet --no-compile
UV_INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
TORCH_REQUIREMENT := $(shell grep -o 'torch==[0-9.]*' pyproject.toml)
# Python then caches the bytecode of the modules in use, which is quicker than compiling all.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test pytest lint check-style typecheck compile-kernels docs fuzz

demo: .venv/.installed
	$(BIN)/fieldwise demo

# The steps overlap: kernels compile during the install, and mypy runs when the tests leave a core
# idle.
test:
	$(MAKE) --no-print-directory --jobs 4 pytest typecheck

# Three workers keep two cores busy, as many tests wait for subprocesses.
pytest: check-style compile-kernels
	$(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder

lint: check-style typecheck

check-style: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports

typecheck: .venv/.installed-dev
	nice -n 19 $(BIN)/mypy

# A failure is ignored here, because a test reports it.
compile-kernels: .venv/.installed-core
	-$(BIN)/fieldwise compile

docs: .venv/.installed-dev
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning docs build/docs
	@echo Open build/docs/index.html

fuzz: .venv/.installed-dev
	$(BIN)/python tests/fuzzing.py 100000

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(PIP_INSTALL) --editable .
	touch $@

# uv installs several times faster than pip, but ignores pip's configuration. pip installs PyTorch,
# so that this configuration selects its build (CPU or CUDA), which uv then keeps.
.venv/.installed-core: pyproject.toml | $(BIN)/python
	$(PIP_INSTALL) uv
	$(UV_INSTALL) --editable .
	touch $@

.venv/.installed-dev: .venv/.installed-core
	$(PIP_INSTALL) --no-deps '$(TORCH_REQUIREMENT)'
	$(UV_INSTALL) --requirements pyproject.toml --extra dev
	touch $@
