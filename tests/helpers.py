import contextlib
import logging
import os
import re
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import numpy as np
import psutil

ROOT = Path(__file__).parent.parent


def examples(count):
    """Return how many examples Hypothesis should try. With `--quick`, it is a fifth of `count`."""
    from hypothesis import settings  # Workers import this module too, and don't need Hypothesis.

    return count * settings.default.max_examples // 100


def wait_until(condition, timeout=20):
    deadline = time.monotonic() + timeout
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _is_worker(process):
    """On Linux, one that has opened shmvec's semaphores, whatever it is called or started by."""
    if sys.platform == "win32":
        return "shmvec._os.fresh" in " ".join(process.cmdline())
    return "/dev/shm/sem.sv" in Path(f"/proc/{process.pid}/maps").read_text()


def workers_left(trainer):
    left = []
    for child in trainer.children(recursive=True):
        with contextlib.suppress(OSError, psutil.Error):
            if _is_worker(child):
                left.append(child.pid)
    return left


def parent_of(worker):
    """Return a worker's template, or the trainer. An orphan's parent isn't ours to signal."""
    parent, trainer = psutil.Process(worker.pid).parent(), psutil.Process()
    assert trainer in (parent, *parent.parents())
    return parent


def semaphore_names():
    return {name for name in os.listdir("/dev/shm") if name.startswith("sem.sv")}


def no_semaphore_stays():
    """Tests that run beside this one hold a name for a moment, so each must go, not all at once."""
    names = semaphore_names()
    return wait_until(lambda: not names & semaphore_names())


@contextlib.contextmanager
def start_python(*arguments, **keywords):
    environ = {**os.environ, "PYTHONPATH": str(ROOT), **keywords.pop("env", {})}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [*keywords.pop("under", ()), sys.executable, "-u", *map(str, arguments)]
    with subprocess.Popen(command, text=True, env=environ, **pipes, **keywords) as process:
        try:
            yield process
        finally:
            process.kill()


def run_python(*arguments, input="", **keywords):
    with start_python(*arguments, **keywords) as process:
        output = process.communicate(input, timeout=800)
    return subprocess.CompletedProcess(arguments, process.returncode, *output)


def script(folder, code):
    path = folder / "script.py"
    path.write_text(textwrap.dedent(code))
    return path


def assert_same(found, expected, where="value"):
    """Equal in type, dtype, shape, key order and value."""
    assert type(found) is type(expected), where
    if isinstance(expected, dict):
        assert list(found) == list(expected), where
        for key in expected:
            assert_same(found[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, np.ndarray) and expected.dtype != object:
        np.testing.assert_array_equal(found, expected, err_msg=where, strict=True)
    elif isinstance(expected, list | tuple | np.ndarray):
        assert len(found) == len(expected), where
        for i, pair in enumerate(zip(found, expected, strict=True)):
            assert_same(*pair, f"{where}[{i}]")
    else:
        assert found == expected or (found != found and expected != expected), where


@contextlib.contextmanager
def handling(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


def python_of(page):
    return "\n".join(re.findall(r"(?s)```python\n(.*?)```", page.read_text()))


def weights_of(model):
    return {name: x.tolist() for name, x in model.policy.state_dict().items()}


@contextlib.contextmanager
def threads_that_log(path):
    logger, stop = logging.getLogger("busy"), threading.Event()
    logger.propagate = False
    logger.addHandler(handler := logging.FileHandler(path))
    with open(os.devnull, "w") as file:

        def chatter():
            while not stop.wait(1e-4):
                logger.error("from a thread")
                print("x" * 9000, file=file, flush=True)

        threads = [threading.Thread(target=chatter) for _ in range(3)]
        for thread in threads:
            thread.start()
        try:
            yield logger, file
        finally:
            stop.set()
            for thread in threads:
                thread.join()
            logger.removeHandler(handler), handler.close()
