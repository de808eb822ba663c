import os

import psutil
import pytest
from hypothesis import HealthCheck, settings

from tests.drivers import FACES
from tests.helpers import wait_until, workers_left

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def no_worker_outlives_its_test():
    yield
    assert wait_until(lambda: not workers_left(psutil.Process()), 1)


@pytest.fixture(params=FACES)
def face(request):
    made = []

    def make(fns, **options):
        made.append(request.param(fns, **options))
        return made[-1]

    yield make
    for driver in made:
        driver.env.close()
