# `make lab` and `make test` need only Python 3.11 or later. PYTHON=/path/to/python picks one.
BIN := .venv/bin

.PHONY: lab test lint format

lab: .venv/installed-examples  ## Open the quickstart notebook
	$(BIN)/workbench lab notebooks

# One BLAS thread for each of the two workers. Tests of one file share a worker and its fixtures.
test: .venv/installed-dev  ## Run the tests; ARGS goes to pytest
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile -ra $(ARGS)

lint: .venv/installed-dev  ## Check style, types, the direction of imports and private names
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python scripts/check_private.py

format: .venv/installed-dev  ## Fix what ruff can fix
	$(BIN)/ruff check --fix
	$(BIN)/ruff format

.PRECIOUS: .venv/installed-%
.venv/installed-%: pyproject.toml
	@sh scripts/install.sh $*
	@touch $@
