"""Judging from source code whether the script is why a variable differs between two processes.

A variable also differs if it holds a time stamp, or if it is a counter or a cache and the trainer
has run an env. This is an estimate from names alone. It is made only once a difference is found.
"""

from __future__ import annotations

import ast
import functools
import linecache
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from shmvec._protocol.messages import Digest, ScriptState

_ENV_METHODS = {"__init__", "__call__", "reset", "step", "render", "close", "seed"}
_MUTATORS = {"add", "append", "clear", "extend", "insert", "pop", "remove", "setdefault", "update"}
# What is computed from one of these may differ from one import to the next.
_VOLATILE = """
    time time_ns monotonic perf_counter ctime strftime now utcnow today random default_rng secrets
    urandom rand randn randint choice uniform shuffle uuid1 uuid4 id hash getpid current_process
    gethostname mkdtemp mkstemp TemporaryDirectory environ getenv getcwd __file__ modules env_index
    cpu_count listdir glob
"""
_Function = ast.FunctionDef | ast.AsyncFunctionDef


class _Code(NamedTuple):
    """One function, or the rest of a file."""

    name: str
    words: set[str]
    writes: set[str]
    counts: set[str]
    """The variables that it changes with an operator such as `+=`."""


class Blame:
    def __init__(self, trainer: ScriptState, imported: Collection[str]) -> None:
        """The modules that the worker hasn't `imported` count as parts of the script."""
        self._trainer = trainer
        self._texts = {k: "".join(linecache.getlines(x)) for k, x in trainer.files.items()}
        self._of_envs = [text for name, text in self._texts.items() if name in imported]
        self._helpers = [text for name, text in self._texts.items() if name not in imported]

    def is_on_the_script(self, module: str, label: str, own: Digest, *, is_new: bool) -> bool:
        """`own` is the worker's digest. With `is_new`, only the trainer has this variable."""
        name, theirs = label.rpartition(".")[2], self._trainer.digests[module][label]
        writers = [x for x in _mentioning([name], self._of_envs) if x.name and name in x.writes]
        names = [name, *(x.name for x in writers if x.name not in _ENV_METHODS)]
        script = [code for text in self._trainer.sources for code in _read(text)]
        script += _mentioning(names, self._helpers)
        script = [code for code in script if code.name not in _ENV_METHODS]
        if any(name in code.writes for code in script):
            return True
        words = {word for code in script for word in code.words} - _ENV_METHODS
        if writers:  # It is a setting if the script calls a function that sets it.
            callers = [x for x in _mentioning(names, self._of_envs) if x.name in words]
            called = words.union(*(x.words for x in callers)) - _ENV_METHODS
            return any(x.name in called and name not in x.counts for x in writers)
        if name in _volatile(self._texts.get(module, "")):
            return False
        if name in words:
            return True
        if theirs.is_code:
            return not is_new
        return not (is_new or name.startswith("_") or _has_only_grown(own, theirs))


def _has_only_grown(one: Digest, other: Digest) -> bool:
    if one.parts is None or other.parts is None:
        return False
    return one.parts <= other.parts or other.parts <= one.parts


def _mentioning(names: list[str], texts: Iterable[str]) -> list[_Code]:
    """Only a file that has one of the names is parsed, as that takes far longer than a search."""
    return [code for text in texts if any(x in text for x in names) for code in _read(text)]


@functools.lru_cache(maxsize=64)
def _parse(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):  # A native module, or a notebook's cell with magics.
        return ast.Module([], [])


@functools.lru_cache(maxsize=64)
def _read(text: str) -> list[_Code]:
    tree = _parse(text)
    functions = (x for x in ast.walk(tree) if isinstance(x, _Function))
    return [_summarize("", tree), *(_summarize(x.name, x) for x in functions)]


def _summarize(name: str, root: ast.AST) -> _Code:
    nodes = list(_own_nodes(root))
    code = _Code(name, set(_words(nodes)), set(), set())
    declared = {name for x in nodes if isinstance(x, ast.Global) for name in x.names}
    for node in nodes:
        if isinstance(node, ast.AugAssign):
            code.counts.update(_path(node.target))
        elif isinstance(node, ast.Attribute) and node.attr in _MUTATORS:
            code.writes.update(_path(node.value))
        elif not isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            continue
        elif isinstance(node, ast.Name):
            code.writes.update(declared & {node.id})
        elif not (isinstance(node, ast.Attribute) and _path(node.value) == ["self"]):
            code.writes.update(_path(node))
    return code


def _own_nodes(root: ast.AST) -> Iterator[ast.AST]:
    for node in ast.iter_child_nodes(root):
        if not isinstance(node, _Function):
            yield node
            yield from _own_nodes(node)


def _words(nodes: Iterable[ast.AST]) -> Iterator[str]:
    for node in nodes:
        for field in ("id", "attr", "name", "arg", "value"):
            if isinstance(word := getattr(node, field, None), str):
                yield word


def _path(node: ast.AST) -> list[str]:
    """The names in a target such as `a.b[key].c`."""
    if isinstance(node, ast.Attribute):
        return [*_path(node.value), node.attr]
    if isinstance(node, ast.Subscript):
        return _path(node.value)
    return [node.id] if isinstance(node, ast.Name) else []


def _volatile(text: str) -> set[str]:
    """The names that a module computes from the time, from chance or from its process."""
    volatile = set(_VOLATILE.split())
    for node in _own_nodes(_parse(text)):
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
            used = (x for x in ast.walk(node.value) if isinstance(x, ast.Name | ast.Attribute))
            if not volatile.isdisjoint(_words(used)):
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                volatile.update(_words(x for target in targets for x in ast.walk(target)))
    return volatile
