"""The specification of shmvec's on-policy classes: a run is that of the stock class."""

import copy
import dataclasses
import functools
import random

import gymnasium
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common import callbacks, vec_env
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.distributions import SquashedDiagGaussianDistribution
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import CombinedExtractor
from torch import nn

import shmvec.sb3
from tests import envs

BOX = spaces.Box(-1, 1, (3,))
ACTIONS = {
    "Box": spaces.Box(-1, 1, (2, 2)),
    "Discrete": spaces.Discrete(3),
    "MultiDiscrete": spaces.MultiDiscrete([2, 3]),
    "MultiBinary": spaces.MultiBinary(2),
}
# The keys aren't sorted, as the order in which the policy joins them matters.
EVERY_KIND = spaces.Dict(
    [
        ("z", spaces.MultiDiscrete([2, 3])),
        ("a", spaces.Box(-1, 1, (2, 3), np.float64)),
        ("m", spaces.MultiBinary([2, 2])),
        ("b", spaces.Discrete(3)),
        ("c", spaces.Box(0, 9, (2,), np.uint8)),
    ]
)
IMAGE = spaces.Box(0, 255, (36, 36, 1), np.uint8)
WORKERS, NUMPY, TORCH = "in the workers", "in lock-step and in numpy", "in lock-step and in torch"
COMPILED, IN_TORCH = "compiled", "in torch"


def task(observation=BOX, action=ACTIONS["Box"], **more):
    return functools.partial(envs.Rewarding, observation, action, **more)


@dataclasses.dataclass
class Case:
    collecting: str = WORKERS
    updates: str = COMPILED
    algorithm: str = "PPO"
    env: object = task()
    wrap: object = None
    callback: object = None
    tweak: object = None
    """It changes the model before the training."""
    settings: dict = dataclasses.field(default_factory=dict)
    policy: dict = dataclasses.field(default_factory=dict)
    learn: dict = dataclasses.field(default_factory=dict)
    count: int = 3


class Rows(KVWriter):
    def __init__(self):
        self.rows = []

    def write(self, values, excluded, step=0):
        times = "time/fps", "time/time_elapsed"
        self.rows.append({k: (float(x), excluded[k]) for k, x in values.items() if k not in times})


def train(case, library=shmvec.sb3, kind=shmvec.ShmVecEnv, **options):
    """Return all that a training leaves, and what the report says of it."""
    inner = make_vec_env(case.env, case.count, seed=0, vec_env_cls=kind, vec_env_kwargs=options)
    env = case.wrap(inner) if case.wrap else inner
    is_dict = isinstance(env.observation_space, spaces.Dict)
    policy = "MultiInput" if is_dict else "Cnn" if env.observation_space == IMAGE else "Mlp"
    policy += "LstmPolicy" if case.algorithm == "RecurrentPPO" else "Policy"
    usual = {"policy": policy, "n_steps": 16, "seed": 0, "learning_rate": 1e-3}
    usual |= {} if case.algorithm == "A2C" else {"batch_size": 20, "n_epochs": 2}
    chosen = usual | case.settings | {"policy_kwargs": dict(case.policy)}
    model = getattr(library, case.algorithm)(env=env, **chosen)
    model.set_logger(Logger(None, [log := Rows()]))
    if case.tweak:
        case.tweak(model)
    callback = case.callback and case.callback()
    first = model.policy.parameters_to_vector()
    try:
        model.learn(2 * model.n_steps * case.count, callback, **case.learn)
        env.step(np.stack([np.zeros(env.action_space.shape, int)] * case.count))
        # SB3 goes on from the observation that it saw last, and not from this step's.
        model.learn(1, callback, reset_num_timesteps=False, **case.learn)
        report = inner.report().training if kind is shmvec.ShmVecEnv else None
    finally:
        env.close()
    model.logger.dump()
    normalizer = model.get_vec_normalize_env()
    found = {
        "change": model.policy.parameters_to_vector() - first,
        "gradients": [x.grad for x in model.policy.parameters()],
        "optimizer": model.policy.optimizer.state_dict(),
        "log": log.rows,
        "generators": [torch.get_rng_state().tolist(), np.random.random(), random.random()],
        "buffer": {k: x for k, x in vars(model.rollout_buffer).items() if is_data(x)},
        "model": [model.num_timesteps, model._n_updates, model._last_obs, model.policy.training],
        "episodes": [list(model.ep_info_buffer), list(model.ep_success_buffer)],
        "entropy": [x.entropy() for x in distributions_of(model)],
        "statistics": normalizer and [vars(normalizer.ret_rms), normalizer.returns],
        "callback": getattr(callback, "seen", None),
    }
    return found, report


