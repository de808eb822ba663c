"""Linux, macOS and the BSDs.

Linux has timed semaphore waits, anonymous memory files, affinity and prctl. The portable path needs
none of them: it polls, and uses unlinked temporary files. SHMVEC_PORTABLE=1 forces it.
"""

from shmvec._os.posix.files import SharedFile, lock, make_private, make_room_for_descriptors
from shmvec._os.posix.forking import inherited_files
from shmvec._os.posix.inheritance import Inheritance
from shmvec._os.posix.launch import Launcher, Process, Template, copy_trainer
from shmvec._os.posix.libc import PORTABLE
from shmvec._os.posix.openmp import IdleThreads, brief_spinning
from shmvec._os.posix.resources import (
    affinity,
    available_memory,
    current_core,
    out_of_memory_kills,
    set_affinity,
    usable_cores,
    yield_core,
)
from shmvec._os.posix.semaphores import Bell, Busy, Interrupted, Semaphores
from shmvec._os.posix.signals import (
    around_forks,
    killer_of,
    not_in_forks,
    prepare_worker,
    set_title,
    start_deaf_thread,
    times_slept,
)
