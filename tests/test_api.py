"""The public API, pinned in data/api.txt, and what shmvec needs of others' private names.

After a change that is meant, `python -m tests.test_api` writes the file anew.
"""

import argparse
import dataclasses
import importlib
import inspect
import pkgutil
import re
from pathlib import Path
from unittest import mock

import gymnasium
import pytest

import shmvec
from shmvec.options import _Keywords, _Options

PINNED = Path(__file__).parent / "data" / "api.txt"
# Each module, with the package that it needs.
MODULES = {
    "shmvec": "gymnasium",
    "shmvec.sb3": "stable_baselines3",
    "shmvec.multiagent": "pettingzoo",
    "shmvec.compiled": "numba",
    "shmvec.cluster": "ray",
}
# Classes that are returned, but not exported.
RETURNED = {
    "shmvec": [
        "shmvec._rollout:Rollout",
        "shmvec._rollout:Episodes",
        "shmvec._advice.report:Report",
        "shmvec._advice.findings:Findings",
    ],
    "shmvec.compiled": ["shmvec.compiled._vector:CompiledVectorEnv"],
}
COMMANDS = {
    "bench": "shmvec.bench.__main__:_parser",
    "check": "shmvec.check:_parser",
    "replay": "shmvec.replay:_main",
}
SPECIAL = ("__init__", "__enter__", "__exit__", "__len__")
SECTIONS = [*MODULES, "options", *COMMANDS]


def public(name):
    """(name, object, whether it is exported) for a module."""
    pytest.importorskip(MODULES[name])
    module = importlib.import_module(name)
    for each in sorted(module.__all__):
        yield each, getattr(module, each), True
    for cls in map(pkgutil.resolve_name, RETURNED.get(name, ())):
        yield cls.__name__, cls, False


def members(cls):
    """Those that shmvec defines. A dataclass's fields are listed apart."""
    found = {}
    for base in reversed(cls.__mro__):
        found.update({name: (base, member) for name, member in vars(base).items()})
    fields = getattr(cls, "__dataclass_fields__", ())
    for name, (base, member) in sorted(found.items()):
        is_public = name in SPECIAL or not name.startswith("_")
        is_repeated = issubclass(cls, Exception) and base is not cls
        is_ours = base.__module__.split(".")[0] == "shmvec"
        if is_public and is_ours and not is_repeated and name not in fields:
            yield name, getattr(member, "__func__", member)


def signature(function):
    each = inspect.signature(function).parameters.values()
    return str(inspect.Signature([x.replace(annotation=x.empty) for x in each]))


def describe_module(module):
    for name, thing, is_exported in public(module):
        if not inspect.isclass(thing):
            yield name + signature(thing)
            continue
        names = [x.__name__ for x in thing.__bases__ if not x.__module__.startswith("shmvec._")]
        bases = [name for name in names if not name.startswith("_")]
        bases = [name for name in bases if name != "object"] or bases
        yield f"class {name}({', '.join(bases)})"
        if dataclasses.is_dataclass(thing):
            fields = [x.name for x in dataclasses.fields(thing) if not x.name.startswith("_")]
            yield f"{name} fields: {', '.join(fields)}"
        for key, member in members(thing):
            if isinstance(member, property):
                yield f"{name}.{key}: {'settable ' * bool(member.fset)}property"
            elif not callable(member):
                yield f"{name}.{key} = {member!r}"
            elif is_exported or key != "__init__":
                yield f"{name}.{key}{signature(member)}"


def describe_command(command):
    class Parsing(Exception):
        pass

    def stop(parser, *_):
        raise Parsing(parser)

    with mock.patch.object(argparse.ArgumentParser, "parse_args", stop):
        try:
            parser = pkgutil.resolve_name(COMMANDS[command])()
        except Parsing as parsing:
            (parser,) = parsing.args
    return sorted(" ".join(action.option_strings) or action.dest for action in parser._actions)


