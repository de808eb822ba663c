"""`shmvec.sb3.PPO` and `A2C`."""

import copy
import functools
import logging

import gymnasium
import numpy as np
import pytest
import stable_baselines3
import threadpoolctl
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.distributions import SquashedDiagGaussianDistribution
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import CombinedExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecMonitor, VecNormalize

from shmvec import ShmVecEnv
from shmvec.sb3 import A2C, PPO, WorkerRollouts, as_vec_env
from shmvec.sb3._actors import actor_for, numpy_mlp
from shmvec.sb3._payoff import MIN_ENVS_FOR_TORCH, MIN_STEPS
from tests import envs
from tests.helpers import run_python

torch.set_num_threads(1)
BOX = spaces.Box(-1, 1, (3,))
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
GELU = {"activation_fn": torch.nn.GELU}
SMALL = {"n_steps": 24, "batch_size": 24, "n_epochs": 1, "seed": 0}


class Recorder(BaseCallback):
    def __init__(self, stop_at=None):
        super().__init__()
        self.steps, self.stop_at = [], stop_at

    def _on_step(self):
        names = "actions", "clipped_actions", "new_obs", "rewards", "dones", "infos", "values"
        self.steps.append(copy.deepcopy({x: self.locals[x] for x in (*names, "obs_tensor")}))
        return self.n_calls != self.stop_at


def collect(model, callback=None):
    callback = model._setup_learn(10**6, callback)[1]
    return model.collect_rollouts(model.env, callback, model.rollout_buffer, model.n_steps)


def timed(observation, action):
    return gymnasium.wrappers.TimeLimit(envs.Scripted(observation, action), 7)


CASES = {
    "Discrete": ("CartPole-v1", {}),
    "Box": (functools.partial(gymnasium.make, "Pendulum-v1", max_episode_steps=9), {}),
    "MultiDiscrete": (
        functools.partial(timed, spaces.Discrete(4), spaces.MultiDiscrete([2, 3])),
        {},
    ),
    "MultiBinary": (
        functools.partial(timed, spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)),
        {},
    ),
    "torch": (functools.partial(timed, BOX, BOX), GELU),
    "Dict": (functools.partial(timed, spaces.Dict(a=BOX, b=spaces.Discrete(3)), BOX), {}),
    "Dict of every kind": (functools.partial(timed, EVERY_KIND, spaces.Discrete(3)), {}),
    "Dict in torch": (functools.partial(timed, EVERY_KIND, BOX), GELU),
}


@pytest.mark.long_cases
@pytest.mark.parametrize("name", CASES)
def test_the_buffer_is_what_sb3_would_fill_for_the_same_actions(name, caplog):
    """SB3's own loop is made to draw the actions that the workers drew."""
    caplog.set_level(logging.INFO, "shmvec")
    is_dict, needs_torch = "Dict" in name, "torch" in name

    def model(algorithm, kind):
        count = MIN_ENVS_FOR_TORCH if needs_torch else 3
        options = {"workers": 1} if needs_torch and kind is ShmVecEnv else {}
        env = make_vec_env(CASES[name][0], count, vec_env_cls=kind, vec_env_kwargs=options)
        env = VecMonitor(env)
        if is_dict or name == "Box":
            env = VecNormalize(env, training=False, norm_obs_keys=["a"] if is_dict else None)
            env.ret_rms.var = 4.0
            moments = env.obs_rms["a"] if is_dict else env.obs_rms
            moments.mean += 0.3
            moments.var *= 2
        policy = "MultiInputPolicy" if is_dict else "MlpPolicy"
        settings = SMALL | {"n_steps": MIN_STEPS} if needs_torch else SMALL
        return algorithm(policy, env, policy_kwargs=CASES[name][1], **settings)

    ours, theirs = model(PPO, ShmVecEnv), model(stable_baselines3.PPO, DummyVecEnv)
    collect(ours, seen := Recorder())
    assert "own loop" not in caplog.text
    drawn = (torch.as_tensor(step["actions"]) for step in seen.steps)

    def forward(obs):
        return (actions := next(drawn)), *theirs.policy.evaluate_actions(obs, actions)[:2]

    theirs.policy.forward = forward
    collect(theirs, expected := Recorder())
    ours.env.close()
    columns = "observations", "actions", "rewards", "episode_starts", "log_probs", "advantages"
    buffers = ({x: getattr(each.rollout_buffer, x) for x in columns} for each in (ours, theirs))
    torch.testing.assert_close(*buffers, atol=1e-4, rtol=1e-4)
    for step in (*seen.steps, *expected.steps):
        for info in step["infos"]:
            info.get("episode", {}).pop("t", None)
            info["TimeLimit.truncated"] = bool(info["TimeLimit.truncated"])
    torch.testing.assert_close(seen.steps, expected.steps, atol=1e-4, rtol=1e-4, check_dtype=False)
    assert [x["l"] for x in ours.ep_info_buffer] == [x["l"] for x in theirs.ep_info_buffer] != []


