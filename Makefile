PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup run lint pytest test bench chaos two-nodes test-long gpu-check

# uv takes seconds where pip takes minutes. It does not read pip's settings, so it is told of a folder of wheels.
INSTALL = $(BIN)/uv pip install --quiet --python $(BIN)/python -c constraints.txt \
	$(addprefix --find-links=,$(PIP_FIND_LINKS))
# uv compiles no bytecode, so the first import must.
unexport PYTHONDONTWRITEBYTECODE

setup: .venv/installed

# A failed attempt can leave an environment that has no pip, or whose Python is too old.
.venv/runnable: pyproject.toml constraints.txt
	$(BIN)/python -c 'import pip, sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || $(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt uv
	$(INSTALL) -e .
	touch $@

.venv/installed: .venv/runnable
	$(INSTALL) -r pyproject.toml --extra dev
	touch $@

run: .venv/runnable
	$(BIN)/python -m pipeline.run dataset=mt-bench $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint pytest

# Three processes keep two cores busy, since many tests wait for a server or a time-out.
# In the files' own order: by default those with few tests go last, and they are the longest.
pytest: setup
	$(BIN)/python -m pytest -m "not long" --numprocesses 3 --dist loadfile --no-loadscope-reorder --durations 15

bench: setup
	$(BIN)/python -m benchmarks.throughput $(ARGS)

chaos: setup
	$(BIN)/python -m pytest -s tests/long/chaos.py

two-nodes: setup
	$(BIN)/python -m pytest -s tests/long/two_nodes.py

# Real checkpoints, real shapes and servers: too slow for every change. So are the tests elsewhere that are marked `long`.
LONG_TESTS := $(filter-out %/chaos.py %/two_nodes.py,$(wildcard tests/long/*.py))
test-long: setup
	$(BIN)/python -m pytest $(LONG_TESTS)
	$(BIN)/python -m pytest -m long

# No set-up: a bare GPU host has no network.
gpu-check:
	PYTHONPATH=$(CURDIR):$(CURDIR)/kernels $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu.check $(ARGS)
