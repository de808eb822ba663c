"""`shmvec.check`: finding out by running whether an env repeats, shares a process and resumes."""

from shmvec._check.findings import Findings, check

__all__ = ["Findings", "check"]
