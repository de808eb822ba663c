"""Compiled envs give what plain Python gives or refuse: arithmetic, shapes, tables and episodes."""

import math
import pickle
import tracemalloc

import numba
import numpy as np
import pytest
from gymnasium import spaces
from numba.experimental import jitclass
from numba.extending import overload, overload_method, register_jitable

from shmvec import _checkpoint, compiled
from shmvec.compiled._definition import lane_dtype
from tests.helpers import assert_same


def define(step, **fields):
    return compiled.Env(
        reset=lambda state, obs, rng: None,
        step=step,
        state={"n": int, "x": float, "short": (float, (2,)), "long": (float, (3,))},
        observation_space=spaces.Box(-9, 9, (3,), np.float64),
        action_space=spaces.Discrete(12),
        **fields,
    )


def assert_both_raise(step, error, actions):
    """Action 0 raises nothing, and gives the same in both forms."""
    one, lanes = compiled.make(define(step)), compiled.make_vec(define(step), 2)
    for action in actions:
        one.reset(), lanes.reset()
        with pytest.raises(error):
            one.step(action)
        with pytest.raises(error):
            lanes.step([action, 0])
    one.reset(), lanes.reset()
    assert_same(lanes.step([0, 0])[0][1], one.step(0)[0])


def test_an_integer_division_by_zero_raises_in_both_forms():
    def step(state, action, obs, rng):
        if action == 1:
            obs[0] = 7 // state.n
        elif action == 2:
            obs[0] = 7 % (action - 2)
        elif action == 3:
            obs[0] = divmod(action, state.n)[1]
        elif action == 4:
            state.n //= state.n
        elif action == 5:
            state.n %= state.x > 0  # the dividing line
        obs[0], obs[1], obs[2] = -7 // (state.n + 2), -7 % (action + 2), divmod(7, action + 3)[0]
        return 0.0, False

    assert_both_raise(step, ZeroDivisionError, range(1, 6))
    env = compiled.make_vec(define(step), 2)
    env.reset()
    with pytest.raises(ZeroDivisionError, match=r"(?s)lane 1 .*the dividing line"):
        env.step([0, 5])


@pytest.mark.filterwarnings("error")
def test_any_other_division_by_zero_is_infinite_or_nan_in_both_forms():
    def step(state, action, obs, rng):
        if action == 0:
            obs[0], obs[1], obs[2] = 1 / state.x, -1 / state.n, state.x / math.sin(state.x)
        elif action == 1:
            obs[0], obs[1], obs[2] = 1 // state.short[0], -1.0 // state.n, 1 % state.x
        elif action == 2:
            obs[0], obs[1] = divmod(1.0, state.x)
            obs[2] = action / (action - 2)
        else:
            obs[0], obs[1] = 1, -1
            obs /= state.n
        return 0.0, False

    signed = [np.inf, -np.inf, np.nan]
    expected = [signed, signed, [np.inf, np.nan, np.inf], signed]
    one, lanes = compiled.make(define(step)), compiled.make_vec(define(step), 4)
    one.reset(), lanes.reset()
    np.testing.assert_array_equal(lanes.step(range(4))[0], expected)
    np.testing.assert_array_equal([one.step(action)[0] for action in range(4)], expected)


@register_jitable
def _add_to(target, source):
    target += source


@numba.vectorize
def _double(x):
    return 2 * x


@pytest.mark.long
def test_a_wrong_shape_reaches_no_other_lane():
    def step(state, action, obs, rng):
        if action == 1:
            obs *= state.short
        elif action == 2:
            np.add(obs, state.short, obs)
        elif action == 3:
            np.clip(obs, 0.0, 1.0, out=state.short[:])
        elif action == 4:
            obs.clip(0.0, 1.0, state.short[:])
        elif action == 5:
            state.long = state.short
        elif action == 6:
            _add_to(obs, state.short)
        elif action == 7:
            _double(state.short, obs)
        state.short += 1
        state.long = state.short[:1]
        obs += state.short[:1]
        np.add(obs, state.long, obs)
        return 0.0, False

    assert_both_raise(step, ValueError, range(1, 8))


@jitclass([])
class _Weather:
    def __init__(self):
        pass

    @property
    def gust(self):
        return np.random.random()


