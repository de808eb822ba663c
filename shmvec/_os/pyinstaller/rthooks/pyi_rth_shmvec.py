"""This runs before a frozen app's own script, which a process of shmvec's must never reach."""

import sys

if sys.argv[1:2] == ["--shmvec-process"]:
    from shmvec._os.fresh import enter

    enter()
