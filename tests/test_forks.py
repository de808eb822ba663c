"""A copy of the trainer neither hangs on what it has inherited, nor harms the trainer with it."""

import ctypes.util
import fcntl
import socket
import subprocess

import pytest

import shmvec
from tests import envs
from tests.helpers import run_python, script, threads_that_log

pytestmark = pytest.mark.linux


def test_workers_hold_no_pipe_port_or_lock_of_the_trainers(tmp_path):
    server = socket.create_server(("127.0.0.1", 0))
    address = server.getsockname()
    reader = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    with open(tmp_path / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        env = shmvec.make_vec("CartPole-v1", 2)
    with env, reader, open(tmp_path / "lock") as again:
        assert "copies" in env.report().origin
        server.close(), reader.stdin.close()
        socket.create_server(address).close()
        fcntl.flock(again, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert reader.wait(10) == 0


def test_what_the_trainer_has_yet_to_write_is_written_once(tmp_path):
    with open(tmp_path / "text", "w") as text, open(tmp_path / "bytes", "wb") as binary:
        text.write("once"), binary.write(b"once")
        shmvec.make_vec("CartPole-v1", 2).close()
    assert [(tmp_path / x).read_text() for x in ("text", "bytes")] == ["once"] * 2


def test_each_env_reads_an_open_file_from_where_the_trainer_was(tmp_path):
    (tmp_path / "data").write_bytes(b"abcdef")
    with open(tmp_path / "data", "rb", buffering=0) as file:
        file.read(1)

        class Reader(envs.Counter):
            def read(self):
                return file.read(2)

        with shmvec.ShmVectorEnv([Reader] * 3) as env:
            assert env.call("read") == (b"bc",) * 3
        assert file.read(2) == b"bc"


@pytest.mark.long
def test_envs_can_log_and_print_where_the_trainers_threads_are_busy(tmp_path):
    with threads_that_log(tmp_path / "log") as (logger, file):

        class Talker(envs.Counter):
            def __init__(self):
                super().__init__()
                logger.error("from an env")
                print("x", file=file, flush=True)

        for _ in range(10):
            shmvec.ShmVectorEnv([Talker], start_timeout=20).close()
    assert (tmp_path / "log").read_text().count("from an env") == 10


@pytest.mark.long
def test_envs_can_use_torchs_threads_after_the_trainer_has(tmp_path):
    code = """
    import shmvec, torch
    from tests import envs

    def multiply(env=None):
        if env:
            torch.set_num_threads(2)
        return (torch.ones(600, 600) @ torch.ones(600, 600)).exp2().isinf().sum().item()

    for _ in range(5):
        expected = multiply()
        with shmvec.ShmVectorEnv([envs.Counter], step_timeout=30) as env:
            assert list(env.apply(multiply)) == [expected] and "copies" in env.report().origin
    """
    result = run_python(script(tmp_path, code))
    assert result.returncode == 0, result.stderr


@pytest.mark.long
@pytest.mark.skipif(not ctypes.util.find_library("OSMesa"), reason="needs OSMesa")
def test_mujoco_renders_after_the_trainer_has_rendered(tmp_path):
    code = """
    import gymnasium, shmvec

    def make():
        return gymnasium.make("Hopper-v5", render_mode="rgb_array", width=48, height=48)

    own = make()
    own.reset(seed=0)
    expected = own.render()
    with shmvec.ShmVectorEnv([make], step_timeout=30) as env:
        env.reset(seed=0)
        assert (env.render()[0] == expected).all()
    """
    result = run_python(script(tmp_path, code), env={"MUJOCO_GL": "osmesa"})
    assert result.returncode == 0, result.stderr


def test_a_crash_keeps_its_signal_when_the_trainer_has_started_pygame(tmp_path):
    code = """
    import pygame, shmvec
    from tests import envs

    pygame.init()
    with shmvec.ShmVectorEnv(envs.counters(1, fault=envs.segfault, culprit=0)) as env:
        env.reset()
        try:
            env.step([0])
        except shmvec.WorkerDiedError as error:
            print(error.signal)
    """
    assert run_python(script(tmp_path, code)).stdout.endswith("SIGSEGV\n")
