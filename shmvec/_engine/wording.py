"""The wording of failures: which env, what it was doing, why, and what to try."""

from __future__ import annotations

from shmvec import _os
from shmvec._engine.runners.watch import timeout_name
from shmvec._types import Keywords
from shmvec._wire.counters import Phase
from shmvec._wire.jobs import Cause, Failure
from shmvec._wire.serial import FORK_HINT
from shmvec.errors import ClosedError, EnvError, EnvTimeoutError, ShmVecError, WorkerDiedError
from shmvec.options import _Options

_CALLS = {
    Phase.STEP: "step()",
    Phase.RESET: "reset()",
    Phase.CALL: "a method call",
    Phase.START: "its factory at start",
    Phase.CLOSE: "close()",
    Phase.ROLLOUT: "the policy",
    Phase.EVALUATE: "an episode",
}
_NATIVE = "Native code crashed: the env's own, or a library or driver under it."
_REASONS = {
    "SIGSEGV": _NATIVE,
    "SIGBUS": _NATIVE,
    "SIGILL": _NATIVE,
    "SIGFPE": _NATIVE,
    "SIGABRT": "Native code called abort(), often after printing why.",
}
_RESET = "Reset all envs to go on."


def error_for(failure: Failure, options: _Options) -> ShmVecError:
    """Return the exception that tells the user about a failure."""
    can_restart = not options.restarts and failure.phase in (Phase.STEP, Phase.RESET)
    advice = ' To go on after such failures, pass on_failure="restart".' if can_restart else ""
    return _WORDS[failure.cause](failure, advice)


def _raised(failure: Failure, advice: str) -> ShmVecError:
    error, call, where = failure.error, _CALLS[failure.phase], _where(failure)
    assert error is not None
    if type(error) is EnvError:
        hint = f"The traceback is the worker's.{_remedy(error)}{advice}"
        message = (
            f"env {failure.env} raised in {call} {where}: {error.cause}\n{error.stack}\n{hint}"
        )
    else:
        who = "the policy" if failure.phase is Phase.ROLLOUT else "the env"
        hint = error.hint or f"Make {who} return what the spaces declare, or change the spaces."
        message = f"env {failure.env}, in {call} {where}: {error}"
        message += "" if error.hint else f". {hint}"
    facts = {"cause": str(error), **vars(error), **_facts(failure), "hint": hint}
    return type(error)(message, **facts)


def _remedy(error: EnvError) -> str:
    if "BdbQuit" in str(error.cause):
        return " A worker has no terminal: pass workers=0 to debug envs."
    if "'__main__'" in str(error.cause):
        return f" Workers don't run your script. {FORK_HINT}"
    return ""


def _hung(failure: Failure, advice: str) -> ShmVecError:
    cause = f"did not finish {_CALLS[failure.phase]} within {failure.seconds:g} s"
    hint = f"Raise {timeout_name(failure.phase)} if this is normal.{advice}"
    lines = [f"env {failure.env} {cause} {_where(failure)}."]
    if failure.was_stopped:
        lines.append("Its process had been stopped by a signal (SIGSTOP).")
    lines.append(
        f"It was at:\n{failure.stack}" if failure.stack else "No Python stack could be had."
    )
    lines.append(f"The worker was killed. {hint}")
    facts = {**_facts(failure), "stack": failure.stack, "timeout": failure.seconds}
    return EnvTimeoutError("\n".join(lines), **facts, cause=cause, hint=hint)


def _died(failure: Failure, advice: str) -> ShmVecError:
    code, block, call = failure.exit_code or 0, failure.block, _CALLS[failure.phase]
    name = _os.killer_of(code)
    cause = f"was killed by {name}" if name else f"exited with code {code}"
    hint = _reason(failure, name) + advice
    doing = f"in {call}" if failure.in_call else f"while it waited for {call}"
    lines = [f"The worker of env {failure.env} {cause} {doing} {_where(failure)}."]
    if len(block) > 1:
        lines.append(f"It held envs {block[0]} to {block[-1]}.")
    if failure.stack:
        lines.append(f"It was at:\n{failure.stack}")
    if failure.memory:
        lines.append(f"Its memory had reached {failure.memory / 1e6:,.0f} MB.")
    facts = {**_facts(failure), "stack": failure.stack, "memory": failure.memory}
    facts.update(signal=name, exit_code=None if name else code)
    return WorkerDiedError("\n".join([*lines, hint]), **facts, cause=cause, hint=hint)


def _reason(failure: Failure, signal_name: str | None) -> str:
    if failure.was_orphaned:
        return "Something ended shmvec's template process, and workers go with it."
    if signal_name is None and failure.phase is Phase.START and not failure.in_call:
        return (
            'The worker failed to start; see its output above. With start_method="spawn" or '
            '"forkserver" it runs your script, which then needs `if __name__ == "__main__":`.'
        )
    if signal_name is None:
        return "The env or a library called os._exit() or exit()."
    if signal_name.startswith("exception"):
        return _NATIVE
    if signal_name != "SIGKILL":
        return _REASONS.get(signal_name, "Another process, or the env itself, sent that signal.")
    if failure.out_of_memory:
        return "The out-of-memory killer has been at work. max_worker_memory contains a leak."
    return (
        "SIGKILL comes from the out-of-memory killer, a job scheduler or `kill -9`. "
        "If the env leaks, set max_worker_memory."
    )


