VENV ?= .venv
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
export PATH := $(abspath $(BIN)):$(PATH)
PYTEST := $(BIN)/pytest -q -n 2 --dist worksteal

.PHONY: demo quick test test-ci corpus corpus-renamed test-all test-gpu test-gpu-like lint benchmarks

demo: $(VENV)/.installed
	$(BIN)/instep demo

# The tests that start no process. Only their files are collected, since importing the others takes seconds.
quick: $(VENV)/.installed-dev
	$(BIN)/pytest -q --hypothesis-profile quick -m "quick and not slow" $$(grep -rlw mark.quick tests --include='test_*.py')

test: lint
	$(PYTEST)

# The slow tests that CI runs too.
test-ci: $(VENV)/.installed-dev
	$(PYTEST) -m "slow and ci"

corpus: $(VENV)/.installed-dev
	$(PYTEST) -m slow tests/test_corpus.py::test_as_written

corpus-renamed: $(VENV)/.installed-dev
	$(PYTEST) -m slow tests/test_corpus.py::test_renamed

# The tests of the guard, the recorder and Exact on CPUs that behave as GPUs do. GPU_LIKE_ALWAYS ran so in `make test`.
GPU_LIKE_ALWAYS := tests/guard/test_streams.py tests/guard/test_gpu_like_mode.py
test-gpu-like: $(VENV)/.installed-dev
	$(PYTEST) --gpu-like -m "not quick and (not slow or gpu_like)" tests/guard tests/record \
		$(addprefix --ignore ,$(GPU_LIKE_ALWAYS))
	$(PYTEST) --gpu-like -m "gpu_like and not slow" tests/exact

# It installs nothing, and runs in the Python that has your torch. That needs instep's dependencies, pytest,
# pytest-timeout and hypothesis. Each file has a process of its own, since one that has started CUDA cannot fork ranks.
test-gpu: export PYTHONPATH := $(abspath src)$(if $(PYTHONPATH),:$(PYTHONPATH))
test-gpu:
	$(PYTHON) -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'torch sees no GPU')"
	grep -rlw mark.gpu tests --include='test_*.py' | xargs -n 1 -P 4 $(PYTHON) -m pytest -q --gpu -m gpu
	$(PYTHON) benchmarks/gpu.py

test-all: lint
	$(PYTEST) -m ""

benchmarks: $(VENV)/.installed-dev
	set -e; for name in guard cluster check scaling interfaces exact trainers record large_models architectures; do $(BIN)/python benchmarks/$$name.py; done

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q "$(TORCH)" -e .
	$(BIN)/python -m compileall -q src
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
