VENV ?= .venv
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: demo test test-all test-gpu test-gpu-like lint benchmarks

demo: $(VENV)/.installed
	$(BIN)/instep demo

test: lint
	$(BIN)/pytest -q -n 2

# The guard's and the recorder's tests on CPUs that behave as GPUs do.
test-gpu-like: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n 2 --gpu-like tests/guard tests/record

# It installs nothing, and runs in the Python that has your torch. That needs instep's dependencies, pytest,
# pytest-timeout and hypothesis. Each file has a process of its own, since one that has started CUDA cannot fork ranks.
test-gpu: export PYTHONPATH := $(abspath src)$(if $(PYTHONPATH),:$(PYTHONPATH))
test-gpu:
	$(PYTHON) -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'torch sees no GPU')"
	grep -rlw mark.gpu tests --include='test_*.py' | xargs -n 1 -P 4 $(PYTHON) -m pytest -q --gpu -m gpu
	$(PYTHON) benchmarks/gpu.py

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
