"""Run envs on the nodes of a Ray cluster, by passing `nodes=RayNodes(count)` to a vector env."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

from shmvec._cluster.node import Node
from shmvec._cluster.remote import LinkLostError, RemoteBackend
from shmvec._engine.runners.base import Backend, Settings
from shmvec._wire.logs import LogEntry
from shmvec.errors import EnvTimeoutError, ShmVecError, _missing_extra

try:
    import ray
except ModuleNotFoundError as error:
    raise _missing_extra("shmvec.cluster", "ray", "ray") from error

__all__ = ["RayNodes"]


@dataclasses.dataclass(frozen=True)
class RayNodes:
    """Ray actors that each run workers for a share of the envs: pass `nodes=RayNodes(count)`.

    Call `ray.init()` before making the vector env.

    Args:
        count: How many actors. They are spread over the cluster.
        cpus: Reserved for each actor, and the most cores that it packs envs onto. With None it
            reserves one CPU and uses all the cores of its machine.
        gpus: Reserved for each actor. Its workers see them in CUDA_VISIBLE_DEVICES.
        resources: Custom resources that each actor needs.
    """

    count: int
    _: dataclasses.KW_ONLY
    cpus: float | None = None
    gpus: float = 0
    resources: Mapping[str, float] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.count, numbers.Integral) or self.count < 1:
            raise ValueError(f"count must be a positive int, not {self.count!r}")
        for name, amount in self._needs().items():
            if not isinstance(amount, numbers.Real) or not float(amount) >= 0:
                raise ValueError(
                    f"the amount of {name} must be a number of 0 or more, not {amount!r}"
                )

    def _needs(self) -> dict[str, float]:
        return {"CPU": 1 if self.cpus is None else self.cpus, "GPU": self.gpus, **self.resources}

    def _backend(self, settings: Settings, tell: Callable[[LogEntry], None]) -> Backend:
        if not ray.is_initialized():
            raise ShmVecError(
                'this program is not connected to a Ray cluster. Call ray.init(address="auto") to '
                "join one that is running, or ray.init() to try it on this machine.",
                phase="start",
            )
        cores = math.ceil(self.cpus) if self.cpus else None
        return RemoteBackend(settings, tell, _RayLinks(self), self.count, cores)


class _Actor:
    """The Ray actor that holds one `Node`."""

    def __init__(self) -> None:
        self._node = Node()

    def where(self) -> str:
        address = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        return f"{ray.get_runtime_context().get_node_id()[:8]} at {address}"

    def serve(self, message: bytes) -> bytes:
        return self._node.serve(message)


_RemoteActor: Any = ray.remote(_Actor)


class _RayLinks:
    """Implements the `Links` protocol with Ray actors."""

    def __init__(self, nodes: RayNodes) -> None:
        self._nodes = nodes

    def place(self, count: int, timeout: float | None) -> list[tuple[object, str]]:
        needs = self._nodes._needs()
        free = ray.available_resources()  # type: ignore[no-untyped-call,unused-ignore]
        options = _RemoteActor.options(
            num_cpus=needs["CPU"],
            num_gpus=needs["GPU"],
            resources=dict(self._nodes.resources),
            scheduling_strategy="SPREAD",
        )
        deadline = perf_counter() + (timeout or math.inf)
        while True:
            actors = [options.remote() for _ in range(count)]
            try:
                left = _for_ray(max(deadline - perf_counter(), 0.01))
                names = ray.get([actor.where.remote() for actor in actors], timeout=left)
                return list(zip(actors, names, strict=True))
            except BaseException as error:
                for actor in actors:
                    self.kill(actor)
                if isinstance(error, ray.exceptions.GetTimeoutError):
                    raise _shortage(count, needs, free, timeout) from None
                if not isinstance(error, ray.exceptions.RayError):
                    raise
                # For some seconds after a node has died, Ray still places actors on it.
                if "node has died" not in str(error):
                    hint = "Every node needs shmvec and the envs' packages installed."
                    message = f"a node could not start: {error}\n{hint}"
                    raise ShmVecError(message, phase="start", hint=hint) from None

    def send(self, actor: Any, message: bytes) -> object:
        return actor.serve.remote(message)

    def answered(self, tickets: list[object], timeout: float) -> list[object]:
        # This returns only one ticket, even if several are done.
        done, rest = ray.wait(tickets, timeout=timeout)
        if done and rest:
            done += ray.wait(rest, num_returns=len(rest), timeout=0)[0]
        return list(done)

    def receive(self, ticket: Any, timeout: float | None) -> bytes | None:
        try:
            reply: bytes = ray.get(ticket, timeout=_for_ray(timeout))
        except ray.exceptions.GetTimeoutError:
            return None
        except ray.exceptions.RayError as error:
            lines = (line.strip() for line in str(error).splitlines() if not line.startswith("\t"))
            raise LinkLostError(" ".join(lines)[:400]) from None
        return reply

    def kill(self, actor: Any) -> None:
        if self.connected():
            ray.kill(actor)

    def connected(self) -> bool:
        """Check this before using Ray, which would start a new cluster after a shutdown."""
        return bool(ray.is_initialized())


def _for_ray(timeout: float | None) -> float | None:
    """Replace a huge timeout with None, because it would overflow Ray's count of milliseconds."""
    return None if timeout is None or timeout > 1e6 else timeout


def _shortage(
    count: int, needs: dict[str, float], free: dict[str, float], timeout: float | None
) -> ShmVecError:
    """Return the error for actors that didn't start in time, naming the resources that lack."""
    short = [
        f"{count * amount:g} {name} ({free.get(name, 0):g} free)"
        for name, amount in needs.items()
        if count * amount > free.get(name, 0)
    ]
    wanted = {name: amount for name, amount in needs.items() if amount}
    cause = (
        f"it lacks {', '.join(short)}"
        if short
        else "no node had all of that free, or started in time"
    )
    hint = "Add nodes, ask for less, or raise start_timeout if the cluster is still growing."
    message = (
        f"the cluster did not provide {count} x {wanted} within {timeout:g} s: {cause}. {hint}"
    )
    return EnvTimeoutError(message, phase="start", cause=cause, hint=hint, timeout=timeout)
