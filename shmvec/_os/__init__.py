"""The operating system. No other part of shmvec makes a call that differs between systems."""

import sys

from shmvec._os.common import (
    STATUS_BYTES,
    busy_time_of,
    cpu_time_of,
    memory_at,
    memory_of,
    own_memory_of,
    plug_standard_descriptors,
    poll,
)
from shmvec._os.ordering import ordered as ordered

if sys.platform == "win32":
    from shmvec._os import windows as _system
else:
    from shmvec._os import posix as _system

PORTABLE = _system.PORTABLE
Bell = _system.Bell
Busy = _system.Busy
IdleThreads = _system.IdleThreads
Inheritance = _system.Inheritance
Interrupted = _system.Interrupted
Launcher = _system.Launcher
Process = _system.Process
Semaphores = _system.Semaphores
SharedFile = _system.SharedFile
Template = _system.Template
affinity = _system.affinity
around_forks = _system.around_forks
available_memory = _system.available_memory
brief_spinning = _system.brief_spinning
copy_trainer = _system.copy_trainer
current_core = _system.current_core
inherited_files = _system.inherited_files
killer_of = _system.killer_of
lock = _system.lock
make_private = _system.make_private
make_room_for_descriptors = _system.make_room_for_descriptors
not_in_forks = _system.not_in_forks
out_of_memory_kills = _system.out_of_memory_kills
prepare_worker = _system.prepare_worker
set_affinity = _system.set_affinity
set_title = _system.set_title
start_deaf_thread = _system.start_deaf_thread
times_slept = _system.times_slept
usable_cores = _system.usable_cores
yield_core = _system.yield_core

__all__ = [
    "STATUS_BYTES",
    "busy_time_of",
    "cpu_time_of",
    "memory_at",
    "memory_of",
    "own_memory_of",
    "plug_standard_descriptors",
    "poll",
]
