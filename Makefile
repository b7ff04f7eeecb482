VENV ?= .venv
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: demo test test-all lint benchmarks

demo: $(VENV)/.installed
	$(BIN)/instep demo

test: lint
	$(BIN)/pytest -q -n 2

test-all: lint
	$(BIN)/pytest -q -n 2 -m ""

benchmarks: $(VENV)/.installed-dev
	set -e; for name in guard cluster check scaling exact record; do $(BIN)/python benchmarks/$$name.py; done

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q "$(TORCH)" -e .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
