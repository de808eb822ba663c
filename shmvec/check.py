"""Find out whether an env repeats, shares a process and resumes, and what will be slow.

The exit code is 0 if all three hold, 1 if one doesn't or the env fails, and 2 for bad arguments.
"""

from __future__ import annotations

import argparse
import sys
import types

from shmvec._advice.findings import check
from shmvec._naming import add_env_arguments, factory_for


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m shmvec.check", description=__doc__)
    add_env_arguments(parser)
    parser.add_argument(
        "--timeout", type=float, metavar="SECONDS", help="for one step, reset or start of the env"
    )
    return parser


def _main() -> int:
    parser = _parser()
    arguments = parser.parse_args()
    names = ("step_timeout", "reset_timeout", "start_timeout")
    timeouts = {} if arguments.timeout is None else dict.fromkeys(names, arguments.timeout)
    try:
        factory = factory_for(arguments.env, **arguments.env_kwargs)
    except ImportError as error:
        parser.error(f"can't find {arguments.env!r}: {error}")
    try:
        findings = check(factory, **timeouts)
    except Exception as error:
        report = error.__cause__ if hasattr(error.__cause__, "env_index") else error
        print(f"{type(report).__name__}: {report}", file=sys.stderr)
        return 1
    print(findings)
    return int(not (findings.repeats and findings.packs and findings.resumes))


class _CallableModule(types.ModuleType):
    """Importing this module replaces the function `shmvec.check`, so it has to stand in for it."""

    __call__ = staticmethod(check)


if __name__ == "__main__":
    sys.exit(_main())
sys.modules[__name__].__class__ = _CallableModule
