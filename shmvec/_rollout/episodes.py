"""Playing one episode of an evaluation, where the env is."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import sys
from collections.abc import Iterator
from time import perf_counter

import numpy as np

from shmvec._foreign import monitor
from shmvec._foreign.cloudpickle import new_classes
from shmvec._foreign.gymnasium import GENERATOR, is_instance, layers_of
from shmvec._isolation.generators import Seeding, put_back
from shmvec._isolation.scopes import Scope
from shmvec._rollout.keywords import has_masks
from shmvec._rollout.playing import by_row, decide, loading
from shmvec._saving import contents
from shmvec._types import Array, EnvStep, Info, Keywords, Policy
from shmvec._wire.counters import Phase
from shmvec._wire.jobs import Order
from shmvec._wire.serial import Parcel
from shmvec._worker import calls
from shmvec._worker.block import Block
from shmvec._worker.env import HostedEnv

_LIVES = "stable_baselines3.common.atari_wrappers.EpisodicLifeEnv"
_SINGLE_LIVES = (
    "evaluate() reports single lives, each the first of a new game, because there is no Monitor "
    "under EpisodicLifeEnv or there is one above it. For whole games, make the env with "
    "terminal_on_life_loss=False."
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlayEpisode(Order):
    phase = Phase.EVALUATE
    has_answers = True

    policy: Parcel
    keywords: dict[str, bool]
    """The policy's `starts` and `masks`, as `keywords_of` returns them."""
    seed: int
    options: Parcel | None
    max_steps: int

    def run(self, block: Block) -> None:
        for env in block.chosen(self.envs):
            try:
                block.sharing.enter(env.index)
                played = _play_episode(block, env, self)
                pickled = block.serializer.dump_result(played, "the last info")
                block.reply.answers[env.index] = pickled
            except BaseException as error:  # The newest stamp says which call has failed.
                block.fault(env.index, error, counted=False)


class HoldGenerators(Order):
    """Note the envs' generators. The episodes seed them, but a training must go on with its own."""

    phase = Phase.CALL
    has_answers = True

    def run_in(self, block: Block, env: HostedEnv) -> None:
        held = [
            (layer, name, value, copy.deepcopy(value))
            for layer in layers_of(env.own)
            for name, value in {**dict.fromkeys(GENERATOR), **vars(layer)}.items()
            if name in GENERATOR or isinstance(value, contents.GENERATORS)
        ]
        states = []
        for scope in block.sharing.scopes_of(env.scope):
            scope.enter()
            states.append((scope, scope.seeding.get_state()))
        block.features.setdefault(HoldGenerators, {})[env.index] = env, held, states


class PutGeneratorsBack(Order):
    phase = Phase.CALL
    has_answers = True

    def run_in(self, block: Block, env: HostedEnv) -> None:
        owner, held, states = block.features.get(HoldGenerators, {}).pop(env.index, (None, (), ()))
        if owner is not env:  # It has been restarted meanwhile.
            return
        for layer, name, value, before in held:
            if isinstance(value, contents.GENERATORS):
                contents.write(value, contents.read(before))
            if name in vars(layer):
                vars(layer)[name] = value
        for scope, state in states:
            scope.enter()
            scope.seeding.set_state(state)


def _play_episode(
    block: Block, env: HostedEnv, episode: PlayEpisode
) -> tuple[object, int, Info, bool]:
    """Return (return, length, last info, whether the cap ended it).

    The result must not depend on where it is played, or after which others. So the policy is a new
    copy, sees this env alone, and has generators that the episode's seed has set.
    """
    # Observations that are objects must be of the very classes that the policy knows.
    has_objects = block.ring.spec.observation.has_objects
    classes = contextlib.nullcontext() if has_objects else new_classes()
    with loading(block, env.k), classes:
        policy = episode.policy.open("the policy")
    with seeded_generators(env.scope, episode.seed):
        return _Game(block, env, policy, episode).play()


