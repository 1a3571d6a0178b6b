# Each target sets up what it needs in .venv. To use an environment of your own instead, name its
# interpreter: make test PY=python
PYTHON ?= python3
DEVICE ?= cuda
PY ?= .venv/bin/python
SETUP := $(if $(filter .venv/bin/python,$(PY)),.venv/.installed)

.PHONY: demo test lint gpu-check

demo: $(SETUP)
	$(PY) -m experiments.demo

test: $(SETUP)
	$(PY) -m pytest -q

lint: $(SETUP)
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy

gpu-check: $(SETUP)
	$(PY) -m experiments.gpu_check --device $(DEVICE)

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --editable '.[dev]'
	touch $@
