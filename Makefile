# Each target sets up what it needs in .venv. To use an environment of your own instead, name its
# interpreter: make test PY=python
PYTHON ?= python3
DEVICE ?= cuda
PY ?= .venv/bin/python
SETUP := $(if $(filter .venv/bin/python,$(PY)),.venv/.installed)

# A rented card often has no network, so gpu-check takes PYTHON as it is if nothing is missing.
NEEDED := torch torchvision transformers ortools pulp networkx numpy scipy numba sympy matplotlib pytest
HAS_ALL := import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, sys.argv[1:])))
ifneq ($(and $(SETUP),$(filter gpu-check,$(MAKECMDGOALS))),)
READY_PY := $(shell for each in $(PY) $(PYTHON); do \
	$$each -c '$(HAS_ALL)' $(NEEDED) 2>/dev/null && echo $$each && break; done)
endif

# The tests run in WORKERS processes, each with one thread so that none waits for a core.
WORKERS ?= 2
test test-slow test-frameworks: export OMP_NUM_THREADS = 1
PYTEST = $(PY) -m pytest -q --numprocesses $(WORKERS) --dist worksteal
CUDA_TESTS = $(PY) -m tests.cuda_stub.suite --workers $(WORKERS)

.PHONY: demo figures test test-slow test-frameworks lint gpu-check

demo: $(SETUP)
	$(PY) -m experiments.demo

figures: $(SETUP)
	$(PY) -m experiments.publish $(if $(GRAPHS),--graphs $(GRAPHS))

test: $(SETUP)
	$(PYTEST) -m "not cuda and not slow"
	$(CUDA_TESTS) -m "not slow"

test-slow: $(SETUP)
	$(PYTEST) -m "not cuda and slow"
	$(CUDA_TESTS) -m slow

test-frameworks: $(if $(SETUP),.venv/.frameworks)
	$(PYTEST) tests/frameworks

lint: $(SETUP)
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy

gpu-check: $(if $(READY_PY),,$(SETUP))
	$(or $(READY_PY),$(PY)) -m experiments.gpu_check --device $(DEVICE)

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --editable '.[dev]'
	touch $@

.venv/.frameworks: .venv/.installed
	.venv/bin/python -m pip install --quiet --editable '.[frameworks]'
	touch $@
