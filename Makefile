PYTHON ?= python3
OLDEST_PYTHON ?= python3.10
NEWEST_PYTHON ?= python3.14
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q
LOCAL := -n 3 --dist worksteal -m "not slow" --ignore tests/test_cluster.py --ignore tests/test_recipes.py
# What needs no simulator.
CORE := -n 3 --dist worksteal -m "not slow and not linux" -k "not HalfCheetah" \
	tests/test_system.py tests/test_api.py tests/test_packing.py tests/memory \
	tests/failures/test_restart.py $(patsubst %,tests/faces/test_%.py,algorithms same_run asyncio compiled control pool \
	rollouts checkpoints copying resuming learn_or_resume)
# Modules are compiled on first use, which is quicker than pip compiling them all.
unexport PYTHONDONTWRITEBYTECODE
# Ray's tests and benchmarks get a network of loopback alone, where the system allows that.
ISOLATE := unshare --net --map-root-user sh -c 'ip link set lo up && exec "$$@"' sh
LOOPBACK = $(if $(or $(CI),$(shell $(ISOLATE) echo yes 2>/dev/null)),$(ISOLATE))

.PHONY: test test-all lint lint-systems docs test-local test-portable test-cluster test-recipes test-system test-windows \
	test-windows-ci test-frozen test-oldest test-newest test-julia bench bench-basket bench-suite soak

.venv/installed: pyproject.toml .ci/constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-compile -c .ci/constraints.txt -e ".[dev]"
	touch $@

# A venv on top of .venv, whose SB3 would start more slowly beside pandas and TensorBoard.
define LAYERED_VENV
$(PYTHON) -m venv --clear $@
$(BIN)/python -c "import site; print(*site.getsitepackages(), '$(CURDIR)', sep='\n')" \
	> "$$($@/bin/python -c 'import site; print(site.getsitepackages()[0])')/base.pth"
endef

.venv/recipes: .venv/installed
	$(LAYERED_VENV)
	$@/bin/python -m pip install -q --no-compile rl-zoo3==2.9.2 tianshou==2.1.0 torchrl==0.15.0 \
		sbx-rl==0.28.0

# The envs come without their dependencies, whose pins would replace .venv's Gymnasium and pygame.
.venv/basket: .venv/installed
	$(LAYERED_VENV)
	$@/bin/python -m pip install -q -c .ci/constraints.txt --only-binary pybullet \
		pandas pybullet "pymunk<7" scikit-image shapely
	$@/bin/python -m pip install -q --no-deps flappy-bird-gymnasium==0.4.0 gym-anytrading==2.0.0 \
		gym-pusht==0.1.8 gymnasium-robotics==1.4.2 highway-env==1.12.2 panda-gym==3.0.7

test: .venv/installed
	$(MAKE) -j2 lint docs
	$(PYTEST) $(LOCAL) --quick

test-all: .venv/installed
	$(MAKE) -j2 lint lint-systems docs test-cluster test-recipes
	$(MAKE) test-local test-portable test-windows-ci

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lint-systems: .venv/installed
	$(BIN)/mypy --platform darwin --cache-dir .mypy_cache/darwin
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32 --follow-imports silent shmvec/_os/windows/*.py

docs: .venv/installed
	PATH="$(BIN):$$PATH" mkdocs build --strict --quiet

test-local: .venv/installed
	$(PYTEST) $(LOCAL)

test-portable: .venv/installed
	SHMVEC_PORTABLE=1 $(PYTEST) -n 3 tests/failures -k "not (Gymnasium or NextStep or MultiAgent or Pool)"

test-cluster: .venv/installed
	$(LOOPBACK) $(PYTEST) tests/test_cluster.py

test-recipes: .venv/recipes
	.venv/recipes/bin/python -m pytest -q tests/test_recipes.py

test-system: .venv/installed
	$(PYTEST) tests/test_system.py

test-windows:
	.ci/wine -m pytest -q -n 2 --dist worksteal tests/test_system.py tests/failures tests/faces

test-windows-ci:
	.ci/wine -m pytest -q -n 2 tests/test_system.py -k "trajectories or crash_is or hang or killed"

# PyInstaller can't follow an editable install.
test-frozen:
	$(PYTHON) -m venv --clear .venv/frozen
	.venv/frozen/bin/pip install -q . pyinstaller pytest pytest-timeout hypothesis
	.venv/frozen/bin/pytest -q tests/test_system.py -k frozen

test-oldest:
	$(OLDEST_PYTHON) -m venv --clear .venv/oldest
	.venv/oldest/bin/pip install -q --no-compile -c .ci/oldest.txt -e ".[system-tests]"
	.venv/oldest/bin/pytest -q $(CORE)

test-newest:
	$(NEWEST_PYTHON) -m venv --clear .venv/newest
	.venv/newest/bin/pip install -q --no-compile -e ".[system-tests]"
	.venv/newest/bin/pytest -q $(CORE)

.julia:
	micromamba create -q -y -p $(CURDIR)/.julia -c conda-forge julia=1.12

test-julia: .venv/installed .julia
	PATH="$$PATH:$(CURDIR)/.julia/bin" $(PYTEST) tests/failures/test_julia.py

bench: .venv/installed
	$(BIN)/python -m shmvec.bench --startup

bench-basket: .venv/basket
	.venv/basket/bin/python -m benchmarks.basket --docs

bench-suite: .venv/installed bench-basket
	-.venv/basket/bin/python -m pip install -q -c .ci/constraints.txt envpool==1.2.5 sbx-rl==0.28.0
	-.venv/basket/bin/python -m pip install -q --no-deps pufferlib==1.0.1 gym==0.26.2 gym-notices
	$(LOOPBACK) .venv/basket/bin/python -m benchmarks.suite --docs
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.learning

soak: .venv/installed
	$(BIN)/python -m benchmarks.soak
	$(BIN)/python -m benchmarks.soak --pool
