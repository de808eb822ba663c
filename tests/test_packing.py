"""Envs that share a process give the results of a process each, or stay apart with a reason."""

import functools
import importlib.util
import itertools
import random
import sys
import warnings

import gymnasium
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shmvec
from shmvec._os import usable_cores
from tests import leaks
from tests.helpers import assert_same, examples, run_python

CORES = usable_cores()
COUNT = 2 * CORES + 1
ALL = [*leaks.COPIED.values(), *leaks.ONLY_IN_MODULES.values()]
_numbers = itertools.count()


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    """Writes a module that workers can import, and returns its name."""
    folder = tmp_path_factory.mktemp("envs")
    leaks.write_siblings(folder)

    def write(code):
        name = f"generated{next(_numbers)}"
        (folder / f"{name}.py").write_text(code)
        importlib.invalidate_caches()
        return name

    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.syspath_prepend(folder / "site-packages")
        yield write


def maker(module, name="Leaky"):
    """A factory that leaves the module out of this process."""
    return functools.partial(gymnasium.make, _spec(module, name))


def _spec(module, name):
    entry_point = f"{module}:{name}"
    return gymnasium.envs.registration.EnvSpec("Made-v0", entry_point, disable_env_checker=True)


def trajectory(fns, steps=8, **options):
    with shmvec.ShmVectorEnv(fns, **options) as env:
        first = env.reset(seed=0)[0]
        rest = [env.step(np.zeros(len(fns), int))[:4] for _ in range(steps)]
        return len(env.processes), [first, rest]


def assert_packs_exactly(fns, **options):
    workers, packed = trajectory(fns, **options)
    assert workers == CORES
    assert_same(packed, trajectory(fns, workers="per_env", **options)[1])


BESIDE_FORKS = """
import importlib, sys, numpy as np, shmvec
sys.path.append("site-packages")
{prelude}

def run(**options):
    fns = [lambda: importlib.import_module("package").Leaky()] * {count}
    with shmvec.ShmVectorEnv(fns, **options) as env:
        seen = [env.reset(seed=0)[0], *(env.step([0] * {count})[0] for _ in range(8))]
        return len(env.processes), np.array(seen).tolist()

(workers, packed), (_, apart) = run(workers={workers!r}), run(workers="per_env", context="fork")
print(workers, packed == apart)
"""


def beside_forks(folder, chosen, prelude, workers):
    """Compare with a forked process each. Return the number of workers, or None if refused."""
    leaks.write_siblings(folder)
    (folder / "package.py").write_text(leaks.source(chosen))
    code = BESIDE_FORKS.format(prelude=prelude, count=COUNT, workers=workers)
    result = run_python("-c", code, cwd=folder)
    if 'Pass workers="per_env"' in result.stderr:
        return None
    assert result.stdout.split()[1:] == ["True"], result.stderr
    return int(result.stdout.split()[0])


@pytest.mark.long
@pytest.mark.linux
@settings(max_examples=examples(25))
@given(
    st.lists(st.sampled_from(ALL), min_size=1, max_size=4, unique=True),
    st.lists(st.sampled_from(list(leaks.ELSEWHERE.values())), max_size=1),
    st.sampled_from(leaks.PRELUDES),
    st.sampled_from(["auto", 1]),
)
def test_generated_envs_give_what_a_forked_process_each_gives(
    tmp_path_factory, copied, elsewhere, prelude, workers
):
    count = beside_forks(tmp_path_factory.mktemp("program"), copied + elsewhere, prelude, workers)
    # Once the trainer has used a cache, that can't be copied.
    if not elsewhere and not ("reset" in prelude and leaks.ONLY_IN_MODULES["a cache"] in copied):
        assert count == (CORES if workers == "auto" else 1)


@pytest.mark.long
@pytest.mark.linux
@pytest.mark.parametrize("prelude", leaks.PRELUDES[:2])
@pytest.mark.parametrize("name", leaks.ELSEWHERE)
def test_state_in_a_library_or_in_native_code_is_never_shared(tmp_path, name, prelude):
    beside_forks(tmp_path, [leaks.ELSEWHERE[name]], prelude, "auto")


@pytest.mark.long
def test_no_import_or_factory_runs_more_often_than_with_a_process_each(write, tmp_path):
    note = f"open({str(tmp_path / 'runs')!r}, 'a').write"
    code = f"{note}('i')\ndef make():\n    {note}('f')\n    return Leaky()"

    def runs(body, workers):
        (tmp_path / "runs").write_text("")
        trajectory(
            [maker(write(leaks.source([("", body)]) + code), "make")] * COUNT, workers=workers
        )
        return sorted((tmp_path / "runs").read_text())

    assert runs("pass", "auto") == runs("os.getpid()", "auto") == runs("pass", "per_env")


