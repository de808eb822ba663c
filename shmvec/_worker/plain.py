"""The block for ordinary Gymnasium envs, each of which fills one row of the ring."""

from __future__ import annotations

from collections.abc import Sequence
from time import perf_counter

from gymnasium.wrappers import TimeLimit

from shmvec._foreign.gymnasium import layers_of
from shmvec._types import Arguments, EnvStep, Info
from shmvec._wire.ring import HAS_INFO, TERMINATED, TRUNCATED, UNTOUCHED, Ring
from shmvec._worker.block import Block
from shmvec._worker.env import HostedEnv, State


class PlainBlock(Block):
    def attach(self, ring: Ring) -> None:
        super().attach(ring)
        out = self.out
        self._hot = [(out.rewards, out.marks, out.infos.packers, rows) for rows in out.rows]

    def _step(
        self,
        envs: Sequence[HostedEnv],
        actions: Sequence[object],
        slot: int,
        began: memoryview[float],
    ) -> None:
        # This is the hot loop. The usual case is written inline for speed, and rare cases are
        # calls.
        rewards, marks, pack_info, rows = self._hot[slot]
        switches = self.sharing.switches
        keeps_all = self.out.info_keys is None
        for env, action in zip(envs, actions):  # noqa: B905
            k = env.k
            began[k] = perf_counter()
            try:
                if switches:
                    env.scope.enter()  # type: ignore[union-attr]
                obs, reward, terminated, truncated, info = env.stepper.step(action)
                try:
                    rewards[k] = reward
                except (TypeError, ValueError, DeprecationWarning):
                    self.out.odd_reward(k, reward)
                if info and (keeps_all or (info := self.out.kept(info))):
                    if not pack_info[k](info, k):
                        self.out.infos.write_other(k, info)
                    marks[k] |= HAS_INFO
                if terminated or truncated:
                    obs = self._end_episode(env, obs, terminated, truncated)
                try:
                    rows[k][:] = obs
                except (TypeError, ValueError, BufferError):
                    self.out.odd_observation(slot, k, obs)
                env.latest = obs
            except BaseException as error:
                self.fault(env.index, error)

    def _end_episode(
        self, env: HostedEnv, obs: object, terminated: object, truncated: object
    ) -> object:
        """Mark the episode's end. Return `obs`, or the new observation after an autoreset."""
        out, k = self.out, env.k
        mark = (TERMINATED if terminated else 0) | (TRUNCATED if truncated else 0)
        if not self._same_step:
            out.marks[k] |= mark
            if self._next_step:
                self.set_state(env, State.RESET_DUE)
            return obs
        # The ending is stored first: the reset may reuse the array, or never return.
        out.marks[k] |= mark | out.final_observation(k, obs)
        if not self.resets_at_once:
            self.set_state(env, State.RESET_DUE)
            return obs
        obs, info = self.autoreset(env)
        if info:
            out.reset_info(k, info)
        return obs

    def store_reset(self, env: HostedEnv, result: Arguments, slot: int) -> None:
        out, k = self.out, env.k
        env.latest, info = result
        out.marks[k] = 0
        out.rewards[k] = 0.0
        out.info(k, info)
        out.writers[slot](k, env.latest)

    def store_autoreset(self, env: HostedEnv, result: Arguments, slot: int) -> None:
        env.latest, info = result
        self.out.reset_info(env.k, info)
        self.out.writers[slot](env.k, env.latest)

    def store_as_untouched(self, env: HostedEnv, slot: int) -> None:
        self.out.marks[env.k] = UNTOUCHED
        self.store_latest(env, slot)

    def store_latest(self, env: HostedEnv, slot: int) -> None:
        if env.build is not None and env.build.ending is not None:
            env.latest = env.build.ending.open("the last observation")[0][0]
        if env.latest is not None:
            self.out.writers[slot](env.k, env.latest)

    def _reset_as_step(self, env: HostedEnv, result: Arguments) -> EnvStep:
        obs, info = result
        return obs, 0.0, False, False, info

    def _ending_as_step(self, ending: list[EnvStep]) -> EnvStep:
        return ending[0]

    def _with_failure(self, info: Info | None, failure: str) -> Info:
        return {**(info or {}), "failure": failure}

    def _may_never_end(self, env: HostedEnv) -> bool:
        return not any(isinstance(layer, TimeLimit) for layer in layers_of(env.own))
