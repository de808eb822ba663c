"""How the commands name an env: by its id or its factory, with keywords in JSON."""

from __future__ import annotations

import argparse
import functools
import importlib
import importlib.util
import json
import pkgutil
from typing import Any

import gymnasium

from shmvec._types import Factory, Keywords


def add_env_arguments(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    optional: Keywords = {} if default is None else {"nargs": "?", "default": default}
    parser.add_argument("env", help="a Gymnasium id or module:callable", **optional)
    parser.add_argument(
        "--env-kwargs", type=_keywords, default={}, metavar="JSON", help="keywords for the env"
    )


def _keywords(text: str) -> Keywords:
    try:
        keywords = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not JSON: {error}") from None
    if not isinstance(keywords, dict):
        raise argparse.ArgumentTypeError(
            f'expected an object, such as {{"g": 9.8}}, found {text!r}'
        )
    return keywords


def factory_for(name: str, /, **keywords: Any) -> Factory:
    """Return a factory for `name`, which is a Gymnasium id, `module:id` or `module:callable`."""
    module, _, rest = name.rpartition(":")
    if module:
        importlib.import_module(module)
        if rest not in gymnasium.registry and rest.replace(".", "_").isidentifier():
            return functools.partial(_call, name, **keywords)
    elif name.startswith("ALE/") and importlib.util.find_spec("ale_py"):
        return factory_for(f"ale_py:{name}", **keywords)
    return functools.partial(gymnasium.make, name, **keywords)


def _call(name: str, /, **keywords: object) -> object:
    return pkgutil.resolve_name(name)(**keywords)
