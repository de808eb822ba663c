"""The wording of failures: which env, what it was doing, why, and what to try."""

from __future__ import annotations

import signal
from typing import Any

from shmvec._engine.stacks import crash_stack, live_stack
from shmvec._engine.worker import Worker
from shmvec._transport import system
from shmvec._transport.channel import PEAK_MEMORY
from shmvec._transport.messages import Fault, Phase
from shmvec.errors import EnvError, EnvTimeoutError, ShmVecError, WorkerDiedError

_CALLS = {
    Phase.STEP: "step()",
    Phase.RESET: "reset()",
    Phase.CALL: "a method call",
    Phase.START: "its factory at start",
}
_NATIVE = "Native code crashed: the env's own, or a library or driver under it."
_REASONS = {
    "SIGSEGV": _NATIVE,
    "SIGBUS": _NATIVE,
    "SIGILL": _NATIVE,
    "SIGFPE": _NATIVE,
    "SIGABRT": "Native code called abort(), often after printing why.",
}


class Diagnosis:
    def __init__(self, first_env: int, node: str | None, restarts: bool) -> None:
        """`first_env` is the number that users know this crew's env 0 by."""
        self._first, self._node = first_env, node
        self._survive = (
            "" if restarts else ' To go on after such failures, pass on_failure="restart".'
        )

    def fault(self, worker: Worker, fault: Fault) -> ShmVecError:
        error, k = fault.error, worker.envs.index(fault.env)
        assert error is not None
        facts, where = self._facts(worker, k, fault.phase)
        env, call = facts["env_index"], _CALLS[fault.phase]
        if isinstance(error, EnvError):
            hint = "The traceback is the worker's." + self._advice(fault.phase)
            message = f"env {env} raised in {call} {where}: {error.cause}\n{error.stack}\n{hint}"
        else:
            hint = (
                error.hint or "Make the env return what its spaces declare, or change the spaces."
            )
            message = f"env {env}, in {call} {where}: {error}" + ("" if error.hint else f". {hint}")
        return type(error)(message, **{"cause": str(error), **vars(error), **facts, "hint": hint})

    def timeout(self, worker: Worker, k: int, phase: Phase, name: str, limit: float) -> ShmVecError:
        facts, where = self._facts(worker, k, phase)
        stopped = system.is_stopped(worker.process.pid)
        stack = live_stack(worker, signal.SIGCONT if stopped else None)
        cause = f"did not finish {_CALLS[phase]} within {limit:g} s"
        hint = f"Raise {name} if this is normal.{self._advice(phase)}"
        lines = [f"env {facts['env_index']} {cause} {where}."]
        lines += ["Its process had been stopped by a signal (SIGSTOP)."] * stopped
        lines += [f"It was at:\n{stack}" if stack else "No Python stack could be had."]
        message = "\n".join([*lines, f"The worker was killed. {hint}"])
        return EnvTimeoutError(message, **facts, cause=cause, hint=hint, stack=stack, timeout=limit)

    def slow_call(self, worker: Worker, k: int, phase: Phase, elapsed: float) -> str:
        facts, where = self._facts(worker, k, phase)
        stack = live_stack(worker)
        first = f"env {facts['env_index']} has been in {_CALLS[phase]} for {elapsed:.1f} s {where}"
        return f"{first} and is still running." + (f" It is at:\n{stack}" if stack else "")

    def death(self, worker: Worker, job_phase: Phase) -> ShmVecError:
        activity = worker.channel.activity()
        k, phase, _ = activity or (0, job_phase, 0)
        facts, where = self._facts(worker, k, phase)
        code = worker.process.exitcode or 0
        name = _signal_name(-code) if code < 0 else None
        cause = f"was killed by {name}" if name else f"exited with code {code}"
        memory = max(worker.memory, worker.words[PEAK_MEMORY]) or None
        stack = crash_stack(worker)
        hint = self._reason(worker, name) + self._advice(phase)
        doing = f"in {_CALLS[phase]}" if activity else f"while it waited for {_CALLS[phase]}"
        lines = [f"The worker of env {facts['env_index']} {cause} {doing} {where}."]
        if len(worker.envs) > 1:
            lines += [
                f"It held envs {self._first + worker.envs[0]} to {self._first + worker.envs[-1]}."
            ]
        lines += [f"It was at:\n{stack}"] * bool(stack)
        lines += [f"Its memory had reached {memory / 1e6:,.0f} MB."] if memory else []
        facts.update(signal=name, exit_code=None if name else code, memory=memory, stack=stack)
        return WorkerDiedError("\n".join([*lines, hint]), **facts, cause=cause, hint=hint)

    def unfinished_restart(self, worker: Worker) -> ShmVecError:
        env, hint = self._first + worker.envs[0], "Reset all envs to go on."
        cause = "its worker is gone, and replacing it was interrupted or failed"
        return WorkerDiedError(f"env {env}: {cause}. {hint}", env_index=env, cause=cause, hint=hint)

    @staticmethod
    def _reason(worker: Worker, name: str | None) -> str:
        if worker.process.orphaned:
            return "Something ended shmvec's template process, and workers go with it."
        if name is None:
            return (
                "The env or a library called os._exit() or exit(), or the worker failed to start."
            )
        if name != "SIGKILL":
            return _REASONS.get(name, "Another process, or the env itself, sent that signal.")
        if worker.oom_kills not in (None, system.out_of_memory_kills()):
            return "The out-of-memory killer has been at work. max_worker_memory contains a leak."
        return (
            "SIGKILL comes from the out-of-memory killer, a job scheduler or `kill -9`. "
            "If the env leaks, set max_worker_memory."
        )

    def _advice(self, phase: Phase) -> str:
        return self._survive if phase in (Phase.STEP, Phase.RESET) else ""

    def _facts(self, worker: Worker, k: int, phase: Phase) -> tuple[dict[str, Any], str]:
        channel, pid = worker.channel, worker.process.pid
        episode, steps = channel.episodes[k] + (phase is Phase.RESET), channel.steps[k]
        facts = {"env_index": self._first + worker.envs[k], "phase": phase.label, "pid": pid}
        facts.update(node=self._node, episode=episode, steps=steps)
        where = [f"episode {episode}", f"after {steps:,} steps"] * bool(episode)
        where += [f"worker pid {pid}"] + [f"node {self._node}"] * bool(self._node)
        return facts, f"({', '.join(where)})"


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
