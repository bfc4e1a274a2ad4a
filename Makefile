# Each target installs what it needs into $(VENV) first. Only Python 3.11+ and make are required.

PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

# Or each process that a test starts would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test bench lint clean

demo: $(VENV)/.has-demo
	$(BIN)/python examples/digits.py

test: $(VENV)/.has-dev
	$(BIN)/python -m pytest --numprocesses auto --dist worksteal $(ARGS)

bench: ARGS ?= --record
bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)

lint: $(VENV)/.has-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

clean:
	rm -rf $(VENV)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra of pyproject.toml. Without bytecode, MLIR takes seconds to import.
$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --compile --editable ".[$*]"
	touch $@
