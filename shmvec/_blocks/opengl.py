"""Gymnasium's MuJoCo renderer takes its GL context for the only one in the process."""

from __future__ import annotations

import functools
import sys
from typing import Any


def keep_contexts_apart() -> None:
    """Have each viewer draw, and free its textures, in its own context."""
    module = sys.modules.get("gymnasium.envs.mujoco.mujoco_rendering")
    viewer: Any = getattr(module, "OffScreenViewer", None)
    if viewer is None or hasattr(viewer.render, "__wrapped__"):
        return
    plain_render, plain_free = viewer.render, viewer.free

    @functools.wraps(plain_render)
    def render(self: Any, *arguments: Any, **keywords: Any) -> Any:
        self.make_context_current()
        return plain_render(self, *arguments, **keywords)

    def free(self: Any) -> None:
        if hasattr(self, "con") and not hasattr(self, "is_freed"):
            self.is_freed = True
            self.make_context_current()
            self.con.free()
        if hasattr(self, "opengl_context"):
            plain_free(self)

    viewer.render = render
    viewer.free = viewer.close = free  # The plain `close` ends GLFW, with every other context.
