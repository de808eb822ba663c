"""`learn_or_resume`: SB3's `learn`, saved from time to time and taken up again by the same script.

Each call that trains is a *stage*, and the file has a record of each. A script that is run again
makes the same calls. A finished stage is then only loaded, and the unfinished one goes on.

    file.py      the records on the disk           run.py     one call of `learn`, with its saves
    state.py     what training has changed         envs.py    the same for each vec env or env
    facts.py     what a model must match           logs.py    TensorBoard's folder
    signals.py   being asked to stop
"""

from __future__ import annotations

import numbers
import os
from pathlib import Path

from stable_baselines3.common.base_class import BaseAlgorithm

from shmvec.sb3._resuming.file import TrainingFile
from shmvec.sb3._resuming.run import Job, Run, catch_up
from shmvec.sb3._resuming.signals import Signals


def learn_or_resume(
    model: BaseAlgorithm,
    total_timesteps: int,
    path: str | os.PathLike[str],
    every: float = 600,
    **learn_keywords: object,
) -> bool:
    """Train as `model.learn` does, or go on from the file at `path` if there is one.

    A script that is cut and run again leaves what it would have left uncut. On SIGTERM, SIGUSR1 or
    Ctrl-C, this finishes the current update and saves. Like any pickle, the file must be trusted.

    Args:
        model: An SB3 model with its env, made in the same way in every run.
        total_timesteps: The steps since the first call with this file. A later call may ask for
            more, and then goes on as `learn(reset_num_timesteps=False)` does.
        path: The file. It is replaced only by a whole new one.
        every: Seconds between two saves.
        **learn_keywords: Further arguments of `learn`, such as `callback`.

    Returns:
        True if the training has finished, and False if a signal has cut it short.

    Raises:
        CheckpointError: The file is damaged, in use, or from another training, and is left as it
            is. Or training has changed something that can't be saved.
    """
    _check_arguments(model, total_timesteps, every)
    file = TrainingFile(Path(path))
    with Signals() as signals, file.locked():
        job = Job(model, total_timesteps, file, every, learn_keywords, signals)
        run: Run | None = catch_up(job)
        return run is None or run.train()


def _check_arguments(model: object, total: object, every: object) -> None:
    if not isinstance(model, BaseAlgorithm) or not hasattr(model, "collect_rollouts"):
        raise TypeError(f"expected an on-policy or off-policy SB3 model, not {model!r:.80}")
    if type(model.policy).__module__.startswith("sbx."):
        raise TypeError("learn_or_resume saves torch's state, and SBX keeps its state in JAX")
    if model.env is None:
        raise ValueError("the model has no env to learn from")
    if not isinstance(total, numbers.Real) or not float(total) > 0:
        raise ValueError(f"total_timesteps must be a positive number, not {total!r}")
    if not isinstance(every, numbers.Real) or not float(every) >= 0:
        raise ValueError(f"every must be a number of seconds, not {every!r}")
