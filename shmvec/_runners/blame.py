"""Deciding whether the user's script is the reason why a variable differs in a worker.

A variable may differ for harmless reasons: it holds a time stamp, or it is a counter or a cache and
the trainer has run an env. To tell these cases apart, this module searches source code for the
variable's name, so the answer is an estimate. It runs only after patches.py finds a difference.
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
# A value that is computed from one of these names may differ from one import to the next.
_VOLATILE = """
    time time_ns monotonic perf_counter ctime strftime now utcnow today random default_rng secrets
    urandom rand randn randint choice uniform shuffle uuid1 uuid4 id hash getpid current_process
    gethostname mkdtemp mkstemp TemporaryDirectory environ getenv getcwd __file__ modules env_index
    cpu_count listdir glob
"""
_Function = ast.FunctionDef | ast.AsyncFunctionDef


class _Code(NamedTuple):
    """The names that one function uses and assigns. A file's top level has the name ""."""

    name: str
    words: set[str]
    writes: set[str]
    counts: set[str]
    """The variables that the code changes with an operator such as `+=`."""


class Blame:
    """Searches the script and the envs' modules for the code that sets a variable."""

    def __init__(self, trainer: ScriptState, imported: Collection[str]) -> None:
        """`imported` names the worker's modules. All other modules count as part of the script."""
        self._trainer = trainer
        self._texts = {k: "".join(linecache.getlines(x)) for k, x in trainer.files.items()}
        self._of_envs = [text for name, text in self._texts.items() if name in imported]
        self._helpers = [text for name, text in self._texts.items() if name not in imported]

    def was_changed_by_script(self, module: str, label: str, own: Digest, *, is_new: bool) -> bool:
        """Return whether the script probably changed the variable `label` of `module`.

        `own` is the worker's digest of the variable. `is_new` says that only the trainer has it.
        """
        name, theirs = label.rpartition(".")[2], self._trainer.digests[module][label]
        writers = [x for x in _mentioning([name], self._of_envs) if x.name and name in x.writes]
        names = [name, *(x.name for x in writers if x.name not in _ENV_METHODS)]
        script = [code for text in self._trainer.sources for code in _summaries(text)]
        script += _mentioning(names, self._helpers)
        script = [code for code in script if code.name not in _ENV_METHODS]
        if any(name in code.writes for code in script):
            return True
        words = {word for code in script for word in code.words} - _ENV_METHODS
        # The envs' own modules set the variable. The script is the cause only if it calls one of
        # the functions that do so, and the variable is not a counter.
        if writers:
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
    """Return whether one container has all the items of the other, as a growing cache does."""
    if one.item_checksums is None or other.item_checksums is None:
        return False
    return one.item_checksums <= other.item_checksums or other.item_checksums <= one.item_checksums


def _mentioning(names: list[str], texts: Iterable[str]) -> list[_Code]:
    """Summarize the files that contain one of the names. Parsing the others would waste time."""
    return [code for text in texts if any(x in text for x in names) for code in _summaries(text)]


@functools.lru_cache(maxsize=64)
def _parse(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):  # A native module, or a notebook's cell with magics.
        return ast.Module([], [])


@functools.lru_cache(maxsize=64)
def _summaries(text: str) -> list[_Code]:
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
    """Return the names in an assignment's target: a, b and c for `a.b[key].c`."""
    if isinstance(node, ast.Attribute):
        return [*_path(node.value), node.attr]
    if isinstance(node, ast.Subscript):
        return _path(node.value)
    return [node.id] if isinstance(node, ast.Name) else []


def _volatile(text: str) -> set[str]:
    """Return the names whose values depend on the time, on chance or on the process."""
    volatile = set(_VOLATILE.split())
    for node in _own_nodes(_parse(text)):
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
            used = (x for x in ast.walk(node.value) if isinstance(x, ast.Name | ast.Attribute))
            if not volatile.isdisjoint(_words(used)):
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                volatile.update(_words(x for target in targets for x in ast.walk(target)))
    return volatile
