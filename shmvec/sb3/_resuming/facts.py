"""The settings that a model must share with the run that wrote a file, as names and texts."""

from __future__ import annotations

import hashlib
import numbers

import torch
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from shmvec._isolation.code import parameters_of
from shmvec.sb3._wrapped import chain

# These say how a run is logged or where it runs, so each run has its own.
_OF_THE_RUN = {"verbose", "tensorboard_log", "device"}
_OF_A_NORMALIZER = "norm_obs", "norm_reward", "clip_obs", "clip_reward", "gamma", "epsilon"


def facts_of(model: BaseAlgorithm) -> dict[str, str]:
    inner, *wrappers = chain(model.env)
    facts = {
        "algorithm": type(model).__name__,
        "policy": type(model.policy).__name__,
        **_env_facts(inner),
        "number of envs": model.n_envs,
        "vec wrappers": [type(x).__name__ for x in wrappers],
        "observation space": model.observation_space,
        "action space": model.action_space,
        "network": [x for x in model.policy.modules() if not list(x.children())],
    }
    constructors = (vars(x)["__init__"] for x in type(model).__mro__ if "__init__" in vars(x))
    names = {name for x in constructors for name in parameters_of(x)}
    for name in sorted(names - _OF_THE_RUN):
        facts.update(_settings(name, vars(model).get(name, ...)))
    for wrapper in wrappers:
        for name in _OF_A_NORMALIZER if isinstance(wrapper, VecNormalize) else ():
            facts[f"VecNormalize's {name}"] = getattr(wrapper, name)
    return {name: str(value) for name, value in facts.items()}


def difference(own: dict[str, str], accepted: list[dict[str, str]]) -> str | None:
    """Return the first fact that differs, unless all match those of one of the accepted."""
    differences = [[x for x in own if facts.get(x, own[x]) != own[x]] for facts in accepted]
    if not all(differences):
        return None
    name = differences[0][0]
    return f"its {name} is {accepted[0][name]:.400}, and this one's is {own[name]:.400}"


def fingerprint_of(model: BaseAlgorithm) -> str:
    weights = hashlib.sha256(model.policy.parameters_to_vector().data)
    return f"{model.num_timesteps} {weights.hexdigest()}"


def _settings(name: str, value: object) -> dict[str, object]:
    """Return what can be compared as text. SB3's schedules and noises print their numbers."""
    if isinstance(value, dict):
        parts = (_settings(f"{name}[{key!r}]", x) for key, x in value.items())
        return {key: x for part in parts for key, x in part.items()}
    is_sb3s = type(value).__module__.startswith("stable_baselines3.")
    is_printed = is_sb3s and callable(value) and not isinstance(value, torch.nn.Module)
    is_plain = isinstance(value, numbers.Real | str | tuple | None)
    return {name: value} if (is_plain or is_printed) and " at 0x" not in str(value) else {}


def _env_facts(inner: VecEnv) -> dict[str, object]:
    """Return the registered envs' ids and numeric keywords. Loading compares their classes too."""
    specs = list(filter(None, inner.get_attr("spec") if inner.has_attr("spec") else []))
    known = [spec for spec in specs if isinstance(spec, EnvSpec)]
    given = [{**spec.kwargs, "max_episode_steps": spec.max_episode_steps} for spec in known]
    numeric = [
        {k: str(x) for k, x in sorted(y.items()) if isinstance(x, numbers.Real)} for y in given
    ]
    texts = [", ".join(map("=".join, each.items())) for each in numeric]
    return {"env": sorted({spec.id for spec in specs}), "envs' setup": list(dict.fromkeys(texts))}