def _node_lost(failure: Failure, advice: str) -> ShmVecError:
    cause, block = f"node {failure.node} was lost", failure.block
    hint = advice and 'To rebuild its envs elsewhere, pass on_failure="restart".'
    message = (
        f"{cause} in {failure.phase.label}, and with it env {block[0]} to env {block[-1]}. "
        f"{failure.text} {hint}"
    )
    return WorkerDiedError(message.strip(), **_facts(failure), cause=cause, hint=hint)


def _gone(failure: Failure, _advice: str) -> ShmVecError:
    cause = "its worker is gone after an earlier failure"
    message = f"env {failure.env}: {cause}. {_RESET}"
    return WorkerDiedError(message, **_facts(failure), cause=cause, hint=_RESET)


def _interrupted(failure: Failure, _advice: str) -> ShmVecError:
    cause = f"an interrupt left {_CALLS[failure.phase]} half done, as workers=0 can't prevent"
    return ShmVecError(f"{cause}. {_RESET}", phase=failure.phase.label, cause=cause, hint=_RESET)


_WORDS = {
    Cause.RAISED: _raised,
    Cause.HUNG: _hung,
    Cause.DIED: _died,
    Cause.NODE_LOST: _node_lost,
    Cause.GONE: _gone,
    Cause.INTERRUPTED: _interrupted,
}


def slow_call(failure: Failure) -> str:
    call, where = _CALLS[failure.phase], _where(failure)
    text = f"env {failure.env} has been in {call} for {failure.seconds:.1f} s {where}"
    return f"{text} and is still running." + (
        f" It is at:\n{failure.stack}" if failure.stack else ""
    )


def outgrown(options: _Options) -> str:
    return f"The worker outgrew max_worker_memory ({options.max_worker_memory:,.0f} bytes)."


def summary(error: ShmVecError) -> str:
    """Return the text for `info["failure"]`."""
    return f"{type(error).__name__}: {error}"


def needs_reset(failure: ShmVecError) -> ShmVecError:
    cause = str(failure).partition("\n")[0]
    message = f"this env needs a reset() after this: {cause}\n{_RESET}"
    return ShmVecError(message, cause=cause, env_index=failure.env_index, hint=_RESET)


class PendingErrors:
    """The errors for misusing the `*_async` and `*_wait` methods. A face may have its own."""

    @staticmethod
    def already_pending(method: str, phase: Phase) -> Exception:
        if phase is Phase.STEP and method in ("step", "step_async"):
            return ShmVecError("a step is already pending: call step_wait() or reset() first")
        return ShmVecError(f"wait for the pending {phase.label} before {method}()")

    @staticmethod
    def nothing_pending(phase: Phase) -> Exception:
        name = phase.label
        return ShmVecError(f"{name}_wait() was called with no {name}_async() before it")

    @staticmethod
    def timed_out(phase: Phase, timeout: float) -> Exception:
        return TimeoutError(f"{phase.label}_wait() has timed out after {timeout} s")


def reentered() -> ShmVecError:
    return ShmVecError(
        "this env is in the middle of another call. In a signal handler, only set a flag."
    )


def needs_workers(options: list[str]) -> str:
    return f"with workers=0 the envs run in this process, so {', '.join(options)} can't apply"


def half_done() -> ShmVecError:
    return ShmVecError("an interrupt left this call half done, as workers=0 can't prevent")


def closed(where: str) -> ShmVecError:
    hint = "Make a new one, or move that close()."
    return ClosedError(f"this env was closed at {where}. {hint}", closed_at=where, hint=hint)


def forked(owner: int) -> ShmVecError:
    cause = f"this env belongs to process {owner}, and can't be used in a forked child of it"
    hint = "Make a new one in the child."
    return ShmVecError(f"{cause}. {hint}", cause=cause, hint=hint)


def _facts(failure: Failure) -> Keywords:
    return {
        "env_index": failure.env,
        "phase": failure.phase.label,
        "pid": failure.pid,
        "node": failure.node,
        "episode": failure.episode,
        "steps": failure.steps,
    }


def _where(failure: Failure) -> str:
    """Return the episode, step count and process of a failure, in parentheses."""
    parts = []
    if failure.episode:
        parts += [f"episode {failure.episode}", f"after {failure.episode_steps:,} steps"]
        if failure.steps != failure.episode_steps:
            parts.append(f"{failure.steps:,} in all")
    parts.append(f"worker pid {failure.pid}")
    if failure.node:
        parts.append(f"node {failure.node}")
    return f"({', '.join(parts)})"