def life_of(factory, **options):
    """Steps, calls, a rebuilt env, a rollout, an evaluation, and new workers."""
    actions, seen = np.zeros(COUNT, int), []
    with shmvec.ShmVectorEnv([factory] * COUNT, on_failure="restart", **options) as env:
        seen += [env.reset(seed=0)[0], env.call("observe")]
        env.apply(lambda own: np.random.seed(5), indices=[1])
        seen += [env.step(actions)[:4] for _ in range(5)]
        seen += [env.step(2 * (np.arange(COUNT) == 1))[:4], env.step(actions)[:4]]
        seen.append(env.rollout(lambda obs: np.zeros(len(obs), int), 5).obs)
        for process in env.processes:
            process.kill(), process.join()
        seen += [env.step(actions)[:4] for _ in range(4)]
        return len(env.processes), seen


@pytest.mark.long
def test_every_leak_stays_private_through_calls_restarts_and_rollouts(write):
    module = write(leaks.source(ALL))

    def factory():
        return importlib.import_module(module).Leaky()

    workers, packed = life_of(factory)
    assert workers == CORES
    assert_same(packed, life_of(factory, workers="per_env")[1])


COMPARISON = """
import shmvec

def run(factory, **options):
    with shmvec.ShmVectorEnv([factory] * COUNT, context=METHOD, **options) as env:
        seen = [env.reset(seed=0)[0].tolist()]
        env.set_attr("order", Order(7))
        print(env.report().placement, file=sys.stderr)
        for _ in range(3):
            obs, rewards, _, _, info = env.step(np.zeros(COUNT, int))
            assert all(rewards) and {*map(type, info["order"]), type(env.get_attr("order")[-1])} == {Order}
            assert all(colour is Colour.RED for colour in info["colour"])
            seen.append(obs.tolist())
        return len(env.processes), seen

if __name__ == "__main__":
    gymnasium.register("Leaky-v0", Leaky, disable_env_checker=True)
    for factory in FACTORIES:
        (workers, packed), (_, apart) = run(factory), run(factory, workers="per_env")
        print(workers, packed == apart)
"""  # noqa: E501
METHODS = [None, "spawn"] if sys.platform == "win32" else [None, "fork", "forkserver", "spawn"]


def compare(folder, code, method, factories="[Leaky]", as_file=True):
    leaks.write_siblings(folder)
    code = f"import sys\nsys.path.append({str(folder / 'site-packages')!r})\n{code}"
    code += f"\nCOUNT, METHOD, FACTORIES = {COUNT}, {method!r}, {factories}\n{COMPARISON}"
    (folder / "train.py").write_text(code)
    result = run_python(*(["train.py"] if as_file else ["-c", code]), cwd=folder)
    assert result.returncode == 0, result.stderr
    print(result.stderr)
    return result.stdout.split()


@pytest.mark.long
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("place", ["script", "package"])
def test_every_start_method_packs_exactly(tmp_path, place, method):
    code = leaks.source(list(leaks.COPIED.values()))
    if place == "package":
        (tmp_path / "package.py").write_text(leaks.source(ALL))
        code = "from package import *"
    assert compare(tmp_path, code, method) == [str(CORES), "True"]


@pytest.mark.long
def test_a_notebooks_class_is_copied_also_through_the_registry(tmp_path):
    code = leaks.source(list(leaks.COPIED.values()))
    factories = "[Leaky, lambda: gymnasium.make('Leaky-v0').unwrapped]"
    assert compare(tmp_path, code, None, factories, as_file=False) == [str(CORES), "True"] * 2


@pytest.mark.long
@pytest.mark.parametrize("method", METHODS[:3])
def test_a_module_that_the_script_has_configured_is_copied_as_it_is(tmp_path, method):
    (tmp_path / "package.py").write_text(leaks.source([leaks.COPIED["a list"]]))
    code = "from package import *\nSEEN.append('configured')"
    assert compare(tmp_path, code, method) == [str(CORES), "True"]


@pytest.mark.long
@pytest.mark.linux
@pytest.mark.parametrize("name", leaks.APART)
def test_what_cannot_be_copied_stays_apart_with_its_reason(write, name):
    for library in ("cv2", "mujoco", "numba", "pygame", "yaml"):
        needs_it = f"import {library}" in "".join(leaks.APART[name])
        if needs_it and not importlib.util.find_spec(library):
            pytest.skip(f"needs {library}")
    module = write(leaks.source([leaks.APART[name]]))
    with shmvec.ShmVectorEnv([maker(module)] * (CORES + 1)) as env:
        assert len(env.processes) == CORES + 1
        assert leaks.APART[name][2] in env.report().placement
        assert not any(worker["restarts"] for worker in env.stats()["workers"])


