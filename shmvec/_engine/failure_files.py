"""The report and the replay file that a failure leaves in `failure_dir`."""

from __future__ import annotations

import os
import secrets
import sysconfig
import time
from pathlib import Path

from shmvec._engine.crew import LOG, Plan, summary
from shmvec._engine.worker import Worker
from shmvec._transport.replay_file import Replay
from shmvec._transport.tape import read_tape
from shmvec.errors import ShmVecError


def write(plan: Plan, worker: Worker, error: ShmVecError) -> None:
    folder = plan.options.failure_dir
    if folder is None or worker.tape_fd is None or error.env_index is None:
        return
    env = error.env_index - plan.first_env
    history, context = plan.histories[env], plan.setup.context
    tape, complete = read_tape(worker.tape_fd, worker.envs.index(env))
    replay = Replay(
        failure=summary(error),
        env_index=error.env_index,
        phase=error.phase or "",
        complete=complete,
        path=context.path,
        python=sysconfig.get_python_version(),
        monitor_files=history.monitor_files,
        convert=plan.setup.convert,
        factory=history.factory,
        attributes=list(history.attributes.values()),
        registry=context.registry,
        tape=b"" if error.phase == "start" else tape,
    )
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-env{error.env_index}-{secrets.token_hex(3)}"
    path = os.path.join(folder, f"{name}.replay")
    try:
        os.makedirs(folder, exist_ok=True)
        replay.save(path)
        error.replay_file = path
        error._append(f"To run the episode again: python -m shmvec.replay {path}")
        Path(folder, f"{name}.txt").write_text(summary(error) + "\n", "utf-8", "replace")
    except OSError as trouble:  # It must not hide the failure itself.
        LOG.warning("could not write to failure_dir: %s", trouble)