@contextlib.contextmanager
def seeded_generators(scope: Scope | None, seed: int) -> Iterator[None]:
    """Seed the global generators. Without a scope they are the trainer's, and are put back."""
    torch = sys.modules.get("torch")
    with contextlib.nullcontext() if scope else put_back():
        if scope is None:
            Seeding().seed(seed)
            if torch is not None:
                torch.default_generator.manual_seed(seed % 2**63)
        elif torch is not None:  # The env's reset seeds numpy's and Python's.
            torch.manual_seed(seed % 2**63)
        yield


class _Game:
    """An episode as SB3's `evaluate_policy` counts it.

    Under a Monitor, it ends when the Monitor says so and has the Monitor's score. The wrappers
    above that may clip the rewards, and report each lost life as an ending.
    """

    def __init__(self, block: Block, env: HostedEnv, policy: Policy, episode: PlayEpisode) -> None:
        self._block = block
        self._env = env
        self._policy = policy
        self._episode = episode
        self._spec = block.ring.spec
        self._began = block.counters.began
        layers = layers_of(env.own)
        self._monitor = next((x for x in layers if is_instance(x, monitor.CLASS)), None)
        self._lives = [x for x in layers if is_instance(x, _LIVES)]

    def play(self) -> tuple[object, int, Info, bool]:
        self._abandon_game()
        arguments: Keywords = {"seed": self._episode.seed}
        if self._episode.options is not None:
            arguments["options"] = self._episode.options.open("the options")
        obs, starts = self._reset(arguments), True
        # The Monitor starts a new list at each true reset, so this has only this episode's.
        scores = None if self._monitor is None else self._monitor.rewards
        total: Array | float = 0.0
        length, is_over = 0, False
        while length < self._episode.max_steps and not is_over:
            obs, reward, terminated, truncated, info = self._step(self._decide(obs, starts))
            total = total + np.asarray(reward, np.float64).squeeze()
            length += 1
            is_over = starts = bool(terminated or truncated)
            if is_over and self._monitor is not None and "episode" not in info:
                obs = self._reset({})
                is_over = self._monitor.rewards is not scores
            elif is_over and not all(layer.was_real_done for layer in self._lives):
                self._block.reply.notices["lives"] = _SINGLE_LIVES
            is_over = is_over or bool(self._block.host.should_stop())
        self._abandon_game()
        if scores is not None and is_over and "episode" in info:
            total, length = info["episode"]["r"], info["episode"]["l"]
        elif scores is not None:
            total, length = sum(scores, 0.0), len(scores)
        return total, length, info, not is_over

    def _abandon_game(self) -> None:
        """End the game, or the next reset would ignore its seed and go on with the next life."""
        for layer in self._lives:
            layer.was_real_done = True

    def _reset(self, arguments: Keywords) -> object:
        self._began[Phase.RESET][self._env.k] = perf_counter()
        return self._block.reset(self._env, arguments)[0]

    def _decide(self, obs: object, starts: bool) -> object:
        seen, acted, env = self._spec.observation, self._spec.action, self._env
        parts = zip(seen.leaves, seen.split(obs, "observation"), strict=True)
        batch = seen.join([x.fit(y).astype(x.dtype)[None] if x.dtype else (y,) for x, y in parts])
        wanted, keywords = self._episode.keywords, {}
        if "starts" in wanted:
            keywords["starts"] = np.array([starts])
        if has_masks(env, wanted):
            self._began[Phase.CALL][env.k] = perf_counter()
            keywords["masks"] = np.array([calls.method(env.own, "action_masks", (), {})])
        self._began[Phase.ROLLOUT][env.k] = perf_counter()
        if acted.has_objects:  # Text, for example, has no array to be checked.
            actions = self._policy(batch, **keywords)
            return acted.join([x[0] for x in acted.split(actions, "the policy's actions")])
        return by_row(decide(self._policy, batch, acted, 1, **keywords), acted)[0]

    def _step(self, action: object) -> EnvStep:
        counters, k = self._block.counters, self._env.k
        self._began[Phase.STEP][k] = start = perf_counter()
        result = self._env.player.step(action)
        counters.other_steps[k] += 1
        counters.busy_time[k] += perf_counter() - start
        return result
