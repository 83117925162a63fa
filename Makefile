VENV := .venv
BIN := $(VENV)/bin
REQUIREMENTS := requirements.txt
DEFAULT_PYTHON := python3
# The oldest libraries have no wheels for the newest Pythons.
OLDEST := VENV=.venv-oldest REQUIREMENTS=.venv-oldest/oldest.txt DEFAULT_PYTHON=python3.11
# One test on each core is quicker than one test on several. `ARGS=--numprocesses=0` runs them in one process.
PYTEST = OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q --numprocesses=logical --maxprocesses=4 --dist=worksteal

.PHONY: setup venv train test test-slow setup-oldest test-oldest lint benchmark reproduce always
.DELETE_ON_ERROR:
# Without its mark, an interrupted environment would look like the user's own.
.PRECIOUS: $(VENV)/made-by-make

setup: $(VENV)/installed

venv: $(VENV)/made-by-make

# Unless PYTHON is given, an environment keeps the Python that it has. The mark is touched only by a rebuild.
$(VENV)/made-by-make: always
	@sh tools/venv.sh $(VENV) $(or $(PYTHON),$(wildcard $(BIN)/python),$(DEFAULT_PYTHON))

$(VENV)/installed: $(VENV)/made-by-make $(REQUIREMENTS) pyproject.toml
	$(BIN)/python -m pip install --quiet -r $(REQUIREMENTS)
	$(BIN)/python -m pip install --quiet --no-deps --editable .
	touch $@

$(VENV)/oldest.txt: $(VENV)/made-by-make pyproject.toml requirements.txt tools/oldest.py
	$(BIN)/python tools/oldest.py > $@

train: setup
	$(BIN)/python -m rlt.train seed=0 curriculum=short_to_long $(ARGS)

# The trace and the GSM lens also need GSM8K's test problems: make reproduce ARGS="data=test.txt".
reproduce: setup
	$(BIN)/python -m coconut_eval experiment=reproduce checkpoint=gsm $(ARGS)

test: setup
	$(PYTEST) $(ARGS)

test-slow: setup
	$(PYTEST) -m slow $(ARGS)

setup-oldest:
	$(MAKE) setup $(OLDEST)

test-oldest:
	$(MAKE) test $(OLDEST)

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# The peers get an environment of their own, in which they may choose the version of any library but torch.
benchmark:
	$(MAKE) venv VENV=.venv-benchmark
	.venv-benchmark/bin/python -m pip install --quiet $(shell grep '^torch==' requirements.txt) --editable ".[benchmark]"
	.venv-benchmark/bin/python -m benchmarks $(ARGS)
