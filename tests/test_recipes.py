"""Each recipe runs. `make test-recipes` installs the libraries that they are for."""

import functools
import os
import re
import shutil
import signal
import subprocess
import sys

import gymnasium
import numpy as np
import pytest

import shmvec
from tests.helpers import ROOT, assert_same, run_python, script, wait_until

RECIPES = (ROOT / "docs/recipes.md").read_text().split("\n## ")[1:]
RECIPES += (ROOT / "docs/guide.md").read_text().split("\n## ")[-1:]  # That is for SLURM.


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda text: text.partition("\n")[0])
def test_a_recipe_runs(recipe, tmp_path):
    language, code = re.search(r"(?s)```(\w+)\n(.*?)```", recipe).groups()
    if language == "python":
        result = run_python(script(tmp_path, code), cwd=tmp_path, env={"OMP_NUM_THREADS": "1"})
        assert result.returncode == 0, result.stderr
        return
    # In place of SLURM: srun runs its command, and the job is sent its warning.
    shutil.copy(ROOT / "docs/examples/job.py", tmp_path)
    stand_ins = f'srun() {{ shift; "{sys.executable}" "$@" & echo $!; wait $!; }}; '
    stand_ins += 'scontrol() { echo "$@"; }'
    command = ["bash", "-c", f"{stand_ins}; SLURM_JOB_ID=7\n{code}"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as job:
        pid = job.stdout.readline()
        assert wait_until((tmp_path / "run.zip").exists, 120)
        os.kill(int(pid), signal.SIGTERM)
        assert job.stdout.read().endswith("requeue 7\n")


class Walk(gymnasium.Env):
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, length, nested):
        box = gymnasium.spaces.Box(0, 99, (2,))
        self.observation_space = gymnasium.spaces.Dict(place=box) if nested else box
        self.length, self.nested, self.episode = length, nested, 0

    def observe(self):
        place = np.array([self.episode, self.time], np.float32)
        return {"place": place} if self.nested else place

    def reset(self, *, seed=None, options=None):
        self.episode, self.time = self.episode + 1, 0
        return self.observe(), {"time": 0}

    def step(self, action):
        self.time += 1
        return self.observe(), 1.0, self.time == self.length, False, {"time": self.time}


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_tianshou_collects_what_it_would_from_its_own_vector_env(mode, nested):
    from tianshou.algorithm.algorithm_base import Policy
    from tianshou.data import Batch, Collector, VectorReplayBuffer
    from tianshou.env import DummyVectorEnv

    class Still(Policy):
        def forward(self, batch, state=None, **_):
            return Batch(act=np.zeros(len(batch.obs), int))

    def collect(env):
        buffer = VectorReplayBuffer(300, 3)
        collector = Collector(Still(action_space=Walk.action_space), env, buffer)
        collector.collect(n_step=30, reset_before_collect=True)
        collector.collect(n_episode=5)
        env.close()
        data = buffer.sample(0)[0]
        obs = [x.place if nested else x for x in (data.obs, data.obs_next)]
        return [*obs, data.rew, data.terminated, data.info.time, data.info.env_id]

    fns = [functools.partial(Walk, length, nested) for length in (2, 3, 4)]
    pool = shmvec.ShmEnvPool(fns, autoreset_mode=mode, workers=0)
    assert_same(collect(pool), collect(DummyVectorEnv(fns)))