@pytest.mark.parametrize("activation", ["Tanh", "ReLU", "ELU", "LeakyReLU"])
@pytest.mark.parametrize(
    ("observation", "action"),
    [
        (BOX, spaces.Discrete(3)),
        (spaces.MultiBinary(3), spaces.Box(-99, 99, (2,))),
        (spaces.Discrete(4), spaces.MultiDiscrete([2, 3])),
        (spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)),
    ],
)
def test_numpy_draws_from_the_policys_own_distribution(observation, action, activation):
    env = DummyVecEnv([functools.partial(envs.Scripted, observation, action)])
    settings = {"activation_fn": getattr(torch.nn, activation), "log_std_init": -1}
    policy = PPO("MlpPolicy", env, policy_kwargs=settings, seed=0).policy
    policy.action_net.weight.data *= 100
    observation.seed(0)
    obs = np.stack([observation.sample()] * 20_000)
    actor = actor_for(policy, None, np.zeros(2, int), is_masked=False)
    actor._shmvec_begin(0, 0)
    found = np.concatenate([actor._draw(part, {}) for part in np.split(obs, 100)])
    expected = policy.predict(obs)[0]
    _, log_probs, _ = policy.evaluate_actions(torch.as_tensor(obs), torch.as_tensor(found))
    found_log_probs = actor.log_probs(actor.mlp(obs), found)
    np.testing.assert_allclose(found_log_probs, log_probs.detach(), 1e-4, 1e-4)
    for statistic in (np.mean, np.std):
        np.testing.assert_allclose(statistic(found, 0), statistic(expected, 0), atol=0.03)


@pytest.mark.parametrize("settings", [{}, {"share_features_extractor": False, "net_arch": []}])
def test_numpy_computes_what_a_multi_input_policy_does(settings):
    env = DummyVecEnv([functools.partial(envs.Scripted, EVERY_KIND, BOX)])
    policy = PPO("MultiInputPolicy", env, policy_kwargs=settings, seed=0).policy
    EVERY_KIND.seed(0)
    samples = [EVERY_KIND.sample() for _ in range(50)]
    obs = {key: np.stack([x[key] for x in samples]) for key in sorted(EVERY_KIND)}
    tensors = policy.obs_to_tensor(obs)[0]
    means, values = policy.get_distribution(tensors).mode(), policy.predict_values(tensors)
    np.testing.assert_allclose(numpy_mlp(policy)(obs), means.detach(), 1e-5, 1e-7)
    np.testing.assert_allclose(numpy_mlp(policy, critic=True)(obs), values.detach(), 1e-5, 1e-5)


class Doubling(CombinedExtractor):
    def forward(self, observations):
        return 2 * super().forward(observations)


