PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup train test test-slow lint benchmark

setup: .venv/installed

.venv/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r requirements.txt
	$(BIN)/python -m pip install --quiet --no-deps --editable .
	touch $@

train: setup
	$(BIN)/python -m rlt.train seed=0 curriculum=short_to_long $(ARGS)

test: setup
	$(BIN)/python -m pytest -q $(ARGS)

test-slow: setup
	$(BIN)/python -m pytest -q -m slow $(ARGS)

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: setup
	$(BIN)/python -m pip install --quiet --constraint requirements.txt --editable ".[benchmark]"
	$(BIN)/python -m benchmarks $(ARGS)
