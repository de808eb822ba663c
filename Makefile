PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q
# Modules are compiled on first use, which is quicker than pip compiling them all.
unexport PYTHONDONTWRITEBYTECODE
# Ray's tests and benchmarks get a network of loopback alone, where the system allows that.
ISOLATE := unshare --net --map-root-user sh -c 'ip link set lo up && exec "$$@"' sh
LOOPBACK = $(if $(or $(CI),$(shell $(ISOLATE) echo yes 2>/dev/null)),$(ISOLATE))

.PHONY: test lint test-local test-portable test-cluster test-julia bench bench-suite soak

.venv/installed: pyproject.toml .ci/constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-compile -c .ci/constraints.txt -e ".[dev]"
	touch $@

test: .venv/installed
	$(MAKE) -j2 lint test-cluster
	$(MAKE) test-local test-portable

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-local: .venv/installed
	$(PYTEST) -n 3 --dist worksteal --ignore tests/test_cluster.py

test-portable: .venv/installed
	SHMVEC_PORTABLE=1 $(PYTEST) -n 3 tests/failures

test-cluster: .venv/installed
	$(LOOPBACK) $(PYTEST) tests/test_cluster.py

.julia:
	micromamba create -q -y -p $(CURDIR)/.julia -c conda-forge julia=1.12

test-julia: .venv/installed .julia
	PATH="$$PATH:$(CURDIR)/.julia/bin" $(PYTEST) tests/failures/test_julia.py

bench: .venv/installed
	$(BIN)/python -m shmvec.bench --startup

bench-suite: .venv/installed
	-$(BIN)/pip install -q -c .ci/constraints.txt envpool==1.2.5
	-$(BIN)/pip install -q --no-deps pufferlib==1.0.1 gym==0.26.2 gym-notices
	$(LOOPBACK) $(BIN)/python -m benchmarks.suite --docs
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.learning

soak: .venv/installed
	$(BIN)/python -m benchmarks.soak
	$(BIN)/python -m benchmarks.soak --pool
