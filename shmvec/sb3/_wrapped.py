"""What SB3's vec wrappers must not pass through to the env inside."""

from __future__ import annotations

from stable_baselines3.common.vec_env import VecEnv


class _Innermost(VecEnv):
    def getattr_depth_check(self, name: str, already_found: bool) -> str | None:
        """What a vec wrapper asks before it hands out one of this env's attributes."""
        if name in ("rollout", "evaluate"):
            if already_found:  # A wrapper has its own.
                return None
            raise AttributeError(
                f"{name}() runs where the envs are, so it would skip the vec wrappers. Call it on "
                "env.unwrapped. An SB3 model brings along the VecNormalize that it has as its env."
            )
        return super().getattr_depth_check(name, already_found)
