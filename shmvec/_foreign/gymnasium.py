"""Gymnasium: its chains of wrappers, its private names, and shmvec's patches of it."""

from __future__ import annotations

import functools
import glob
import os
import sys
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs import registration
from gymnasium.wrappers import RecordVideo

from shmvec._types import Space

Chain = list[Any]
"""An env's wrappers from the outside in, and then the env. Each of them is a *layer*."""
GENERATOR = "_np_random", "_np_random_seed"
"""The attributes behind `np_random` and its seed. Reading the public names makes a generator."""
OF_THE_FACTORY = {"_ezpickle_args", "_ezpickle_kwargs", "_saved_kwargs", "_cached_spec", "spec"}
"""The attributes in which an env or a wrapper keeps how it was made."""
NO_VIEWERS: dict[str, object] = {"viewer": None, "_viewers": {}}
"""What a `MujocoRenderer` holds before it has drawn."""
find_spec = registration._find_spec
"""Unlike `gymnasium.spec`, this takes "module:Env-v0" and an id without a version."""
_INNER = ("parallel_env", "aec_env", "env")


def layers_of(env: object) -> Chain:
    found = [env]
    for layer in found:
        if isinstance(layer, gymnasium.Wrapper):
            found.append(layer.env)
        elif descends_from(layer, ("pettingzoo.", "shmvec.")):
            found += [vars(layer)[name] for name in _INNER if name in vars(layer)][:1]
    return found


def descends_from(layer: object, packages: tuple[str, ...]) -> bool:
    bases = (x for x in type(layer).__mro__ if x.__name__ not in ("AECEnv", "ParallelEnv"))
    return any(base.__module__.startswith(packages) for base in bases)


def is_instance(layer: object, name: str) -> bool:
    """Like `isinstance`, by a class's full name, as importing one of SB3's would load torch."""
    return any(f"{x.__module__}.{x.__qualname__}" == name for x in type(layer).__mro__)


def declares(layer: object, key: str) -> bool:
    """Whether this is set in the layer's own metadata. A wrapper shows its env's by default."""
    metadata = getattr(layer, "metadata", {})
    is_passed_on = metadata is getattr(getattr(layer, "env", None), "metadata", None)
    return bool(metadata.get(key)) and not is_passed_on


def generator_of(env: object) -> np.random.Generator | None:
    """Return the env's `np_random`, if it has made one."""
    return getattr(getattr(env, "unwrapped", None), "_np_random", None)


def drop_generator(space: Space) -> None:
    vars(space)["_np_random"] = None


def replace_registry(specs: Mapping[str, registration.EnvSpec]) -> None:
    for module in (gymnasium, gymnasium.envs, registration):
        vars(module)["registry"] = specs


def keep_gl_contexts_apart() -> None:
    """Patch Gymnasium's MuJoCo viewer, so that several envs can render in one process.

    `OffScreenViewer` assumes that its OpenGL context is the only one. The patch makes a viewer's
    own context current before the viewer draws or frees anything.
    """
    module = sys.modules.get("gymnasium.envs.mujoco.mujoco_rendering")
    viewer: Any = getattr(module, "OffScreenViewer", None)
    if viewer is None or hasattr(viewer.render, "__wrapped__"):
        return
    plain_render, plain_free = viewer.render, viewer.free

    @functools.wraps(plain_render)
    def render(self: Any, *arguments: object, **keywords: object) -> object:
        self.make_context_current()
        return plain_render(self, *arguments, **keywords)

    def free(self: Any) -> None:
        if hasattr(self, "con") and not hasattr(self, "is_freed"):
            self.is_freed = True
            self.make_context_current()
            self.con.free()
        if hasattr(self, "opengl_context"):
            plain_free(self)

    viewer.render = render
    # The original `close` terminates GLFW, which would destroy the other envs' contexts too.
    viewer.free = viewer.close = free


def rename_videos(own: object, spare: int | None, *, is_rebuilt: bool) -> None:
    """Give each `RecordVideo` wrapper a file prefix that no other copy of the env has.

    Every wrapper counts episodes from 0, so it would overwrite another copy's videos. `spare` is
    the `env_index()` of a spare, or None for any other env.
    """
    for layer in layers_of(own):
        if not isinstance(layer, RecordVideo):
            continue
        given = layer.name_prefix
        prefix = stem = given if spare is None else f"{given}-spare{spare}"
        count = 0
        while is_rebuilt and _has_videos(layer.video_folder, prefix):
            count += 1
            prefix = f"{stem}-restart{count}"
        layer.name_prefix = prefix
        if name := getattr(layer, "_video_name", None):  # The factory has reset the env.
            layer._video_name = name.replace(given, prefix, 1)


def _has_videos(folder: str, prefix: str) -> bool:
    start = glob.escape(os.path.join(folder, prefix))
    return any(glob.glob(f"{start}-{trigger}-*") for trigger in ("episode", "step"))
