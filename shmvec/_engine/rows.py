"""Copying rows from one ring to another, on a different machine."""

from __future__ import annotations

import dataclasses
from typing import Any

from shmvec._engine.results import Results
from shmvec._transport.ring import DONE, Lane, Ring


def export_actions(ring: Ring, envs: list[int]) -> list[Any]:
    return [array[envs] for array in (ring.action_codes.T, *ring.actions)]


def import_actions(ring: Ring, envs: list[int], actions: list[Any]) -> None:
    for array, rows in zip((ring.action_codes.T, *ring.actions), actions, strict=True):
        array[envs] = rows


@dataclasses.dataclass
class Rows:
    """The results of some envs. Pickles stay as they are: only the trainer knows their classes."""

    envs: list[int]
    observations: list[Any]
    rewards: Any
    marks: Any
    finals: list[Any] | None
    records: tuple[Any, Any] | None
    forms: list[Any]
    pickles: dict[tuple[int, int], bytes]

    @classmethod
    def export(cls, results: Results, envs: list[int], forms_sent: int) -> Rows:
        ring, reader = results.ring, results.records
        schemas, marks = list(reader.schemas.values()), ring.marks[envs]
        ended = [env for env, mark in zip(envs, marks.tolist(), strict=True) if mark & DONE]
        longest = max((schema.struct.size for schema in schemas), default=0)
        keys = [(lane, env) for lane in Lane for env in envs] if reader.pickles else []
        return cls(
            envs,
            [array[envs] for array in ring.slots[0]],
            ring.rewards[envs],
            marks,
            [array[ended] for array in ring.final] if ended else None,
            (ring.schema_ids[:, envs], ring.records[:, envs, :longest]) if schemas else None,
            [schema.form for schema in schemas[forms_sent:]],
            {key: reader.pickles.pop(key) for key in keys if key in reader.pickles},
        )

    def store(self, results: Results, first_env: int, slot: int) -> None:
        ring, envs = results.ring, [first_env + env for env in self.envs]
        for array, rows in zip(ring.slots[slot], self.observations, strict=True):
            array[envs] = rows
        ring.rewards[envs], ring.marks[envs] = self.rewards, self.marks
        if self.finals is not None:
            ended = [
                env for env, mark in zip(envs, self.marks.tolist(), strict=True) if mark & DONE
            ]
            for array, rows in zip(ring.final, self.finals, strict=True):
                array[ended] = rows
        if self.records is not None:
            ring.schema_ids[:, envs], records = self.records
            ring.records[:, envs, : records.shape[2]] = records
        pickles = {(lane, first_env + env): data for (lane, env), data in self.pickles.items()}
        results.records.learn(self.forms, pickles)
