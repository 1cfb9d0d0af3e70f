# `make lab` and `make test` need only Python 3.11 or later. PYTHON=/path/to/python picks one.
BIN := .venv/bin
ON_HOST_GPU := tests/adoption tests/supervisor tests/engine tests/profiler tests/doctor tests/recipes tests/test_lora.py

.PHONY: lab test test-plain test-host-gpu lint format

lab: .venv/installed-examples  ## Open the quickstart notebook
	$(BIN)/workbench lab notebooks

# One BLAS thread for each of the two workers. Tests of one file share a worker and its fixtures.
PYTEST := -m pytest -n 2 --dist loadfile --no-loadscope-reorder -ra
test test-plain test-host-gpu: export OPENBLAS_NUM_THREADS = 1
# The tests start hundreds of processes, and each would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

test: HOST_GPU_ARGS = --devices-only
test: test-plain test-host-gpu  ## Run every test, and those about devices on the host-computed GPU too

test-plain: .venv/installed-dev  ## With this machine's own devices; ARGS goes to pytest
	$(BIN)/python $(PYTEST) $(ARGS)

test-host-gpu: .venv/installed-dev  ## With the host-computed GPU, or say why there is none
	$(BIN)/python -m tests.hostgpu $(PYTEST) -o testpaths="$(ON_HOST_GPU)" $(HOST_GPU_ARGS) $(ARGS)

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