def distributions_of(model):
    dist = model.policy.action_dist
    latest = getattr(dist, "distributions", None) or dist.distribution
    return latest if isinstance(latest, list) else [latest]


def is_data(value):
    return isinstance(value, np.ndarray | dict | int)


def assert_close(found, expected, tolerance, path=""):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys(), path
        for key in expected.keys() - {"t"}:  # That is an episode's time.
            assert_close(found[key], expected[key], tolerance, f"{path}/{key}")
    elif isinstance(expected, list | tuple):
        assert len(found) == len(expected), path
        for i, pair in enumerate(zip(found, expected, strict=True)):
            assert_close(*pair, tolerance, f"{path}/{i}")
    elif expected is None or isinstance(expected, str):
        assert found == expected, path
    else:
        assert isinstance(found, torch.Tensor) == isinstance(expected, torch.Tensor), path
        found, expected = (torch.as_tensor(x).detach().double() for x in (found, expected))
        assert found.shape == expected.shape, path
        assert (found - expected).norm() <= tolerance * (expected.norm() + 0.01), path


def assert_same_run(case, **options):
    stock = sb3_contrib if hasattr(sb3_contrib, case.algorithm) else stable_baselines3
    expected, _ = train(case, stock, vec_env.DummyVecEnv)
    found, report = train(case, **options)
    assert np.abs(expected["change"]).max() > 1e-5
    assert_close(found, expected, 5e-4)
    assert found["generators"] == expected["generators"]
    return report


class Spy(callbacks.BaseCallback):
    """It notes all that a callback can see, and then does what it is given."""

    def __init__(self, action=None):
        super().__init__()
        self.action, self.seen = action, []

    def _on_step(self):
        model, variables = self.model, dict(self.locals)
        assert variables.pop("self") is model and variables.pop("env") is model.env
        assert variables.pop("callback") is self
        assert variables.pop("rollout_buffer") is model.rollout_buffer
        self.seen.append(
            [
                copy.deepcopy(variables),
                [x.entropy() for x in distributions_of(model)],
                self.training_env.get_attr("time"),
                model.rollout_buffer.rewards.copy(),
                float(torch.rand(())),
            ]
        )
        return not self.action or self.action(self) is not False


def at_step_5(change):
    def action(spy):
        if spy.n_calls == 5:
            change(spy.model)

    return functools.partial(Spy, action)


def edit_rewards(spy):
    spy.locals["rewards"] += 1
    spy.model.rollout_buffer.rewards[max(spy.model.rollout_buffer.pos - 1, 0)] -= 3


def copy_policy(spy):
    twin = copy.deepcopy(spy.model.policy) if spy.n_calls == 5 else spy.model.policy
    spy.seen.append(twin.predict(spy.locals["new_obs"])[0])


def evaluating():
    return callbacks.EvalCallback(make_vec_env(task(), seed=1), eval_freq=7, verbose=0)