@pytest.mark.parametrize(
    "statement, text",
    [("os.environ.update(PORT='1')", "PORT"), ("getattr(os, 'ch' + 'dir')('..')", "folder")],
)
def test_a_factory_that_changes_the_process_stays_apart(write, statement, text):
    module = write(f"{leaks.source([])}\ndef make():\n    {statement}\n    return Leaky()")
    with shmvec.ShmVectorEnv([maker(module, "make")] * COUNT) as env:
        assert len(env.processes) == COUNT and text in env.report().placement


def acrobot(torque):
    env = gymnasium.make("Acrobot-v1")
    if torque:
        gymnasium.envs.classic_control.AcrobotEnv.AVAIL_TORQUE[0] = torque
    return env


@pytest.mark.parametrize("changers", [range(99), [0], [1]])
def test_a_trusted_packages_constants_are_each_envs_own(changers):
    code, variables = acrobot.__code__, {"gymnasium": gymnasium, "__name__": "__main__"}
    by_value = type(acrobot)(code, variables)
    fns = [functools.partial(by_value, (i + 2.0) * (i in changers)) for i in range(COUNT)]
    assert_same(trajectory(fns)[1], trajectory(fns, workers="per_env")[1])


@pytest.mark.long
def test_envs_of_several_kinds_share_a_process(write):
    code = """
import gymnasium
class Stronger(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("Acrobot-v1"))
    def step(self, action):
        self.unwrapped.AVAIL_TORQUE[0] *= 1.1
        return self.env.step(action)
"""
    module, plain = write(code), functools.partial(gymnasium.make, "Acrobot-v1")
    assert_packs_exactly([plain, lambda: importlib.import_module(module).Stronger(), plain] * CORES)


@pytest.mark.long
def test_each_envs_generators_are_saved_and_can_move_to_other_workers(write):
    module = write(leaks.source([leaks.COPIED["numpy's cached normal"], leaks.COPIED["random"]]))
    make = functools.partial(shmvec.ShmVectorEnv, [maker(module)] * COUNT)
    actions = np.zeros(COUNT, int)
    with make() as env, make(workers="per_env") as apart, make(workers=1) as again:
        env.reset(seed=0)
        apart.load_state_dict(env.state_dict())
        again.load_state_dict(apart.state_dict())
        expected = env.step(actions)[0]
        assert_same([apart.step(actions)[0], again.step(actions)[0]], [expected] * 2)


def notices(fns, steps=220, **options):
    with warnings.catch_warnings(record=True) as caught, shmvec.ShmVectorEnv(fns, **options) as env:
        warnings.simplefilter("always")
        env.reset()
        for _ in range(steps):
            env.step(np.zeros(len(fns), int))
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("getattr(np, 'set' + 'err')(over='ignore')", "numpy's handling of errors"),
        ("importlib.import_module('nat' + 'ive').roll()", "ctypes"),
    ],
)
def test_what_turns_up_only_in_a_step_is_an_error_that_names_the_remedy(write, body, cause):
    module = write(leaks.source([("", f"if self.t: {body}")]))
    with pytest.raises(shmvec.ShmVecError, match=f'(?s){cause}.*workers="per_env"'):
        trajectory([maker(module)] * COUNT)


@pytest.mark.long
def test_envs_that_compute_in_a_process_each_get_one_notice(write):
    factory = maker(write(leaks.source([("", "os.getpid()")])))
    [notice] = notices([factory] * COUNT)
    assert "os.getpid" in notice and "shmvec_packable" in notice
    assert not notices([factory] * COUNT, workers="per_env")


@pytest.mark.long
def test_there_is_no_notice_if_they_wait_or_say_so_themselves(write):
    assert not notices([maker(write(leaks.source([("", "time.sleep(1e-4)")])))] * COUNT)
    refusing = leaks.source([("", "pass")]) + "Leaky.metadata['shmvec_packable'] = False"
    assert not notices([maker(write(refusing))] * COUNT)


@pytest.mark.parametrize("workers", ["auto", "cores"])
@pytest.mark.parametrize(("is_declared", "expected"), [(True, [1, 2]), (False, [1, 1])])
def test_only_a_declaration_leaves_globals_shared(write, workers, is_declared, expected):
    code = leaks.source([leaks.COPIED["a global"]])
    code += "Leaky.metadata['shmvec_packable'] = True" * is_declared
    count, (first, _) = trajectory([maker(write(code))] * 2 * CORES, 0, workers=workers)
    assert count == CORES and first[:2, 0].tolist() == expected


