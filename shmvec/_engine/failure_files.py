"""The report and the replay file that a failure leaves in `failure_dir`."""

from __future__ import annotations

import contextlib
import logging
import os
import pickle
import secrets
import sysconfig
import time
from pathlib import Path

from shmvec._engine.runners.base import Settings
from shmvec._engine.wording import summary
from shmvec._formats.replay import Replay
from shmvec._wire.jobs import Failure
from shmvec._wire.messages import History
from shmvec._wire.serial import Serializer
from shmvec.errors import SerializationError, ShmVecError

LOG = logging.getLogger("shmvec")


def write(settings: Settings, history: History, failure: Failure, error: ShmVecError) -> None:
    """Write both files. A problem is only logged, so that it can't hide the failure itself."""
    folder = settings.options.failure_dir
    if folder is None or failure.tape is None:
        return
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-env{failure.env}-{secrets.token_hex(3)}"
    path, report = Path(folder, f"{name}.replay"), Path(folder, f"{name}.txt")
    try:
        os.makedirs(folder, exist_ok=True)
        _replay(settings, history, failure, error).save(str(path))
        error.replay_file = str(path)
        error._append(f"To run the episode again: python -m shmvec.replay {path}")
    except (OSError, SerializationError) as trouble:
        LOG.warning("could not write a replay file to failure_dir: %s", trouble)
    try:
        report.write_text(summary(error) + "\n", "utf-8", "replace")
    except OSError as trouble:
        LOG.warning("could not write a report to failure_dir: %s", trouble)
        with contextlib.suppress(OSError):
            report.unlink()


def _replay(settings: Settings, history: History, failure: Failure, error: ShmVecError) -> Replay:
    assert failure.tape is not None
    serializer = Serializer(settings.options.serializer)
    tape, complete = failure.tape
    at_start = error.phase == "start"  # Otherwise the tape has the kept calls.
    return Replay(
        failure=summary(error),
        env_index=failure.env,
        phase=failure.phase.label,
        complete=complete,
        path=settings.trainer.path,
        python=sysconfig.get_python_version(),
        memo=history.memo,
        batched=settings.block.batched,
        factory=history.factory.pickled(serializer),
        kept_calls=[call.call.pickled(serializer) for call in history.kept_calls if at_start],
        registry=settings.trainer.registry,
        hook=pickle.dumps(settings.block.hook, 4),
        tape=b"" if at_start else tape,
    )
