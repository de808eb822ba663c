"""A checkpoint as users hold it: a dict of "format", "version", "crc32" and "payload".

The payload is a pickle of a dict with "facts" that must match, and the state. For envs that is
"envs", the "tables" of their large arrays, the pool's "in_flight" and "ready", and "is_whole",
which is False if the user has chosen some of the envs.
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from shmvec._formats import migration, stored_calls
from shmvec._types import Namespace, StateDict
from shmvec._wire.serial import Serializer
from shmvec.errors import CheckpointError

_FORMAT, _VERSION = "shmvec-checkpoint", 3
_COUNTS = "number of envs", "number of rows"


def pack(facts: Mapping[str, object], **content: object) -> StateDict:
    payload = Serializer("cloudpickle").dump_result({"facts": facts, **content}, "the checkpoint")
    return {
        "format": _FORMAT,
        "version": _VERSION,
        "crc32": zlib.crc32(payload),
        "payload": payload,
    }


def unpack(state: object, facts: Mapping[str, object], *, is_for_all: bool) -> Namespace:
    """Return the content in today's form. The count of envs matters only to a whole checkpoint."""
    if not isinstance(state, dict) or state.get("format") != _FORMAT:
        raise CheckpointError(f"this is not the state_dict() of a shmvec env: {state!r:.60}")
    if (version := state.get("version")) not in (1, 2, _VERSION):
        raise CheckpointError(f"the checkpoint has version {version!r}; upgrade shmvec to load it")
    payload = state.get("payload")
    if not isinstance(payload, bytes) or zlib.crc32(payload) != state.get("crc32"):
        raise CheckpointError("the checkpoint is damaged: its checksum doesn't match")
    content: Namespace = unpickle(payload, "the checkpoint")
    migration.upgrade_checkpoint(content, version)
    content["is_whole"] &= is_for_all
    for name, own in facts.items():
        saved = content["facts"].get(name)
        if saved != own and (content["is_whole"] or name not in _COUNTS):
            raise CheckpointError(f"the checkpoint's {name} is {saved}, but this env's is {own}")
    return content


def unpickle(data: bytes, what: str) -> Any:
    try:
        return stored_calls.StoredCallUnpickler(data).load()
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise CheckpointError(f"{what} could not be unpickled ({cause})", cause=cause) from error


def sources(count: int, targets: Sequence[int]) -> dict[int, int]:
    """Return, for each env that is to be loaded, the position of its state among `count` states."""
    if count not in (1, len(targets)):
        raise CheckpointError(
            f"the checkpoint holds {count} envs, and {len(targets)} are to be loaded. Name as many "
            "as it holds, or save one env to copy it into several."
        )
    if len(set(targets)) < len(targets):
        raise CheckpointError(f"an env can be loaded only once, but the indices are {targets}")
    return {env: position % count for position, env in enumerate(targets)}