def test_a_package_that_makes_warnings_errors_can_register_its_envs_again(write):
    top = "import warnings\nwarnings.simplefilter('error')\n"
    top += "gymnasium.register('Strict-v0', f'{__name__}:Leaky')"
    module = write(leaks.source([(top, "pass")]))
    assert_packs_exactly([lambda: importlib.import_module(module).Leaky()] * COUNT)


def test_an_installed_package_that_seeds_on_import_seeds_every_env(write):
    module = write(leaks.source([("import seeder", "return random.random()")]))
    workers, (first, _) = trajectory([lambda: importlib.import_module(module).Leaky()] * COUNT, 0)
    assert workers == CORES and first[:, 0].tolist() == [random.Random(3).random()] * COUNT


def test_envs_that_write_into_the_metadata_of_gymnasiums_class_keep_their_own(write):
    code = "def make(fps):\n    env = Leaky()\n    env.metadata['fps'] = fps\n    return env"
    module = write(f"{leaks.source([])}\ndel Leaky.metadata\n{code}")
    fns = [lambda x=x: importlib.import_module(module).make(x) for x in range(COUNT)]
    with shmvec.ShmVectorEnv(fns) as env:
        assert [metadata["fps"] for metadata in env.get_attr("metadata")] == list(range(COUNT))


def test_a_window_that_only_another_render_mode_opens_keeps_no_env_apart(write):
    pytest.importorskip("pygame")
    code = """
import pygame
class Drawn(Leaky):
    render_mode = "rgb_array"
    def render(self):
        return np.zeros((2, 2, 3), np.uint8) if self.render_mode == "rgb_array" else self._open()
    def _open(self):
        pygame.display.set_mode((2, 2))
"""
    module = write(leaks.source([("", "pass")]) + code)
    assert_packs_exactly([lambda: importlib.import_module(module).Drawn()] * COUNT)


@pytest.mark.linux
def test_a_forked_env_can_pickle_the_scripts_classes(tmp_path):
    leak = "from pickle import dumps, loads", "return loads(dumps(Order(3))).size"
    assert compare(tmp_path, leaks.source([leak]), "fork")[1] == "True"


NESTED = """
import dataclasses, enum, shmvec
class Side: "It has the name of the nested class."
class Market:
    class Side(enum.Enum):
        BUY = 1

def main():
    @dataclasses.dataclass
    class Fill:
        size: int
    Pair = collections.namedtuple("Pair", "a b")
    class Trader(Leaky):
        def reset(self, **options):
            return self.observe(), {"side": Market.Side.BUY, "fill": Fill(1), "at": Pair(1, 2)}
    with shmvec.ShmVectorEnv([Trader] * COUNT, context=METHOD) as env:
        info = env.reset()[1]
        assert list(info["side"]) == [Market.Side.BUY] * COUNT
        assert list(info["fill"]) == [Fill(1)] * COUNT
        assert {*map(type, info["at"])} == {Pair}
main()
"""


@pytest.mark.parametrize("method", [None, pytest.param("fork", marks=pytest.mark.linux)])
def test_nested_and_local_classes_of_the_script_come_back_as_the_trainers(method):
    result = run_python("-c", f"{leaks.source([])}\nCOUNT, METHOD = {COUNT}, {method!r}{NESTED}")
    assert result.returncode == 0, result.stderr


def test_a_factory_may_silence_warnings_but_not_make_them_errors():
    def silent():
        warnings.simplefilter("ignore")
        return gymnasium.make("CartPole-v1")

    def strict():
        warnings.simplefilter("error", SyntaxWarning)
        return gymnasium.make("CartPole-v1")

    for factory, count in [(silent, 1), (strict, 2)]:
        with shmvec.ShmVectorEnv([factory] * 2, workers=1) as env:
            assert len(env.processes) == count


def test_what_a_factory_leaves_in_trusted_wrappers_draws_from_each_envs_own_generator():
    def noisy():
        env = gymnasium.make("CartPole-v1")
        env.action_space.seed(0)
        return gymnasium.wrappers.TransformReward(env, lambda _: np.random.random())

    def rewards(workers):
        with shmvec.ShmVectorEnv([noisy] * 3, workers=workers) as env:
            env.reset(seed=0)
            return [env.step([0] * 3)[1].tolist() for _ in range(3)]

    assert rewards(1) == rewards("per_env")
