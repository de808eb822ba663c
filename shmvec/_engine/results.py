"""The trainer's view of the ring."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from shmvec._transport.layout import Array
from shmvec._transport.records import RecordReader
from shmvec._transport.ring import HAS_FINAL_RECORD, Lane, Ring
from shmvec._transport.serial import Serializer


class Results:
    def __init__(self, ring: Ring, serializer: Serializer) -> None:
        self.ring, self.records = ring, RecordReader(ring, serializer)
        self._layout = ring.spec.observation
        self._is_array, self._has_objects = self._layout.is_array, self._layout.has_objects

    def observations(self, arrays: list[Array], envs: Sequence[int]) -> Any:
        """A batch nested like the space. Each object leaf is a tuple with an item for each env."""
        if self._is_array:
            return arrays[0]
        rows = (
            [self.records.objects(Lane.OBJECTS, env) for env in envs] if self._has_objects else []
        )
        return self._layout.merge(arrays, list(zip(*rows, strict=True)))

    def final_observation(self, env: int, mark: int) -> Any:
        if mark & HAS_FINAL_RECORD:
            return self.records.read(Lane.FINAL, env)
        if self._is_array:
            return self.ring.final[0][env, ...].copy()
        return self._layout.join([array[env, ...].copy() for array in self.ring.final])