@jitclass([])
class _Dice:
    def __init__(self):
        pass

    @staticmethod
    def roll():
        return np.random.random()


@numba.vectorize
def _jitter(x):
    return x + np.random.random()


@overload_method(numba.types.Array, "shaken_for_a_test")
def _shaken(array):
    return lambda array: np.random.random()


@pytest.mark.parametrize(
    "step",
    [
        lambda s, a, o, r: (_Weather().gust, False),
        lambda s, a, o, r: (_Dice().roll(), False),
        lambda s, a, o, r: (_jitter(1.0), False),
        lambda s, a, o, r: (o.shaken_for_a_test(), False),
    ],
)
def test_a_global_generator_is_refused_in_numbas_extensions(step):
    with pytest.raises(compiled.CompileError, match="generator that all lanes share"):
        compiled.make_vec(define(step))


def test_a_helper_that_cannot_be_checked_is_warned_of():
    def first(array):
        return array[0]

    overload(first)(lambda array: lambda array: array[0])
    with pytest.warns(UserWarning, match="first without shmvec's checks"):
        compiled.make_vec(define(lambda s, a, o, r: (first(o), False)))


def _trade(state, action, obs, rng, params):
    state.n += 1
    return params.fee + params.prices[state.n, action], state.n == 3


PRICES = np.arange(20_000.0).reshape(-1, 2)
MARKET = define(_trade, params={"fee": 0.0, "prices": PRICES})


@pytest.mark.parametrize("options", [{}, {"workers": 2}])
def test_a_table_is_stored_once_unless_lanes_differ(options):
    fees, zeros = np.arange(5.0), [0] * 5
    with compiled.make_vec(MARKET, 5, fee=fees, prices=-PRICES, **options) as env:
        env.reset()
        assert_same(env.step(zeros)[1], fees - 2)
        shared = env.state_dict()
        assert len(pickle.dumps(shared)) < 1.1 * PRICES.nbytes
        env.set_attr("prices", [PRICES * k for k in (1, 1, 1, 2, 3)])
        assert [table[1, 0] for table in env.get_attr("prices")] == [2, 2, 2, 4, 6]
        different = env.state_dict()
        returns = env.evaluate(lambda obs: np.zeros(len(obs), int), range(6)).returns
        assert returns.tolist() == [12, 15, 18, 33, 48, 12]
        for state, expected in ((shared, [-4] * 5), (different, [4, 4, 4, 8, 12])):
            env.load_state_dict(state)
            assert_same(env.step(zeros)[1], fees + expected)
        with pytest.raises(IndexError, match="lane 3"):
            env.step([0, 0, 0, 2, 0])


def test_many_lanes_and_episodes_share_one_table():
    def play(count):
        env = compiled.make_vec(MARKET, count, fee=np.arange(count))
        env.reset(options={"prices": PRICES + 1})
        env.load_state_dict(env.state_dict())
        env.evaluate(lambda obs: np.zeros(len(obs), int), range(count))

    play(2)
    tracemalloc.start()
    try:
        play(500)
        assert tracemalloc.get_traced_memory()[1] < 50 * PRICES.nbytes
    finally:
        tracemalloc.stop()


def test_a_checkpoint_with_a_table_in_each_lane_still_loads():
    env, lanes = compiled.make_vec(MARKET, 2), np.zeros(2, lane_dtype(MARKET))
    lanes["params"]["prices"] = PRICES * 2, PRICES * 3
    state = _checkpoint.pack(env._facts(), lanes=lanes.tobytes())
    env.load_state_dict(state | {"version": 2})
    assert env.step([0, 0])[1].tolist() == [4, 6]


def _sets_an_item(state, action, obs, rng, params):
    params.seen[0] += action
    return params.seen[0], False


def _sets_the_field(state, action, obs, rng, params):
    params.seen = params.seen + action
    return params.seen[0], False


def _adds_in_place(state, action, obs, rng, params):
    seen = params.seen
    seen += action
    return seen[0], False


def _fills_a_view(state, action, obs, rng, params):
    params.seen.ravel().fill(params.seen[0] + action)
    return params.seen[0], False