def describe(section):
    if section == "options":
        return sorted(f"{x.name} = {x.default!r}" for x in dataclasses.fields(_Options))
    return describe_command(section) if section in COMMANDS else list(describe_module(section))


@pytest.mark.parametrize("section", SECTIONS)
def test_names_and_signatures_are_as_pinned(section):
    blocks = [block.splitlines() for block in PINNED.read_text("utf-8").split("\n\n")]
    pinned = {title: lines for title, *lines in blocks}
    assert describe(section) == pinned[f"[{section}]"], "if meant: python -m tests.test_api"


def test_version_and_the_names_that_are_imported_on_first_use():
    assert re.match(r"\d+\.\d+\.\d+", shmvec.__version__)
    pytest.importorskip("stable_baselines3")
    assert shmvec.ShmVecEnv is shmvec.sb3.ShmVecEnv


@pytest.mark.parametrize("module", MODULES)
def test_everything_public_has_a_docstring_that_stands_alone(module):
    lacking = []
    for name, thing, _ in public(module):
        parts = {name: thing}
        for key, member in members(thing) if inspect.isclass(thing) else ():
            if key not in SPECIAL and (callable(member) or isinstance(member, property)):
                parts[f"{name}.{key}"] = member
        for key, part in parts.items():
            text = part.__doc__ or ""
            # A dataclass without one gets its signature.
            if not text.strip() or text.startswith(f"{name}(") or "docs/" in text:
                lacking.append(key)
    assert lacking == []


@pytest.mark.parametrize(
    "name",
    [
        "shmvec:ShmVectorEnv",
        "shmvec:ShmEnvPool",
        "shmvec:make_vec",
        "shmvec.sb3:ShmVecEnv",
        "shmvec.multiagent:ShmMultiAgentEnv",
    ],
)
def test_help_lists_every_option(name):
    pytest.importorskip(MODULES[name.split(":")[0]])
    text = pkgutil.resolve_name(name).__doc__.split("\nKeyword Args:\n")[1]
    names = [field.name for field in dataclasses.fields(_Options)]
    assert re.findall(r"^    (\w+):", text, re.MULTILINE) == names
    assert {*_Keywords.__annotations__, "copy"} == set(names)


def parameters(function):
    return list(inspect.signature(function).parameters)


def test_gymnasium_has_the_private_function_that_finds_a_spec():
    find = gymnasium.envs.registration._find_spec
    assert parameters(find) == ["env_id"]
    assert find("gymnasium.envs:CartPole-v1").id == "CartPole-v1"
    with pytest.warns(UserWarning, match="unversioned"):
        assert find("CartPole").id == "CartPole-v1"


def test_sb3_has_the_private_names_that_shmvec_uses():
    sb3 = pytest.importorskip("stable_baselines3")
    from shmvec._worker.sb3 import _PATCH_ENV

    assert parameters(pkgutil.resolve_name(_PATCH_ENV)) == ["env"]
    model = sb3.PPO("MlpPolicy", "CartPole-v1", device="cpu")
    assert parameters(model._update_info_buffer) == ["infos", "dones"]
    assert {"_last_obs", "_last_episode_starts"} <= vars(model).keys()
    assert "env" in model._excluded_save_params()
    assert parameters(sb3.SAC._sample_action)[1:] == ["learning_starts", "action_noise", "n_envs"]
    stored = ["replay_buffer", "buffer_action", "new_obs", "reward", "dones", "infos"]
    assert parameters(sb3.SAC._store_transition)[1:] == stored
    env = model.get_env()
    env.seed(3)
    env.set_options({"low": 0})
    assert (env._seeds, env._options) == ([3], [{"low": 0}])
    env._reset_seeds()
    env._reset_options()
    assert (env._seeds, env._options) == ([None], [{}])
    env.close()


if __name__ == "__main__":
    text = "\n\n".join("\n".join([f"[{x}]", *describe(x)]) for x in SECTIONS)
    PINNED.write_text(text + "\n", "utf-8", newline="\n")