@pytest.mark.parametrize(
    "settings",
    [
        {"features_extractor_class": Doubling},
        {"activation_fn": functools.partial(torch.nn.LeakyReLU, 0.2)},
        {"activation_fn": functools.partial(torch.nn.ELU, 2.0)},
        {"activation_fn": type("Tanh", (torch.nn.Sigmoid,), {})},
    ],
)
def test_numpy_leaves_alone_what_only_looks_like_the_default(settings):
    env = DummyVecEnv([functools.partial(envs.Scripted, EVERY_KIND, BOX)])
    assert numpy_mlp(PPO("MultiInputPolicy", env, policy_kwargs=settings).policy) is None


def test_normalization_is_frozen_during_a_rollout_and_then_counts_every_step():
    make = functools.partial(make_vec_env, "CartPole-v1", 3)
    env, reference = VecNormalize(make(vec_env_cls=ShmVecEnv)), VecNormalize(make())
    collect(PPO("MlpPolicy", env, **SMALL), seen := Recorder())
    env.close(), reference.seed(0), reference.reset()
    first = copy.deepcopy(reference.obs_rms)
    for step in seen.steps:
        reference.step(step["actions"])
        np.testing.assert_allclose(
            step["new_obs"], env._normalize_obs(reference.old_obs, first), 1e-5
        )
    for name in ("obs_rms", "ret_rms"):
        ours, theirs = (vars(getattr(each, name)) for each in (env, reference))
        torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4, check_dtype=False)


@pytest.mark.long
@pytest.mark.parametrize(
    ("algorithm", "settings"), [(PPO, SMALL), (A2C, {"n_steps": MIN_STEPS, "seed": 0})]
)
def test_a_seeded_run_repeats_and_loads_without_shmvec(algorithm, settings, tmp_path):
    def train():
        with make_vec_env("CartPole-v1", 3, vec_env_cls=ShmVecEnv) as env:
            evaluation = EvalCallback(make_vec_env("CartPole-v1", seed=0), eval_freq=20, verbose=0)
            model = algorithm("MlpPolicy", env, **settings).learn(144, evaluation)
            assert evaluation.best_mean_reward > 0
            model.save(tmp_path / "model")
            return model.policy.parameters_to_vector()

    np.testing.assert_array_equal(train(), train())
    if algorithm is PPO:
        code = "import sys, stable_baselines3 as s; sys.modules['shmvec'] = 0; s.PPO.load('model')"
        result = run_python("-W", "error::UserWarning", "-c", code, cwd=tmp_path)
        assert result.returncode == 0, result.stderr


def test_a_callback_can_stop_training():
    with make_vec_env("CartPole-v1", 2, vec_env_cls=ShmVecEnv) as env:
        assert PPO("MlpPolicy", env, **SMALL).learn(999, Recorder(stop_at=30)).num_timesteps == 60


@pytest.mark.parametrize(
    ("wrap", "settings", "reason"),
    [
        (lambda x: VecFrameStack(x, 2), {}, "VecFrameStack"),
        (lambda x: x, {"use_sde": True}, "gSDE"),
    ],
)
def test_what_it_cannot_do_exactly_is_left_to_sb3_with_one_notice(wrap, settings, reason, recwarn):
    def train(algorithm):
        with make_vec_env("Pendulum-v1", 2, vec_env_cls=ShmVecEnv) as env:
            model = algorithm("MlpPolicy", wrap(env), **SMALL, **settings).learn(96)
        return model.policy.parameters_to_vector()

    np.testing.assert_array_equal(train(PPO), train(stable_baselines3.PPO))
    assert [reason in str(x.message) for x in recwarn if "own loop" in str(x.message)] == [True]


