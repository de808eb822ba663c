"""What keeps the package free to change: private names stay out of files, and in one place."""

import ast
import pathlib
import re
import zipfile

import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import shmvec
from shmvec import compiled, sb3
from tests.stored_trainings import Notes

PACKAGE = pathlib.Path(shmvec.__file__).parent
PRIVATE_MODULE = re.compile(rb"shmvec[\w.]*\._\w+")


def private_modules_in(archive):
    with zipfile.ZipFile(archive) as file:
        entries = [file.read(name) for name in file.namelist() if name != "replay.json"]
    return {name for entry in entries for name in PRIVATE_MODULE.findall(entry)}


def test_a_checkpoint_and_a_replay_name_no_private_module(tmp_path):
    with shmvec.make_vec("CartPole-v1", 2, failure_dir=tmp_path) as env:
        env.reset(options={"low": -0.01, "high": 0.01})
        env.set_attr("gravity", 5.0)
        state = env.state_dict()
        assert not PRIVATE_MODULE.findall(state["payload"])
        env.load_state_dict(state)
        with pytest.raises(AssertionError):
            env.step(np.array([0, 7]))
    [replay] = tmp_path.glob("*.replay")
    assert not private_modules_in(replay)


def test_a_replay_of_built_in_lanes_names_no_private_module(tmp_path):
    with compiled.make_vec("Pendulum-v1", 2, workers=1, failure_dir=tmp_path, g=3.0) as env:
        env.reset()
        env._lanes.processes[0].kill()
        with pytest.raises(shmvec.WorkerDiedError):
            env.step(np.zeros((2, 1)))
    [replay] = tmp_path.glob("*.replay")
    assert not private_modules_in(replay)


def test_the_file_of_a_training_names_no_private_module(tmp_path):
    env = VecNormalize(make_vec_env("CartPole-v1", 2, vec_env_cls=shmvec.ShmVecEnv))
    model = sb3.PPO("MlpPolicy", env, n_steps=16, batch_size=16, overlap=True)
    assert not sb3.learn_or_resume(model, 256, tmp_path / "run", callback=Notes([], cut_at=40))
    env.close()
    assert not private_modules_in(tmp_path / "run")


@pytest.mark.parametrize(
    ("library", "names"),
    [
        ("gymnasium", "_np_random _np_random_seed _find_spec _video_name _viewers _cached_spec"),
        ("torch", "_backward_hooks _parameters _buffers _VariableFunctions"),
        ("cloudpickle", "_class_setstate _make_function _get_or_create_tracker_id"),
        ("monitor", "results_writer t_start allow_early_resets"),
    ],
)
def test_a_librarys_private_names_are_in_its_own_file(library, names):
    def uses(path):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Constant):
                yield node.value
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
                yield node.attr

    users = [x for x in PACKAGE.rglob("*.py") if not set(names.split()).isdisjoint(uses(x))]
    assert users == [PACKAGE / "_foreign" / f"{library}.py"]
