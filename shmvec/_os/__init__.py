"""The operating system. No other part of shmvec makes a call that differs between systems.

Linux has timed semaphore waits, anonymous memory files, affinity and prctl. The portable path needs
none of them: it polls, and uses unlinked temporary files. SHMVEC_PORTABLE=1 forces it.
"""

from shmvec._os.cores import (
    affinity,
    current_core,
    set_affinity,
    usable_cores,
    yield_core,
)
from shmvec._os.files import SharedFile, make_private, plug_standard_descriptors
from shmvec._os.inheritance import Inheritance
from shmvec._os.launch import Launcher, Process
from shmvec._os.libc import PORTABLE
from shmvec._os.memory import available_memory, memory_of, out_of_memory_kills, own_memory_of
from shmvec._os.semaphores import Bell, Busy, Interrupted, Semaphores, poll
from shmvec._os.signals import (
    around_forks,
    end_children,
    prepare_worker,
    set_title,
    start_deaf_thread,
    times_slept,
)
from shmvec._os.status import STATUS_BYTES

__all__ = [
    "PORTABLE",
    "STATUS_BYTES",
    "Bell",
    "Busy",
    "Inheritance",
    "Interrupted",
    "Launcher",
    "Process",
    "Semaphores",
    "SharedFile",
    "affinity",
    "around_forks",
    "available_memory",
    "current_core",
    "end_children",
    "make_private",
    "memory_of",
    "out_of_memory_kills",
    "own_memory_of",
    "plug_standard_descriptors",
    "poll",
    "prepare_worker",
    "set_affinity",
    "set_title",
    "start_deaf_thread",
    "times_slept",
    "usable_cores",
    "yield_core",
]