class Jitters(vec_env.VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        obs, *rest = self.venv.step_wait()
        return obs + torch.rand(obs.shape).numpy(), *rest


class Doubling(CombinedExtractor):
    def forward(self, observations):
        return 2 * super().forward(observations)


class OwnPolicy(ActorCriticPolicy):
    def predict_values(self, obs):
        return super().predict_values(obs) + 1


class OwnBuffer(RolloutBuffer):
    def add(self, obs, action, reward, *rest):
        super().add(obs, action, reward * 2, *rest)


def frozen(env):
    env = vec_env.VecNormalize(vec_env.VecMonitor(env, info_keywords=("time",)), training=False)
    env.obs_rms.mean += 0.3
    env.ret_rms.var = 4.0
    return env


def tie(model):
    trunk = model.policy.mlp_extractor
    trunk.value_net[2].weight = trunk.policy_net[2].weight


def halve_batches(model):
    own = model._update_learning_rate

    def update(optimizer):
        model.batch_size //= 2
        own(optimizer)

    model._update_learning_rate = update


def in_torch(**case):
    return Case(TORCH, IN_TORCH, **case)


def updated_in_torch(**case):
    return Case(WORKERS, IN_TORCH, **case)


def masked(action, *paths, **case):
    return Case(*paths, algorithm="MaskablePPO", env=task(BOX, ACTIONS[action]), **case)


CONTRIB_VERSION = tuple(map(int, sb3_contrib.__version__.split(".")[:2]))


def recurrent(updates="in torch, with one call", policy=None, **case):
    return Case(
        TORCH, updates, "RecurrentPPO", policy={"lstm_hidden_size": 8, **(policy or {})}, **case
    )


EVERYTHING = {
    "ent_coef": 0.05,
    "learning_rate": lambda left: 0.003 * left + 0.001,
    "clip_range": lambda left: 0.05 * left + 0.02,
    "clip_range_vf": 0.05,
    "max_grad_norm": 5,
}
CASES = {
    "CartPole": Case(env="CartPole-v1", settings={"n_steps": 64}),
    "Pendulum, normalized": Case(NUMPY, env="Pendulum-v1", wrap=vec_env.VecNormalize),
    **{name: Case(env=task(BOX, x), settings=EVERYTHING) for name, x in ACTIONS.items()},
    **{
        f"{name}, watched": Case(NUMPY, env=task(BOX, x), callback=Spy)
        for name, x in ACTIONS.items()
    },
    **{f"masked {x}": masked(x, settings=EVERYTHING) for x in list(ACTIONS)[1:]},
    **{f"masked {x}, watched": masked(x, NUMPY, callback=Spy) for x in list(ACTIONS)[1:]},
    "masked, under VecMonitor": masked("Discrete", wrap=vec_env.VecMonitor),
    "masks off": masked("Discrete", learn={"use_masking": False}),
    "A2C": Case(algorithm="A2C"),
    "A2C, short": Case(NUMPY, algorithm="A2C", settings={"n_steps": 5, "ent_coef": 0.1}),
    "A2C, Adam": Case(
        algorithm="A2C", settings={"use_rms_prop": False, "normalize_advantage": True}
    ),
    "every kind of observation": Case(env=task(EVERY_KIND)),
    "discrete observations": Case(env=task(spaces.Discrete(5))),
    "a rollout of several stretches": Case(
        env=task(spaces.Box(-1, 1, (9000,))), settings={"n_steps": 40, "learning_rate": 1e-5}
    ),
    "several stretches, replayed": Case(
        env=task(spaces.Box(-1, 1, (9000,))),
        wrap=frozen,
        settings={"n_steps": 40, "learning_rate": 1e-5},
    ),
    "no hidden layer": Case(policy={"net_arch": [], "share_features_extractor": False}),
    "target_kl": Case(settings={"target_kl": 0.002, "n_epochs": 9}),
    "a last batch of one row": Case(settings={"batch_size": 47}),
    "one env": Case(count=1),
    "frozen statistics": Case(wrap=frozen),
    "normalized rewards": Case(wrap=lambda x: vec_env.VecNormalize(x, norm_obs=False)),
    "stacked frames": Case(NUMPY, wrap=lambda x: vec_env.VecFrameStack(vec_env.VecNormalize(x), 2)),
    "a wrapper that draws from torch": Case(NUMPY, wrap=Jitters),
    "EvalCallback": Case(NUMPY, callback=evaluating),
    "a callback edits rewards": Case(NUMPY, callback=lambda: Spy(edit_rewards)),
    "a callback copies the policy": Case(NUMPY, callback=lambda: Spy(copy_policy)),
    "a callback stops": Case(NUMPY, callback=lambda: Spy(lambda spy: spy.n_calls != 20)),
    "a callback changes the envs": Case(
        NUMPY, callback=at_step_5(lambda x: x.env.env_method("set_level", 3))
    ),
    "a callback changes weights": Case(
        NUMPY, callback=at_step_5(lambda x: x.policy.action_net.bias.data.add_(1))
    ),
    "a callback moves weights": Case(
        NUMPY,
        callback=at_step_5(
            lambda x: x.policy.load_from_vector(x.policy.parameters_to_vector() / 2)
        ),
    ),
    "a callback adds a hook": in_torch(
        callback=at_step_5(
            lambda x: x.policy.action_net.register_forward_hook(lambda _, __, y: y + 1)
        )
    ),
    "a callback freezes a layer": Case(
        NUMPY, IN_TORCH, callback=at_step_5(lambda x: x.policy.value_net.requires_grad_(False))
    ),
    "GELU": in_torch(policy={"activation_fn": nn.GELU}),
    "another slope": in_torch(policy={"activation_fn": functools.partial(nn.LeakyReLU, 0.2)}),
    "a namesake of Tanh": in_torch(policy={"activation_fn": type("Tanh", (nn.Sigmoid,), {})}),
    "an extractor": in_torch(env=task(EVERY_KIND), policy={"features_extractor_class": Doubling}),
    "a policy class": in_torch(settings={"policy": OwnPolicy}),
    "images": in_torch(env=task(IMAGE), policy={"features_extractor_kwargs": {"features_dim": 8}}),
    "gSDE": in_torch(settings={"use_sde": True, "sde_sample_freq": 4}),
    "a buffer class": in_torch(settings={"rollout_buffer_class": OwnBuffer}),
    "a replaced method": in_torch(
        tweak=lambda x: setattr(x.policy.action_dist, "sample", x.policy.action_dist.mode)
    ),
    "another distribution": in_torch(
        tweak=lambda x: setattr(x.policy, "action_dist", SquashedDiagGaussianDistribution(4))
    ),
    "a backward hook": in_torch(
        tweak=lambda x: x.policy.value_net.register_full_backward_hook(lambda _, y, __: (2 * y[0],))
    ),
    "a hook on a gradient": updated_in_torch(
        tweak=lambda x: x.policy.log_std.register_hook(torch.neg)
    ),
    "a step that changes settings": updated_in_torch(tweak=halve_batches),
    "narrower bounds": Case(tweak=lambda x: setattr(x, "action_space", spaces.Box(0, 0.1, (2, 2)))),
    "tied weights": updated_in_torch(tweak=tie),
    "SGD": updated_in_torch(policy={"optimizer_class": torch.optim.SGD}),
    "weight decay": updated_in_torch(policy={"optimizer_kwargs": {"weight_decay": 0.1}}),
    "RecurrentPPO": recurrent(wrap=vec_env.VecNormalize, callback=Spy),
    "RecurrentPPO, Dict": recurrent(
        env=task(spaces.Dict(a=BOX), ACTIONS["Discrete"]), policy={"n_lstm_layers": 2}
    ),
    "RecurrentPPO, shared": recurrent(policy={"shared_lstm": True, "enable_critic_lstm": False}),
    "RecurrentPPO, dropout": recurrent(
        "in torch, a step", {"n_lstm_layers": 2, "lstm_kwargs": {"dropout": 0.3}}
    ),
}


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:You have specified a mini-batch", "ignore:Wrapping a Monitor")
@pytest.mark.parametrize("name", CASES)
def test_the_run_is_that_of_the_stock_class(name):
    case = CASES[name]
    if name.startswith("RecurrentPPO") and "Dict" not in name and CONTRIB_VERSION < (2, 8):
        pytest.skip("the stock class of this version can't take actions that are matrices")
    report = assert_same_run(case)
    assert report["collecting"].startswith(case.collecting)
    assert report["updates"].startswith(case.updates)


@st.composite
def cases(draw):
    algorithm = draw(st.sampled_from(["PPO", "A2C", "MaskablePPO"]))
    action = draw(st.sampled_from(list(ACTIONS)[algorithm == "MaskablePPO" :]))
    observation = draw(st.sampled_from([BOX, EVERY_KIND, spaces.MultiDiscrete([3, 2])]))
    chosen = {
        "n_steps": st.sampled_from([4, 16, 22]),
        "ent_coef": st.sampled_from([0, 0.1]),
        "vf_coef": st.sampled_from([0.5, 2]),
        "gamma": st.sampled_from([0.5, 0.99]),
        "max_grad_norm": st.sampled_from([0.5, 100]),
        "normalize_advantage": st.booleans(),
        "seed": st.integers(0, 9),
    }
    if algorithm != "A2C":
        chosen["batch_size"] = st.sampled_from([6, 16, 512])
        chosen["clip_range"] = st.sampled_from([0.01, 0.2])
        chosen["clip_range_vf"] = st.sampled_from([None, 0.02])
        chosen["target_kl"] = st.sampled_from([None, 0.001])
    layers = st.lists(st.integers(2, 20), max_size=3)
    policy = {
        "net_arch": st.fixed_dictionaries({"pi": layers, "vf": layers}),
        "activation_fn": st.sampled_from([nn.Tanh, nn.ReLU, nn.ELU, nn.LeakyReLU]),
        "ortho_init": st.booleans(),
    }
    return Case(
        algorithm=algorithm,
        env=task(observation, ACTIONS[action]),
        wrap=draw(st.sampled_from([None, vec_env.VecMonitor])),
        settings=draw(st.fixed_dictionaries(chosen)),
        policy=draw(st.fixed_dictionaries(policy)),
        count=draw(st.integers(1, 5)),
    )


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:You have specified a mini-batch", "ignore:Wrapping a Monitor")
@settings(max_examples=settings.default.max_examples // 2)
@given(cases())
def test_any_settings_give_the_stock_run_by_the_compiled_update(case):
    assert assert_same_run(case)["updates"].startswith(COMPILED)


@pytest.mark.long
@pytest.mark.parametrize("count", [6, 67, 96])
@pytest.mark.parametrize("action", ["Box", "Discrete"])
def test_no_bit_depends_on_the_workers_or_on_where_the_policy_runs(action, count):
    case = Case(env=task(BOX, ACTIONS[action]), count=count, settings={"batch_size": 16 * count})
    expected, _ = train(case, workers=0)
    watched = dataclasses.replace(case, callback=lambda: lambda *_: True)
    for found, _ in (train(case, workers=1), train(case, workers=5), train(watched)):
        assert_close(found, expected, 0)


@pytest.mark.parametrize(
    ("owner", "name", "wrong"),
    [
        (nn.Tanh, "forward", lambda _: lambda _, x: x.sigmoid()),
        (torch, "tanh", lambda _: torch.sigmoid),
        (torch.nn.functional, "mse_loss", lambda _: torch.nn.functional.l1_loss),
        (torch, "multinomial", lambda own: lambda x, *rest: own(x * x, *rest)),
        (nn.utils, "clip_grad_norm_", lambda own: lambda *given: own(*given)),
        (stable_baselines3.PPO, "train", lambda own: lambda model: (own(model), own(model))),
    ],
    ids=["a class", "a function", "the loss", "the sampling", "clipping", "train"],
)
def test_a_library_that_computes_something_else_is_followed(owner, name, wrong, monkeypatch):
    monkeypatch.setattr(owner, name, wrong(getattr(owner, name)))
    report = assert_same_run(Case(env=task(BOX, ACTIONS["Discrete"])))
    assert report["updates"].startswith(IN_TORCH)


def test_a_class_that_is_patched_between_two_rollouts_is_followed(monkeypatch):
    class Patches(Spy):
        def _on_training_start(self):
            monkeypatch.undo()
            if self.n_calls:
                monkeypatch.setattr(nn.Tanh, "forward", lambda _, x: x.sigmoid())

    assert assert_same_run(Case(callback=Patches))["collecting"].startswith(TORCH)


@pytest.mark.parametrize("callback", [None, lambda *_: True], ids=["workers", "lock-step"])
@pytest.mark.parametrize("spoilt", ["obs", "reward"])
def test_a_nan_raises_before_any_env_gets_it(spoilt, callback):
    with shmvec.ShmVecEnv([task(spoilt=spoilt)] * 2) as env:
        model = shmvec.sb3.PPO("MlpPolicy", env, n_steps=32)
        with pytest.raises(ValueError, match="invalid values"):
            model.learn(256, callback)
        assert env.get_attr("has_got_nan") == [False, False]


@pytest.mark.parametrize("callback", [None, Spy], ids=["workers", "lock-step"])
def test_numpys_errors_on_underflow_change_nothing(callback):
    with np.errstate(all="raise"):
        report = assert_same_run(masked("Discrete", callback=callback))
    assert report["updates"].startswith(COMPILED)


def test_a_saved_model_trains_on_in_plain_sb3_as_its_own_would(tmp_path):
    def run(first):
        model = first("MlpPolicy", gymnasium.make("CartPole-v1"), n_steps=64, seed=0)
        model.learn(128).save(tmp_path / "model")
        loaded = stable_baselines3.PPO.load(tmp_path / "model", gymnasium.make("CartPole-v1"))
        return loaded.learn(64).policy.parameters_to_vector()

    np.testing.assert_allclose(run(shmvec.sb3.PPO), run(stable_baselines3.PPO), atol=1e-5)
