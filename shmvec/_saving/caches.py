"""The entries of a `functools` cache. They are state if the results can change, or were drawn."""

from __future__ import annotations

import collections
import gc
import types
from typing import Any

from shmvec._types import Arguments, Keywords

Entry = tuple[Arguments, Keywords, object]
"""The arguments, the keywords and the result of one call."""


def entries_of(cached: Any) -> list[Entry]:
    held = gc.get_referents(cached)
    table = next(x for x in reversed(held) if type(x) is dict and x is not vars(cached))
    if cached.cache_parameters()["maxsize"] is None:
        pairs = list(table.items())
    else:  # A bounded cache shows the garbage collector each key with its result after it.
        keys = {id(key): key for key in table}
        pairs = []
        for value in (rest := iter(held)):
            if keys.pop(id(value), keys) is not keys:
                pairs.append((value, next(rest)))
    return [(*_arguments(key, cached.cache_parameters()["typed"]), x) for key, x in pairs]


def _arguments(key: object, has_types: bool) -> tuple[Arguments, Keywords]:
    """A key has the arguments, then a mark and each keyword with its value, then any types."""
    if type(key) is not tuple:
        return (key,), {}
    mark = next((n for n, x in enumerate(key) if type(x) is object), None)
    if mark is None:
        return key[: len(key) // (1 + has_types)], {}
    count = (len(key) - 1 - mark * (1 + has_types)) // (2 + has_types)
    keywords = key[mark + 1 :][: 2 * count]
    return key[:mark], dict(zip(keywords[::2], keywords[1::2], strict=True))


def _stand_in(*arguments: object, **keywords: object) -> object:
    return "the results".pop()  # type: ignore[attr-defined]


def refill(cached: Any, entries: list[Entry]) -> None:
    """Only a call adds an entry. Meanwhile, the function has code that returns the results."""
    function: types.FunctionType = cached.__wrapped__
    own, blank = function.__code__, _stand_in.__code__
    results: collections.deque[object] = collections.deque()
    constants = tuple(results if x == "the results" else x for x in blank.co_consts)
    cached.cache_clear()
    function.__code__ = blank.replace(co_consts=constants, co_freevars=own.co_freevars)
    try:
        for arguments, keywords, result in entries:
            results.append(result)
            cached(*arguments, **keywords)
    finally:
        function.__code__ = own