@pytest.mark.long_cases
@pytest.mark.parametrize(
    ("observation", "settings", "reason"),
    [
        (BOX, {"n_steps": MIN_STEPS - 1}, "fewer than"),
        (BOX, {"policy_kwargs": GELU}, "needs torch, which"),
        (BOX, {"policy_kwargs": {**GELU, "net_arch": [256, 256]}}, "large network"),
        (spaces.Dict(a=BOX, eye=spaces.Box(0, 255, (1, 36, 36), np.uint8)), {}, "CNN"),
    ],
)
def test_what_workers_would_do_more_slowly_is_left_to_sb3_and_logged_once(
    observation, settings, reason, caplog, recwarn
):
    def train(algorithm):
        policy = "MlpPolicy" if observation is BOX else "MultiInputPolicy"
        factory = functools.partial(timed, observation, BOX)
        with make_vec_env(factory, 2, vec_env_cls=ShmVecEnv) as env:
            model = algorithm(policy, env, **{"n_steps": MIN_STEPS, "seed": 0, **settings})
            return model.learn(32).policy.parameters_to_vector()

    caplog.set_level(logging.INFO, "shmvec")
    np.testing.assert_array_equal(train(A2C), train(stable_baselines3.A2C))
    [record] = [x for x in caplog.records if "own loop" in x.message]
    assert (record.name, record.levelname) == ("shmvec", "INFO") and reason in record.message
    assert not [x for x in recwarn if "own loop" in str(x.message)]


def test_evaluate_takes_a_multi_input_model():
    factory = functools.partial(timed, EVERY_KIND, BOX)
    model = PPO("MultiInputPolicy", make_vec_env(factory), **SMALL)
    policy = model.policy
    with make_vec_env(factory, vec_env_cls=ShmVecEnv) as env:
        found = env.evaluate(model, [5])
        expected = env.evaluate(lambda obs: policy.predict(obs, deterministic=True)[0], [5])
    np.testing.assert_allclose(found.returns, expected.returns, 1e-4)
    assert found.lengths == expected.lengths


@pytest.mark.parametrize("algorithm", [stable_baselines3.PPO, stable_baselines3.SAC])
def test_evaluate_takes_a_model_with_its_normalization(algorithm):
    make = functools.partial(make_vec_env, "Pendulum-v1", env_kwargs={"max_episode_steps": 9})
    settings = SMALL if algorithm is stable_baselines3.PPO else {"learning_starts": 20}
    model = algorithm("MlpPolicy", VecNormalize(make()), **settings).learn(24)
    with make(1, vec_env_cls=ShmVecEnv) as env:
        with pytest.raises(AttributeError, match="would skip the vec wrappers"):
            VecNormalize(env).evaluate(model, [5])
        middle = VecNormalize(env)
        middle.evaluate = "its own"
        assert VecNormalize(middle).evaluate == "its own"
        [found] = env.evaluate(model, [5]).returns
    reference, total = gymnasium.make("Pendulum-v1"), 0
    obs = reference.reset(seed=5)[0]
    for _ in range(9):
        obs, reward, *_ = reference.step(
            model.predict(model.env.normalize_obs(obs), None, None, True)[0]
        )
        total += reward
    assert found == pytest.approx(total, 1e-4)


def test_numpy_multiplies_on_one_thread_and_gets_its_threads_back():
    """Its idle threads would spin through the gradient steps, and halve their speed."""

    def threads():
        return {
            x["num_threads"] for x in threadpoolctl.threadpool_info() if x["user_api"] == "blas"
        }

    class Watcher(gymnasium.Wrapper):
        def step(self, action):
            seen.update(threads())
            return super().step(action)

    seen = set()
    keywords = {"wrapper_class": Watcher, "vec_env_kwargs": {"workers": 0}}
    env = make_vec_env("CartPole-v1", 1, vec_env_cls=ShmVecEnv, **keywords)
    with env, threadpoolctl.threadpool_limits(2, "blas"):
        collect(PPO("MlpPolicy", env, **SMALL))
        assert 1 in seen and threads() == {2}


def inline(env_id="Pendulum-v1"):
    return make_vec_env(env_id, 2, vec_env_cls=ShmVecEnv, vec_env_kwargs={"workers": 0})


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "tweak",
    [
        lambda x: x.action_net.register_forward_hook(lambda _, __, y: y.tanh()),
        lambda x: x.mlp_extractor.register_forward_pre_hook(lambda _, y: 2 * y[0]),
        lambda x: torch.nn.utils.weight_norm(x.action_net),
        lambda x: setattr(x.action_net, "forward", torch.tanh),
        lambda x: setattr(x.action_dist, "sample", x.action_dist.mode),
        lambda x: setattr(x, "action_dist", SquashedDiagGaussianDistribution(1)),
        lambda x: setattr(x, "features_extractor", torch.nn.Tanh()),
        lambda x: x.double(),
    ],
)
def test_numpy_leaves_alone_a_policy_that_was_changed(tweak):
    policy = PPO("MlpPolicy", "Pendulum-v1").policy
    assert numpy_mlp(policy) is not None
    tweak(policy)
    assert numpy_mlp(policy) is None


