import collections
import itertools
import os
import signal
import sys

import psutil
import pytest
from hypothesis import HealthCheck, settings

from tests.drivers import FACES, NextStep
from tests.helpers import wait_until, workers_left

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


if sys.platform == "win32":  # These need simulators or programs that only Linux's set-up has.
    collect_ignore_glob = [
        "*/test_sb3.py",
        "*/test_breadth.py",
        "*/test_julia.py",
        "*/test_vector.py",
    ]


def pytest_generate_tests(metafunc):
    """Failures are also tried in the default autoreset mode."""
    test = metafunc.definition
    if "face" in metafunc.fixturenames:
        in_both = test.path.parent.name == "failures" and not test.get_closest_marker("same_step")
        metafunc.parametrize("face", FACES + [NextStep] * in_both, indirect=True)


def pytest_collection_modifyitems(items):
    """On Windows each worker takes seconds to start, so the faces take turns at the tests."""
    if sys.platform == "win32":
        turns = itertools.cycle(FACES)
        faces = collections.defaultdict(turns.__next__)

        def has_turn(item):
            given = dict(getattr(getattr(item, "callspec", None), "params", {}))
            face = given.pop("face", None)
            return face is None or face is faces[item.function, repr(given)]

        items[:] = [x for x in items if not x.get_closest_marker("linux") and has_turn(x)]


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