def _fills_a_diagonal(state, action, obs, rng, params):
    np.fill_diagonal(params.seen.reshape(9, 11), params.seen[0] + action)
    return params.seen[0], False


def _writes_a_product(state, action, obs, rng, params):
    np.outer(np.ones(9), np.full(11, params.seen[0] + action), params.seen.reshape(9, 11))
    return params.seen[0], False


def _writes_to_out(state, action, obs, rng, params):
    np.clip(params.seen + action, 0.0, 9.0, params.seen[:])
    return params.seen[0], False


@pytest.mark.long
@pytest.mark.parametrize(
    ("step", "options"),
    [
        (_sets_an_item, {"workers": 2}),
        (_sets_the_field, {}),
        (_adds_in_place, {}),
        (_fills_a_view, {}),
        (_fills_a_diagonal, {}),
        (_writes_a_product, {}),
        (_writes_to_out, {}),
    ],
)
def test_an_env_that_writes_to_a_table_has_one_for_each_lane(step, options):
    definition = define(step, params={"seen": np.zeros(99)})
    with compiled.make_vec(definition, 3, **options) as env:
        env.reset()
        assert env.step([1, 2, 0])[1].tolist() == [1, 2, 0]
        state = env.state_dict()
        for _ in range(2):
            assert env.step([1, 2, 0])[1].tolist() == [2, 4, 0]
            env.load_state_dict(state)
        assert [table[0] for table in env.get_attr("seen")] == [1, 2, 0]
    one = compiled.make(definition)
    one.reset()
    assert [one.step(2)[1] for _ in range(2)] == [2, 4] and not definition.params["seen"].any()


class _Remembers:
    before = 0

    def __call__(self, obs):
        change, self.before = obs[:, 2] - self.before, obs[:, 2]
        return (change > 0).astype(int)


def _with_a_generator():
    rng = np.random.default_rng(0)
    return lambda obs: rng.integers(2, size=len(obs))


@pytest.mark.parametrize(
    "policy",
    [
        _Remembers(),
        _with_a_generator(),
        lambda obs: np.random.randint(2, size=len(obs)),
        lambda obs: (obs[:, 2] > obs[:, 2].mean()).astype(int),
        lambda obs: [int(obs[0, 2] > 0)],
        lambda obs: (obs[:, 2] + 0.003 * obs[:, 1].mean() > 0).astype(int),
    ],
)
def test_evaluate_gives_each_episode_what_it_would_get_alone(policy):
    env, before = compiled.make_vec("CartPole-v1", 2), pickle.dumps(np.random.get_state())
    alone = [env.evaluate(policy, [seed]).returns.item() for seed in range(120, 150)]
    assert env.evaluate(policy, range(120, 150)).returns.tolist() == alone
    assert pickle.dumps(np.random.get_state()) == before


def test_poisson_has_its_distribution_and_is_equal_in_both_forms():
    definition = define(
        lambda s, a, o, rng, params: (compiled.poisson(rng, params.rate), False),
        params={"rate": 0.0},
    )
    count = 100_000
    env = compiled.make_vec(definition, count)
    for rate in (0, 0.05, 3, 9.9, 10, 47.5, 1e4, 1e12):
        env.set_attr("rate", rate)
        env.reset(seed=0)
        draws = env.step(np.zeros(count, int))[1]
        one = compiled.make(definition, rate=rate)
        assert [(one.reset(seed=i), one.step(0))[1][1] for i in range(20)] == draws[:20].tolist()
        assert abs(draws.mean() - rate) <= 4 * math.sqrt(rate / count)
        assert abs(draws.var() - rate) <= 4 * math.sqrt((rate + 2 * rate**2) / count)
        if 0 < rate <= 1e4:  # Kolmogorov's test, at the level of 0.001.
            found = np.bincount(draws.astype(int)).cumsum() / count
            logs = [k * math.log(rate) - rate - math.lgamma(k + 1) for k in range(len(found))]
            assert np.abs(found - np.exp(logs).cumsum()).max() < 1.95 / math.sqrt(count)
    for rate in (-1, np.nan, np.inf):
        env.set_attr("rate", rate)
        env.reset()
        with pytest.raises(ValueError, match="rate of poisson"):
            env.step(np.zeros(count, int))
