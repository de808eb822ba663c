"""May these envs share a process, and if not, why?

They may only on evidence, and whatever isn't understood counts against. Evidence is a declaration,
a class from a package that the tests show to be safe, or code that can be seen to keep to itself.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from shmvec._blocks.calls import layers
from shmvec._blocks.packing.factories import watch_factory
from shmvec._blocks.packing.inspection import Against, Findings, Inspection

_DECLARATION = "shmvec_packable"


class Packing:
    """For the envs of one process, as they are built."""

    def __init__(self) -> None:
        self._findings = Findings()
        self.all_start_nothing = True
        """No thread and no process, which a declaration doesn't say."""

    def try_out(self, factory: Any, make: Callable[[], Any]) -> tuple[Any, str | None]:
        """Return the env, and the reason why it can't share: "" if it says so itself."""
        with watch_factory(factory) as changes:
            env = make()
        if name := self._findings.changed():
            changes.append(f"changed {name}")
        reason = self._judge(env, changes)
        draws = any(_may_draw(layer) or _declares_itself(layer) for layer in layers(env))
        self.all_start_nothing &= reason is None and not draws
        return env, reason

    def _judge(self, env: Any, changes: list[str]) -> str | None:
        declared = env.metadata.get(_DECLARATION)
        if declared is not None and not declared:
            return ""
        if changes and not declared:
            return f"its factory {changes[0]}"
        if env.render_mode == "human" and not declared:
            return "it has a window"
        return self._inspect(env)

    def _inspect(self, env: Any) -> str | None:
        inspection = Inspection(self._findings)
        for layer in layers(getattr(env, "parallel_env", env)):
            if _declares_itself(layer):  # That covers the layers under it.
                break
            try:
                inspection.of_layer(layer)
            except Against as reason:
                return f"{type(layer).__name__} {reason}"
            except Exception as error:
                return f"{type(layer).__name__} could not be inspected ({error!r})"
        return None

    @staticmethod
    def notice(env: int, reason: str) -> str:
        return (
            f"env {env} has a process to itself, because {reason}. With more processes than cores, "
            'stepping is slower. If these envs can\'t affect each other, pass workers="cores", or '
            f'declare metadata = {{"{_DECLARATION}": True}}; workers="per_env" keeps them apart '
            "without this notice."
        )


def _may_draw(layer: Any) -> bool:
    """Renderers start threads, and video encoders are processes."""
    bases = (base.__module__ + base.__name__ for base in type(layer).__mro__)
    return any("render" in name.lower() for name in bases)


def _declares_itself(layer: Any) -> bool:
    metadata = getattr(layer, "metadata", {})
    passed_on = metadata is getattr(getattr(layer, "env", None), "metadata", None)
    return bool(metadata.get(_DECLARATION)) and not passed_on