def test_a_numpy_actor_that_differs_from_torch_is_noticed_in_any_rollout(monkeypatch):
    with inline() as env:
        model = PPO("MlpPolicy", env, **SMALL).learn(48)
        monkeypatch.setattr(torch.nn.Tanh, "forward", lambda _, x: x.sigmoid())
        with pytest.warns(UserWarning, match="other results in numpy"):
            collect(model)
    buffer = model.rollout_buffer
    obs, actions = (torch.as_tensor(x).flatten(0, 1) for x in (buffer.observations, buffer.actions))
    expected = model.policy.evaluate_actions(obs, actions)[1].detach()
    np.testing.assert_allclose(buffer.log_probs.ravel(), expected, 1e-4)


def test_a_callback_finds_its_own_step_in_the_wrapper_the_model_and_the_buffer():
    def check(variables, _):
        step, buffer = variables["n_steps"], variables["rollout_buffer"]
        equal = np.testing.assert_array_equal
        equal(env.normalize_obs(env.get_original_obs()), variables["new_obs"])
        equal(env.normalize_reward(env.get_original_reward()), variables["rewards"])
        equal(model._last_obs, variables["obs_tensor"])
        rewards.append(variables["rewards"].copy())
        equal(buffer.rewards[: buffer.pos], np.array(rewards)[:step])
        return True

    rewards, env = [], VecNormalize(inline())
    collect(model := PPO("MlpPolicy", env, **SMALL), check)
    env.close()
    assert len(rewards) == 24


@pytest.mark.parametrize(
    "use",
    [
        lambda env: env.get_attr("state"),
        lambda env: env.set_attr("level", 1),
        lambda env: env.env_method("get_wrapper_attr", "g"),
        lambda env: env.unwrapped.reset_infos[0],
    ],
)
def test_a_callback_that_uses_the_env_too_late_is_told_once(use, recwarn):
    def warnings_with_use_from(first):
        def callback(variables, _):
            if variables["n_steps"] >= first:
                use(model.env)
            return True

        collect(model, callback)
        return sum("in on_step" in str(x.message) for x in recwarn)

    with inline() as env:
        model = PPO("MlpPolicy", VecNormalize(env), **SMALL)
        assert [warnings_with_use_from(x) for x in (23, 0, 0)] == [0, 1, 1]
        assert type(env.reset_infos) is list and "get_attr" not in vars(env)


def test_the_mixin_leaves_an_algorithms_own_loop_in_place():
    class Counting(stable_baselines3.PPO):
        def collect_rollouts(self, *arguments):
            self.given = arguments[4:]
            return super().collect_rollouts(*arguments[:4])

    class Mixed(WorkerRollouts, Counting):
        pass

    with inline() as env, pytest.warns(UserWarning, match="collect_rollouts of its own"):
        model = Mixed("MlpPolicy", env, **SMALL)
        callback = model._setup_learn(48)[1]
        assert model.collect_rollouts(env, callback, model.rollout_buffer, 24, "use_masking")
    assert model.given == ("use_masking",)


@pytest.mark.long
def test_a_callback_that_uses_a_compiled_env_too_late_is_told():
    compiled = pytest.importorskip("shmvec.compiled")
    with compiled.make_vec("CartPole-v1", 2, autoreset_mode="SameStep") as env:
        model = PPO("MlpPolicy", as_vec_env(env), **SMALL)
        with pytest.warns(UserWarning, match=r"get_attr\(\) in on_step"):
            collect(model, lambda *_: bool(model.env.get_attr("num_envs")))
