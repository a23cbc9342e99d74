# Each target installs what it needs into $(VENV), at the versions in constraints.txt.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The list was made on Python 3.11. `CONSTRAINTS=` takes the newest versions instead.
CONSTRAINTS ?= constraints.txt
INSTALL := $(BIN)/python -m pip install --quiet $(if $(CONSTRAINTS),--constraint $(CONSTRAINTS))
PYTEST_ARGS ?=

.PHONY: quickstart test lint parity benchmark

quickstart: $(VENV)/.has-base
	$(BIN)/jaxrl-llm train quickstart

test: $(VENV)/.has-test
	$(BIN)/python -m pytest -n 2 $(PYTEST_ARGS)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Adds torch and TRL, after which `make test` includes the parity tests.
parity: $(VENV)/.has-parity

benchmark: $(VENV)/.has-parity
	$(BIN)/python benchmarks/step.py $(GSM8K)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: set PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	$(INSTALL) --editable ".$(if $(filter base,$*),,[$*])"
	@touch $@
