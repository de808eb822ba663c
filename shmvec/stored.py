"""The names by which stored files refer to shmvec's functions and classes. None is for users.

A pickle names a function by its module. These have this module's name, so their code may move.
"""

from __future__ import annotations

import importlib
from typing import TypeVar

_T = TypeVar("_T")
_HOMES = {
    "new_lock": "shmvec._saving.changes.new_lock",
    "nothing": "shmvec._saving.changes.nothing",
    "set_attributes": "shmvec._saving.contents.set_attributes",
    "load_env": "shmvec._saving.envs.load",
    "reopen_log": "shmvec._saving.logs.reopen",
    "write_log": "shmvec._saving.logs.write",
    "find_by_name": "shmvec._saving.pickling.find_by_name",
    "rebuild_tensor": "shmvec._saving.tensors.rebuild",
    "mujoco_data": "shmvec._saving.views.data_of",
    "mujoco_model": "shmvec._saving.views.model_of",
    "Hook": "shmvec._wire.messages.Hook",
    "apply": "shmvec._worker.calls.apply",
    "call_or_get": "shmvec._worker.calls.call_or_get",
    "get_attribute": "shmvec._worker.calls.get",
    "has_attribute": "shmvec._worker.calls.has",
    "is_wrapped": "shmvec._worker.calls.is_wrapped",
    "call_method": "shmvec._worker.calls.method",
    "reset_unplayed": "shmvec._worker.calls.reset_unplayed",
    "set_on_owner": "shmvec._worker.calls.set_on_owner",
    "set_outermost": "shmvec._worker.calls.set_outermost",
    "SB3Hook": "shmvec._worker.sb3.SB3Hook",
    "Monitors": "shmvec._worker.sb3.Monitors",
    "BatchedLanes": "shmvec.compiled._batched.BatchedLanes",
    "Parcel": "shmvec._wire.serial.Parcel",
    "Sealed": "shmvec._wire.serial.Sealed",
    "main_class": "shmvec._wire.picklers._main_class",
    "cache_anew": "shmvec._wire.picklers.cache_anew",
    "call_lanes": "shmvec.compiled._batched.call",
    "Normalizer": "shmvec._worker.sb3.actors.Normalizer",
    "Mlp": "shmvec._worker.sb3.actors.Mlp",
    "NumpyActor": "shmvec._worker.sb3.actors.NumpyActor",
    "TorchActor": "shmvec._worker.sb3.actors.TorchActor",
    "cart_pole_reset": "shmvec.compiled._classic._cart_pole_reset",
    "cart_pole_step": "shmvec.compiled._classic._cart_pole_step",
    "pendulum_reset": "shmvec.compiled._classic._pendulum_reset",
    "pendulum_step": "shmvec.compiled._classic._pendulum_step",
    "acrobot_reset": "shmvec.compiled._classic._acrobot_reset",
    "acrobot_step": "shmvec.compiled._classic._acrobot_step",
    "car_reset": "shmvec.compiled._classic._car_reset",
    "car_step": "shmvec.compiled._classic._car_step",
    "continuous_car_step": "shmvec.compiled._classic._continuous_car_step",
    "_Agents": "shmvec.multiagent._Agents",
    "make_env": "shmvec.vector._make",
}
"""Where each is defined. A key must never change."""
_NAMES = {home: name for name, home in _HOMES.items()}


def stored(definition: _T) -> _T:
    """Give a function or a class its stable name."""
    name = _NAMES[f"{definition.__module__}.{definition.__qualname__}"]  # type: ignore[attr-defined]
    definition.__module__ = __name__
    definition.__qualname__ = name  # type: ignore[attr-defined]
    globals()[name] = definition
    return definition


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    importlib.import_module(_HOMES[name].rpartition(".")[0])
    return globals()[name]
