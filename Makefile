PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
RUNNABLE := $(VENV)/runnable
READY := $(VENV)/installed
INSTALL := $(BIN)/pip install --constraint constraints.txt --editable

.PHONY: quickstart install test test-slow lint reference

quickstart: $(RUNNABLE)
	$(BIN)/arena run quickstart

install: $(READY)

test: $(READY)
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

test-slow: $(READY)
	$(BIN)/pytest -n 2 --dist worksteal -m slow

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy benchmarks examples/perceptual.py examples/arena-quantize/arena_quantize.py
	$(BIN)/lint-imports

reference: $(READY)
	$(BIN)/arena list --markdown > docs/reference.md

$(READY): $(RUNNABLE)
	$(INSTALL) '.[dev]'
	touch $@

$(RUNNABLE): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) .
	touch $@
