import functools
import json
import zipfile
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env

import shmvec
from shmvec._formats.replay import Replay
from tests import envs
from tests.envs import counters
from tests.helpers import ROOT, run_python, script


def replay(*arguments, **keywords):
    return run_python("-m", "shmvec.replay", *arguments, **keywords)


def fail(fns, folder, actions=lambda env: env.action_space.sample(), **options):
    with shmvec.ShmVectorEnv(fns, failure_dir=folder, **options) as env:
        env.reset()
        with pytest.raises((KeyError, shmvec.ShmVecError)) as caught:
            while True:
                env.step(actions(env))
    return (caught.value.__cause__ or caught.value).replay_file


def test_every_face_leaves_a_report_and_a_file_that_reproduces(face, tmp_path):
    driver = face(
        counters(fault=envs.raise_key_error, at=3), failure_dir=tmp_path, on_failure="restart"
    )
    driver.reset(), driver.step(), driver.step(), driver.step()
    [report], [file] = tmp_path.glob("*.txt"), tmp_path.glob("*.replay")
    assert "env 2 raised in step()" in report.read_text() and str(file) in report.read_text()
    result = replay(file)
    assert result.returncode == 1 and "no such sensor" in result.stderr
    assert "raised at step 3" in result.stdout and "same way" not in result.stdout


@pytest.mark.long
@pytest.mark.linux
def test_a_crash_in_a_late_unseeded_episode_is_reproduced(tmp_path):
    class Brittle(gymnasium.Wrapper):
        def step(self, action):
            result = self.env.step(action)
            if result[0][0] > 0.3 and np.random.random() < 0.1:
                envs.segfault()
            return result

    result = replay(fail([lambda: Brittle(gymnasium.make("CartPole-v1"))] * 2, tmp_path))
    assert (
        result.returncode == -11
        and "in segfault" in result.stderr
        and "same way" not in result.stdout
    )


@pytest.mark.linux
def test_pdb_stops_in_the_env(tmp_path):
    file = fail(counters(fault=envs.raise_key_error), tmp_path)
    assert (
        "env 2 at step 0"
        in replay(
            file, "--pdb", input="up\np f'env {self.index} at step {self._obs[1]:.0f}'\nq\n"
        ).stdout
    )


@pytest.mark.long
def test_an_env_that_differs_the_second_time_is_said_to(tmp_path):
    file = fail([functools.partial(envs.Unseedable, fault=envs.raise_key_error, at=3)], tmp_path)
    assert "did not behave the same way twice: the result of step 1" in replay(file).stdout
    file = fail(counters(fault=envs.sigkill, once=tmp_path / "once"), tmp_path)
    assert "did not happen again" in replay(file).stdout


def test_the_file_is_bounded(tmp_path):
    def factory():
        env = envs.Scripted(action_space=gymnasium.spaces.Box(-1, 1, (250_000,)))
        countdown = iter(range(40))
        env.script = lambda: {} if next(countdown, None) is not None else envs.raise_key_error()
        return env

    file = fail([factory], tmp_path)
    assert Path(file).stat().st_size < 17 << 20 and "only its start" in replay(file).stdout


@pytest.mark.long
def test_a_replay_leaves_the_runs_monitor_file_alone(tmp_path):
    factory = functools.partial(envs.Counter, fault=envs.raise_key_error, at=8)
    options = {"vec_env_cls": shmvec.ShmVecEnv, "vec_env_kwargs": {"failure_dir": tmp_path}}
    with (
        make_vec_env(factory, monitor_dir=str(tmp_path), **options) as env,
        pytest.raises(KeyError),
    ):
        env.reset()
        while True:
            env.step([0])
    before = (tmp_path / "0.monitor.csv").read_text()
    assert "did not happen again in 3 steps" in replay(*tmp_path.glob("*.replay")).stdout
    assert (tmp_path / "0.monitor.csv").read_text() == before and before.count("\n") == 3


@pytest.mark.long
def test_a_file_that_cannot_be_used_gets_one_line(tmp_path):
    whole = Path(fail(counters(fault=envs.raise_key_error), tmp_path)).read_bytes()
    (tmp_path / "cut").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "foreign").write_text("hello")
    with zipfile.ZipFile(tmp_path / "newer", "w") as archive:
        archive.writestr("replay.json", json.dumps({"format": "shmvec-replay", "version": 99}))
    for name, text in {
        "cut": "cut off",
        "foreign": "not a shmvec",
        "newer": "99",
        "none": "No such",
    }.items():
        result = replay(tmp_path / name)
        assert result.returncode == 2 and text in result.stderr and result.stderr.count("\n") == 1


@pytest.mark.linux
def test_a_stored_version_1_file_still_replays():
    result = replay(ROOT / "tests/data/replay-v1/cartpole.replay")
    assert "AssertionError" in result.stderr and "raised at step 4" in result.stdout
    assert "same way" not in result.stdout


STORED = sorted(
    set(ROOT.glob("tests/data/replay-v*/*")) - {ROOT / "tests/data/replay-v1/cartpole.replay"}
)


@pytest.mark.linux
@pytest.mark.parametrize("file", STORED, ids=lambda file: f"{file.parent.name}-{file.stem}")
def test_a_stored_file_of_every_version_and_face_still_replays(file):
    result, name = replay(file), file.stem
    assert ("IndexError" if name == "compiled" else "no such sensor") in result.stderr
    assert "raised at step 3" in result.stdout
    assert "same way" not in result.stdout and "call raised" not in result.stdout


class Fragile(envs.Counter):
    def step(self, action):
        assert self._obs[1] < 3 or self.gain != 3
        return super().step(action)


@pytest.mark.long
def test_a_set_attr_is_replayed_where_it_happened(face, tmp_path):
    driver = face([Fragile], failure_dir=tmp_path)
    driver.set_attr("gain", 2), driver.reset(), driver.step()
    driver.set_attr("gain", 3)
    with pytest.raises(AssertionError):
        while True:
            driver.step()
    output = replay(*tmp_path.glob("*.replay")).stdout
    assert "raised at step 4" in output and "same way" not in output


@pytest.mark.linux
def test_any_damage_is_an_error_of_one_line_or_changes_nothing(tmp_path):
    whole = (ROOT / "tests/data/replay-v2/vector.replay").read_bytes()
    path, refused = tmp_path / "damaged", 0
    path.write_bytes(whole)
    expected = Replay.load(path)
    for at in [*range(80), *range(80, len(whole) - 300, 97), *range(len(whole) - 300, len(whole))]:
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :])
        try:
            assert Replay.load(path) == expected
        except shmvec.ShmVecError as error:
            refused += "\n" not in str(error)
    assert refused > 100


@pytest.mark.long
@pytest.mark.linux
def test_a_file_that_cannot_be_written_whole_leaves_no_part(tmp_path):
    code = """
        import os, resource, shmvec
        from tests import envs
        env = shmvec.ShmVectorEnv(envs.counters(fault=envs.raise_key_error), failure_dir="out")
        env.reset()
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
        try:
            env.step([0] * 4)
        except KeyError:
            print(*(name.rpartition(".")[2] for name in os.listdir("out")))
    """
    result = run_python(script(tmp_path, code), cwd=tmp_path)
    assert result.stdout == "txt\n", result.stderr
