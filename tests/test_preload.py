"""Workers share the libraries that the template imports, unless that could change a result."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

import shmvec
from shmvec._runners import preload
from tests import envs

pytest.importorskip("matplotlib")
FORKS = sys.platform == "linux" and os.environ.get("SHMVEC_FRESH_WORKERS") != "1"
needs_forks = pytest.mark.skipif(not FORKS, reason="only forks of a template share libraries")

ENV_MODULE = """
import os, sys
inherited = "{library}" in sys.modules
{before}
import {library}
from gymnasium.envs.classic_control import CartPoleEnv

class Env(CartPoleEnv):
    def facts(self):
        backend = matplotlib.get_backend() if "matplotlib" in globals() else None
        return dict(inherited=inherited, template=os.getppid(), backend=backend)
"""
SCRIPT = """
import importlib, json, os, gymnasium, shmvec

def facts(module, **options):
    fns = [lambda: importlib.import_module(module).Env()] * 2
    with shmvec.ShmVectorEnv(fns, workers="per_env", **options) as env:
        return env.call("facts")[-1]

print(json.dumps([{calls}]))
"""


def write_env(folder, name, library="matplotlib", before=""):
    (folder / f"{name}.py").write_text(ENV_MODULE.format(library=library, before=before))


def run(folder, *calls):
    """Each test has a trainer of its own, since a template remembers its libraries."""
    path = os.pathsep.join([str(folder), *sys.path])
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT.format(calls=", ".join(calls))],
        env={**os.environ, "MPLBACKEND": "agg", "PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


def chosen(*factories):
    return {
        library.name for library in preload.choose(preload.needs_of(factories), {}, []).libraries
    }


def test_only_imports_that_always_run_are_followed(tmp_path, monkeypatch):
    package = tmp_path / "unimported"
    package.mkdir()
    (package / "__init__.py").write_text("register('Late-v0', entry_point='unimported.env:Env')")
    (package / "data.py").write_text("from scipy import stats")
    source = """
        from . import data
        try:
            import pandas
        except ImportError:
            import networkx
        if TYPE_CHECKING:
            import torch
        def render():
            import matplotlib
    """
    (package / "env.py").write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(tmp_path)
    assert chosen(lambda: print("unimported:Late-v0")) == {"pandas", "scipy"}
    assert "unimported" not in sys.modules


def test_ids_and_imports_in_a_factory_are_followed():
    def imports():
        import networkx

        return networkx

    assert chosen(lambda: print("CartPole-v1")) == set()
    assert "mujoco" in chosen(lambda: print("Ant-v5"))
    assert chosen(lambda: print("CartPole-v1"), imports) == {"networkx"}


@needs_forks
def test_one_template_gains_libraries_as_envs_need_them(tmp_path):
    write_env(tmp_path, "images", "PIL")
    write_env(tmp_path, "plots")
    (first, second), _ = run(tmp_path, "facts('images')", "facts('plots')")
    assert first["inherited"] and second["inherited"]
    assert first["template"] == second["template"]


@needs_forks
def test_a_variable_reaches_a_library_that_an_earlier_env_shared(tmp_path):
    write_env(tmp_path, "plain")
    write_env(tmp_path, "setting", before="os.environ['MPLBACKEND'] = 'svg'")
    found, errors = run(
        tmp_path,
        "facts('plain')",
        "facts('setting')",
        "facts('plain')",
        "facts('plain', environ=lambda i: {'MPLBACKEND': ['ps', 'pdf'][i]})",
        "facts('plain')",
        "os.environ.update(MPLBACKEND='ps') or facts('plain')",
    )
    assert [x["backend"] for x in found] == ["agg", "svg", "agg", "pdf", "agg", "ps"]
    assert [x["inherited"] for x in found] == [True, False, True, False, True, True]
    assert "already imported" not in errors


@needs_forks
def test_a_variable_with_a_computed_name_is_warned_of(tmp_path):
    write_env(tmp_path, "hidden", before="os.environ['mplbackend'.upper()] = 'svg'")
    _, errors = run(tmp_path, "facts('hidden')")
    assert "set MPLBACKEND" in errors and "matplotlib already imported" in errors


@needs_forks
def test_a_library_that_starts_a_thread_is_left_to_the_workers(tmp_path):
    thread = "import threading; threading.Thread(target=threading.Event().wait, daemon=True)"
    (tmp_path / "shapely.py").write_text(f"{thread}.start()")
    write_env(tmp_path, "threaded", "shapely")
    (first, second), _ = run(tmp_path, "facts('threaded')", "facts('threaded')")
    assert not first["inherited"]
    assert first["template"] == second["template"]


@pytest.mark.linux
def test_a_library_in_the_template_leaves_a_later_envs_crash_its_own_signal():
    shmvec.make_vec("CartPole-v1", 1, wrappers=[with_pygame]).close()
    with shmvec.ShmVectorEnv(envs.counters(1, fault=envs.segfault, culprit=0)) as env:
        env.reset()
        with pytest.raises(shmvec.WorkerDiedError) as caught:
            env.step([0])
    assert caught.value.signal == "SIGSEGV"


def with_pygame(env):
    import pygame  # noqa: F401

    return env
