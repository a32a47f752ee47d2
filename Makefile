PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# `make benchmark` saves a run, and `make regressions` fails where the median is this much worse than the last saved.
TOLERANCE ?= 10%

.PHONY: demo test hunt lint benchmark regressions

demo: $(VENV)/has-package
	$(BIN)/python examples/demo.py

test: $(VENV)/has-test
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadfile $(ARGS)

# Random programs until Ctrl-C, or as in ARGS="--start 0 --count 5000".
hunt: $(VENV)/has-test
	$(BIN)/python -m tests.generator.hunt $(ARGS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/has-test
	$(BIN)/pytest benchmarks --capture no --benchmark-autosave $(ARGS)

regressions: $(VENV)/has-test
	$(BIN)/pytest benchmarks --benchmark-compare --benchmark-compare-fail median:$(TOLERANCE) $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-package: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
