import os
import re
import signal
import sys

import cloudpickle
import psutil
import pytest
from hypothesis import HealthCheck, settings

from tests.drivers import FACES, NextStep
from tests.helpers import wait_until, workers_left

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")


if sys.platform == "win32":  # These need simulators or programs that only Linux's set-up has.
    collect_ignore_glob = [
        "*/test_sb3.py",
        "*/test_breadth.py",
        "*/test_forks.py",
        "*/test_julia.py",
        "*/test_vector.py",
    ]


def pytest_addoption(parser):
    parser.addoption(
        "--quick",
        action="store_true",
        help="leave out long tests and further cases, and try fewer examples",
    )


def pytest_configure(config):
    settings.register_profile(
        "seeded",
        max_examples=20 if config.getoption("quick") else 100,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


def pytest_itemcollected(item):
    """Envs of a test module that imports SB3 travel by value, so workers need no torch."""
    if re.search("^(from stable_baselines3|import torch)", item.path.read_text(), re.MULTILINE):
        cloudpickle.register_pickle_by_value(item.module)


def pytest_generate_tests(metafunc):
    """Failures are also tried in the default autoreset mode."""
    test = metafunc.definition
    if "face" in metafunc.fixturenames:
        in_both = test.path.parent.name == "failures" and not test.get_closest_marker("same_step")
        metafunc.parametrize("face", FACES + [NextStep] * in_both, indirect=True)


def pytest_collection_modifyitems(config, items):
    if sys.platform == "win32":
        items[:] = [item for item in items if not item.get_closest_marker("linux")]
    if config.getoption("quick"):
        items[:] = quick_ones(items)


def quick_ones(items):
    """Yield the first case of each test that isn't marked `long`."""
    seen = set()
    for item in items:
        test = item.nodeid.partition("[")[0]
        if not (item.get_closest_marker("long") or test in seen):
            yield item
        seen.add(test)


@pytest.fixture(autouse=True)
def torch_has_one_thread():
    """Tests run side by side, where threads that spin for each other take many times as long."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def signal_handlers_are_restored():
    numbers = [x for x in signal.Signals if x.name.startswith(("SIGINT", "SIGTERM", "SIGUSR"))]
    before = {number: signal.getsignal(number) for number in numbers}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.fixture(autouse=True)
def no_worker_outlives_its_test():
    yield
    assert wait_until(lambda: not workers_left(psutil.Process()), 1)


@pytest.fixture
def face(request):
    made = []

    def make(fns, **options):
        made.append(request.param(fns, **options))
        return made[-1]

    yield make
    for driver in made:
        driver.env.close()
