# Each target first installs what it needs into .venv, at the versions in $(LOCK).

PYTHON ?= python3
BIN := .venv/bin
LOCK := .ci/constraints.txt
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python .venv --constraints $(LOCK)
LLAMA_ARGS := -DLLAVA_BUILD=OFF '-DCMAKE_PROJECT_llama.cpp_INCLUDE=$(CURDIR)/.ci/llama-only.cmake'

.PHONY: install demo test lint typecheck pytest lock

install: .venv/product

demo: .venv/product
	$(BIN)/lifemem demo

test: lint typecheck pytest

lint: .venv/development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports

typecheck: .venv/development
	$(BIN)/mypy --package lifemem_local

# To skip the tests that download models: make pytest ARGS='-m "not download"'
pytest: .venv/development
	$(BIN)/pytest $(ARGS)

lock: .venv/base
	$(BIN)/uv pip compile --quiet --upgrade --python .venv --no-header --no-annotate \
		--all-extras --group dev pyproject.toml --output-file $(LOCK)

# On Linux, PyPI's torch is a CUDA build of several gigabytes, so PyTorch's CPU build is tried first.
.venv/base:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 15) or sys.exit("lifemem needs Python 3.15 or \
	later, and " + sys.executable + " is " + sys.version.split()[0] + ". Run make PYTHON=python3.15.")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
ifeq ($(shell uname -s),Linux)
	UV_HTTP_RETRIES=0 $(INSTALL) --torch-backend cpu torch 2>/dev/null \
		|| echo "PyTorch's index is unreachable, so torch will come from PyPI."
endif
	touch $@

.venv/product: .venv/base pyproject.toml $(LOCK)
	@echo "Installing. The first time, compiling llama.cpp takes several minutes."
	CMAKE_ARGS="$(LLAMA_ARGS) $$CMAKE_ARGS" $(INSTALL) --editable ".[apple,serve]"
	touch $@

.venv/development: .venv/product
	$(INSTALL) --all-extras --requirements pyproject.toml --group dev
	touch $@
