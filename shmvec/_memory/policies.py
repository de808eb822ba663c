"""A policy on its way to the workers, and their copy of it."""

from __future__ import annotations

import copy
import dataclasses
import pickle
from typing import Any

from shmvec._memory.serial import Parcel, Serializer


@dataclasses.dataclass
class Weighted(Parcel):
    """A pickle, with its numpy arrays apart."""

    skeleton: bytes
    weights: list[bytes]

    @classmethod
    def seal(cls, policy: Any, serializer: Serializer) -> Weighted:
        buffers: list[pickle.PickleBuffer] = []
        skeleton = serializer.dump(policy, "the policy", phase="rollout", apart=buffers.append)
        return cls(skeleton, [buffer.raw().tobytes() for buffer in buffers])

    def open(self, what: str, buffers: list[bytearray] | None = None) -> Any:
        buffers = list(map(bytearray, self.weights)) if buffers is None else buffers
        return Serializer.load(self.skeleton, what, buffers=buffers, is_policy=True)


class Deep(Parcel):
    """For `workers=0`: each use gets a copy, as it does in a worker."""

    def open(self, what: str) -> Any:
        return copy.deepcopy(self._content)


class Resident:
    """A worker keeps its policy from one rollout to the next. If only arrays have changed in the
    trainer, just those are overwritten.
    """

    _parcel: Weighted | None = None

    def update(self, parcel: Parcel) -> Any:
        if not isinstance(parcel, Weighted):
            return parcel.open("the policy")
        before, self._parcel = self._parcel, None
        if before is not None and before.skeleton == parcel.skeleton and self._holds_its_buffers():
            for buffer, old, new in zip(self._buffers, before.weights, parcel.weights, strict=True):
                if new != old:
                    memoryview(buffer)[:] = new
        else:
            self._buffers: list[bytearray] = list(map(bytearray, parcel.weights))
            self._policy: Any = parcel.open("the policy", self._buffers)
        self._parcel = parcel
        return self._policy

    def _holds_its_buffers(self) -> bool:
        """It may have made copies of its arrays, or put others in their place."""
        for buffer in self._buffers:
            try:
                buffer.append(0)  # Refused while an array lies in it.
            except BufferError:
                continue
            return False
        return True
