"""The settings that a child of the trainer would inherit, and that a template's fork lacks."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import resource
import signal

from shmvec._os.posix.libc import kernel_file
from shmvec._os.posix.resources import affinity, set_affinity
from shmvec._os.posix.signals import WARNINGS, ignore

_LIMITS = [getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")]


@dataclasses.dataclass
class Inheritance:
    """The trainer captures these settings, and each worker adopts them."""

    cores: list[int]
    limits: dict[int, tuple[int, int]]
    umask: int
    priority: int
    handled: list[int]
    """The warning signals that the trainer survives. Workers must too, for it to save."""

    @classmethod
    def capture(cls) -> Inheritance:
        return cls(
            cores=affinity(),
            limits={limit: resource.getrlimit(limit) for limit in _LIMITS},
            umask=_umask(),
            priority=os.getpriority(os.PRIO_PROCESS, 0),
            handled=_handled(),
        )

    def adopt(self) -> None:
        set_affinity(self.cores)
        os.umask(self.umask)
        for number in WARNINGS:
            signal.signal(number, ignore if number in self.handled else signal.SIG_DFL)
        for limit, values in self.limits.items():
            with contextlib.suppress(ValueError, OSError):  # Only root may raise a hard limit.
                resource.setrlimit(limit, values)
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, 0, self.priority)

    def note_handlers(self) -> None:
        """Called in the trainer, which may have set handlers since `capture`."""
        self.handled = _handled()

    def ignore_handled(self) -> None:
        """Called in a running worker. A handler that an env has set is left alone."""
        for number in self.handled:
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, ignore)


def _handled() -> list[int]:
    return [number for number in WARNINGS if signal.getsignal(number) != signal.SIG_DFL]


def _umask() -> int:
    """Return the umask. /proc is tried first, as the portable way changes it for a moment."""
    if text := kernel_file("/proc/self/status").partition("\nUmask:")[2]:
        return int(text.split()[0], 8)
    mask = os.umask(0o077)
    os.umask(mask)
    return mask
