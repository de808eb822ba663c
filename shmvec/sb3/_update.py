"""`train()` of PPO, A2C and MaskablePPO for the default policies, without torch's overhead.

An update copies the weights and the optimizer's state out of torch, runs `_kernels`, and copies
them back. So between two updates the model is an ordinary SB3 model.
"""

from __future__ import annotations

import functools
import importlib
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from types import MethodType, ModuleType
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import stable_baselines3
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.utils import explained_variance
from torch import Tensor, nn

from shmvec._foreign.torch import has_hooks, hooks_of
from shmvec._isolation.generators import put_back
from shmvec._types import Array
from shmvec._worker.sb3.actors import NOT_FINITE
from shmvec.sb3._acting import NumpyPolicy
from shmvec.sb3._buffers import is_plain, with_rows
from shmvec.sb3._networks import Networks, NotPlain, blas, check_stock, for_travel
from shmvec.sb3._stand_in import StandIn
from shmvec.sb3._stock import is_stock_function

if TYPE_CHECKING:
    from shmvec.sb3._kernels import Loss, Network, Samples

# With more multiply-adds than this in a batch's forward pass, torch's overhead no longer matters,
# and its threads do. The limit is fixed, so that no result depends on the machine.
_MOST_WORK = 50_000_000
_CHUNK_ITEMS = 1 << 18  # The kernel gets about so many numbers at a time, which fit in the cache.
_CHECKED_ROWS = 32
_AVERAGES = {torch.optim.Adam: ("exp_avg", "exp_avg_sq"), torch.optim.RMSprop: ("square_avg",)}
# Any other setting of the optimizer must be off.
_KNOWN_SETTINGS = {"params", "lr", "initial_lr", "betas", "alpha", "eps", "foreach"}


@functools.cache
def _kernels() -> ModuleType:
    """numba is slow to import, so only a training that uses it pays for that."""
    try:
        kernels = importlib.import_module("shmvec.sb3._kernels")
    except (
        ImportError,
        RuntimeError,
    ) as error:  # numba raises the second if no folder can take its cache.
        raise NotPlain(f"numba or SciPy, of the sb3 extra, can't be used: {error}") from None
    if kernels.numba.config.DISABLE_JIT:
        raise NotPlain("NUMBA_DISABLE_JIT is set")
    blas.cache_clear()  # SciPy has brought a BLAS of its own.
    return kernels


def _kind_of(own_train: MethodType) -> type[OnPolicyAlgorithm]:
    """Return the class whose `train` this is."""
    contrib = sys.modules.get("sb3_contrib")
    kinds: Any = stable_baselines3.PPO, stable_baselines3.A2C, contrib and contrib.MaskablePPO
    for kind in filter(None, kinds):
        if getattr(own_train, "__func__", None) is kind.train and is_stock_function(own_train):
            return cast("type[OnPolicyAlgorithm]", kind)
    raise NotPlain("the algorithm has a train() of its own")


class Update:
    """The fast `train` for one policy. Making it changes nothing."""

    def __init__(self, in_numpy: NumpyPolicy) -> None:
        self._in_numpy = in_numpy
        self._networks = in_numpy.networks
        self._checked: dict[tuple[object, ...], bool] = {}

    def prepare(self, model: Any, own_train: MethodType) -> Callable[[], None]:
        """Return the function that does what `own_train` does, or raise `NotPlain`."""
        kind, policy, buffer = _kind_of(own_train), model.policy, model.rollout_buffer
        for step in (model._update_learning_rate, torch.nn.utils.clip_grad_norm_):
            if not is_stock_function(step):  # It would run amid the update, and may do anything.
                raise NotPlain("the update calls a function that has been replaced")
        if not is_plain(buffer):
            raise NotPlain(f"the buffer is not SB3's own {type(buffer).__name__}")
        _check_optimizer(policy, self._networks.parameters)
        rows = buffer.buffer_size * buffer.n_envs
        size = rows if kind is stable_baselines3.A2C else min(model.batch_size or rows, rows)
        if size * sum(x.numel() for x in self._networks.parameters) > _MOST_WORK:
            raise NotPlain("torch is as fast for networks and batches of this size")
        has_single_row = size == 1 or rows % size == 1
        if has_single_row and model.normalize_advantage and kind is not stable_baselines3.PPO:
            raise NotPlain("a batch has only one advantage to normalize")
        if not torch.is_grad_enabled() or torch.is_anomaly_enabled():
            raise NotPlain("torch is not in its usual mode")
        _kernels()
        setup = _setup_of(model, kind)
        if setup not in self._checked:
            self._checked[setup] = _agrees_with_torch(model, kind)
        if not self._checked[setup]:
            raise NotPlain("a trial batch gave other results than in torch")
        return functools.partial(_train, model, kind, self._in_numpy, size)


def _check_optimizer(policy: ActorCriticPolicy, parameters: list[nn.Parameter]) -> None:
    optimizer = policy.optimizer
    if type(optimizer) not in _AVERAGES:
        raise NotPlain(f"the optimizer is {type(optimizer).__name__}")
    check_stock([optimizer])
    if any(hooks_of(sys.modules[torch.optim.Optimizer.__module__])):
        raise NotPlain("torch has a global hook")
    group, *more = optimizer.param_groups
    for name in group.keys() - _KNOWN_SETTINGS:
        if group[name]:
            raise NotPlain(f"the optimizer has {name}={group[name]}")
    trained, owned = (sorted(map(id, x)) for x in (group["params"], policy.parameters()))
    if more or not trained == owned == sorted(map(id, parameters)):
        raise NotPlain("the optimizer has other weights than the layers, or some are tied")
    spans = sorted((x.data_ptr(), x.data_ptr() + x.nbytes) for x in parameters)
    if any(first[1] > second[0] for first, second in itertools.pairwise(spans)):
        raise NotPlain("some weights are tied")
    for x in parameters:
        if not x.requires_grad or has_hooks(x):
            raise NotPlain("some weights are frozen, or have a hook")
    if len({float(optimizer.state.get(x, {}).get("step", 0)) for x in parameters}) > 1:
        raise NotPlain("the optimizer has taken more steps on some weights than on others")


def _setup_of(model: OnPolicyAlgorithm, kind: type) -> tuple[object, ...]:
    """Return what decides which code an update runs. A change calls for a new trial batch."""
    switches = ("normalize_advantage", "ent_coef", "vf_coef", "clip_range_vf", "target_kl")
    return (
        kind,
        type(model.policy.optimizer),
        *(bool(getattr(model, name, None)) for name in switches),
    )


def _train(model: Any, kind: type, in_numpy: NumpyPolicy, size: int) -> None:
    kernels, policy, is_ppo = _kernels(), model.policy, kind is not stable_baselines3.A2C
    policy.set_training_mode(True)
    model._update_learning_rate(policy.optimizer)
    loss = _loss_of(model, is_ppo=is_ppo)
    state = _FlatState(in_numpy.networks, policy.optimizer, model.max_grad_norm)
    epochs, buffer = [], model.rollout_buffer
    try:
        buffer.to_torch = np.asarray  # The buffer's `get` then gives numpy arrays.
        with blas().limit(limits=1):
            for _ in range(model.n_epochs if is_ppo else 1):
                ending, figures = _run_epoch(buffer, in_numpy, state, loss, size)
                epochs.append(figures)
                model._n_updates += 1
                if ending == kernels.KL_TOO_LARGE:
                    break
    finally:
        del buffer.to_torch
        state.copy_back()
    if ending == kernels.KL_TOO_LARGE and model.verbose >= 1:
        epoch, divergence = len(epochs) - 1, figures[-1, kernels.KL]
        print(f"Early stopping at step {epoch} due to reaching max kl: {divergence:.2f}")
    _record(model, loss, epochs)


def _loss_of(model: Any, *, is_ppo: bool) -> Loss:
    clip_range = clip_range_vf = max_kl = math.inf
    if is_ppo:
        clip_range = model.clip_range(model._current_progress_remaining)
        if model.clip_range_vf is not None:
            clip_range_vf = model.clip_range_vf(model._current_progress_remaining)
        if model.target_kl is not None:
            max_kl = 1.5 * model.target_kl
    numbers = clip_range, clip_range_vf, max_kl, model.ent_coef, model.vf_coef
    return cast(
        "Loss", _kernels().Loss(is_ppo, bool(model.normalize_advantage), *map(float, numbers))
    )


def _run_epoch(
    buffer: RolloutBuffer, in_numpy: NumpyPolicy, state: _FlatState, loss: Loss, size: int
) -> tuple[int, Array]:
    """Return why the epoch ended, and the figures of each of its batches."""
    kernels, parts = _kernels(), []
    for samples in _chunks(buffer, in_numpy.networks, size):
        figures = np.zeros((math.ceil(len(samples.features) / size), len(kernels.FIGURES)))
        arguments = state.network, loss, state.optimizer, samples, size, figures
        ending, seen, output, log_std = kernels.train(*arguments)
        if ending == kernels.NOT_FINITE:
            raise ValueError(NOT_FINITE)
        masks = samples.masks[(seen - 1) * size : seen * size]
        in_numpy.note_output(output, masks if masks.size else None, log_std)
        parts.append(figures[:seen])
        if ending == kernels.KL_TOO_LARGE:
            break
    return ending, np.concatenate(parts)


def _chunks(buffer: RolloutBuffer, networks: Networks, size: int) -> Iterator[Samples]:
    """Yield the buffer's rows as its own `get` shuffles them, many batches at a time."""
    layers = networks.actor.layers
    batches = max(_CHUNK_ITEMS // (size * (len(layers[0][0]) + len(layers[-1][1]))), 1)
    for chunk in buffer.get(batches * size):
        features = networks.actor.features(chunk.observations)
        masks = getattr(chunk, "action_masks", features[:, :0])
        columns = chunk.old_values, chunk.old_log_prob, chunk.advantages, chunk.returns
        arrays = chunk.actions.reshape(len(features), -1), masks, *columns
        yield _kernels().Samples(features, *(np.ascontiguousarray(x, np.float32) for x in arrays))


def _record(model: Any, loss: Loss, epochs: list[Array]) -> None:
    """Log what SB3's `train` logs."""
    kernels, buffer, every = _kernels(), model.rollout_buffer, np.concatenate(epochs)
    means, last = every.mean(0), every[-1]
    figures = {
        "entropy_loss": means[kernels.ENTROPY_LOSS],
        "policy_gradient_loss" if loss.is_ppo else "policy_loss": means[kernels.POLICY_LOSS],
        "value_loss": means[kernels.VALUE_LOSS],
        "explained_variance": explained_variance(buffer.values.ravel(), buffer.returns.ravel()),
    }
    if hasattr(model.policy, "log_std"):
        figures["std"] = model.policy.log_std.exp().mean().item()
    if loss.is_ppo:
        figures["approx_kl"] = np.float32(epochs[-1][:, kernels.KL].mean())
        figures["clip_fraction"] = means[kernels.CLIP_FRACTION]
        figures["clip_range"] = loss.clip_range
        figures["loss"] = float(
            last[kernels.POLICY_LOSS]
            + loss.ent_coef * last[kernels.ENTROPY_LOSS]
            + loss.vf_coef * last[kernels.VALUE_LOSS]
        )
        if model.clip_range_vf is not None:
            figures["clip_range_vf"] = loss.clip_range_vf
    for name, value in figures.items():
        model.logger.record(f"train/{name}", value)
    model.logger.record("train/n_updates", model._n_updates, exclude="tensorboard")


class _FlatState:
    """The weights and the optimizer's state, copied into the form that the kernel takes."""

    def __init__(
        self, networks: Networks, optimizer: torch.optim.Optimizer, max_grad_norm: float
    ) -> None:
        kernels, parameters, group = _kernels(), networks.parameters, optimizer.param_groups[0]
        self._parameters = parameters
        self._optimizer = optimizer
        weights = _joined(parameters)
        self.network = _network(networks, weights)
        states = [optimizer.state.get(x, {}) for x in parameters]
        self._first_step = float(states[0]["step"]) if states[0] else 0.0
        self._averages = {
            name: _joined([x[name] for x in states]) if all(states) else np.zeros_like(weights)
            for name in _AVERAGES[type(optimizer)]
        }
        is_adam = type(optimizer) is torch.optim.Adam
        betas = group["betas"] if is_adam else (0, group["alpha"])
        numbers = map(float, (group["lr"], *betas, group["eps"], max_grad_norm))
        averages = [np.zeros_like(weights), *self._averages.values()][-2:]  # RMSprop has no mean.
        steps = np.array([self._first_step])
        self.optimizer = kernels.Optimizer(is_adam, *numbers, steps, *averages)

    def copy_back(self) -> None:
        try:
            self._copy_back()
        except BaseException:  # Ctrl-C must not leave some layers updated and others not.
            self._copy_back()
            raise

    def _copy_back(self) -> None:
        if (steps := float(self.optimizer.steps[0])) == self._first_step:
            return
        end = 0
        for parameter in self._parameters:
            own = parameter.detach().numpy()
            span = slice(end, end := end + own.size)
            own[...] = self.network.weights[span].reshape(own.shape)
            parameter.grad = torch.from_numpy(self.network.gradients[span].reshape(own.shape))
            state = self._optimizer.state[parameter]
            if not state:
                zeros = {name: torch.zeros_like(parameter) for name in self._averages}
                state.update(step=torch.tensor(0.0), **zeros)
            state["step"].fill_(steps)
            for name, flat in self._averages.items():
                state[name].numpy()[...] = flat[span].reshape(own.shape)


def _joined(tensors: Sequence[Tensor]) -> Array:
    return np.concatenate([x.detach().numpy().ravel() for x in tensors])


def _network(networks: Networks, weights: Array) -> Network:
    kernels, space, tables, start = _kernels(), networks.action_space, [], 0
    for mlp in (networks.actor, networks.critic):
        table = []
        for matrix, bias, activation in mlp.layers:
            table.append((start, len(bias), len(matrix), kernels.ACTIVATIONS.index(activation)))
            start += matrix.size + bias.size
        tables.append(np.array(table, np.int64))
    kinds = {spaces.Box: kernels.GAUSSIAN, spaces.MultiBinary: kernels.BERNOULLI}
    distribution = next((x for k, x in kinds.items() if isinstance(space, k)), kernels.CATEGORICAL)
    choices = [space.n] if isinstance(space, spaces.Discrete) else getattr(space, "nvec", [])
    gradients = np.zeros_like(weights)
    return cast(
        "Network",
        kernels.Network(*tables, distribution, np.array(choices, np.int64), weights, gradients),
    )


def _agrees_with_torch(model: OnPolicyAlgorithm, kind: type[OnPolicyAlgorithm]) -> bool:
    """Train two copies of the policy on one batch, in both ways, and compare all that changes."""
    try:
        with put_back():
            expected, found = (_trial(model, kind, is_fast=is_fast) for is_fast in (False, True))
    except Exception:  # If the fault is the model's, SB3's own update will raise it again.
        return False
    with np.errstate(all="ignore"):
        return expected.keys() == found.keys() and all(
            np.linalg.norm(found[key] - value) <= 1e-2 * np.linalg.norm(value) + 1e-5
            for key, value in expected.items()
        )


def _trial(model: Any, kind: type[OnPolicyAlgorithm], *, is_fast: bool) -> dict[str, Array]:
    """The model stays as it is, and none of the user's schedules or methods is called."""
    rng, real = np.random.default_rng(0), model.policy
    policy = for_travel(real, with_optimizer=True)
    full = model.rollout_buffer
    buffer = with_rows(full, np.arange(_CHECKED_ROWS) % (full.buffer_size * full.n_envs))
    for column in (buffer.log_probs, buffer.values):  # This makes PPO clip some rows.
        column += rng.normal(0, 0.2, column.shape)
    buffer.advantages[:] = rng.normal(0, 1, buffer.advantages.shape)
    buffer.returns[:] = buffer.values + buffer.advantages
    trial: Any = StandIn(
        model,
        policy=policy,
        rollout_buffer=buffer,
        logger=Logger(None, []),
        verbose=0,
        n_epochs=1,
        batch_size=_CHECKED_ROWS,
        clip_range=lambda _: 0.2,
        clip_range_vf=getattr(model, "clip_range_vf", None) and (lambda _: 0.2),
        target_kl=getattr(model, "target_kl", None) and 1e9,
        _n_updates=0,
        _update_learning_rate=lambda optimizer: optimizer.param_groups[0].update(lr=0.01),
    )
    np.random.seed(0)
    if is_fast:
        _train(trial, kind, NumpyPolicy(policy), _CHECKED_ROWS)
    else:
        kind.train(trial)
    parameters = list(policy.parameters())
    states = [policy.optimizer.state[x] for x in parameters]
    return {
        **trial.logger.name_to_value,
        **{name: _joined([x[name] for x in states]) for name in states[0]},
        "change": _joined(parameters) - _joined(list(real.parameters())),
        "gradients": _joined([x.grad for x in parameters]),
        "generator": np.random.random(),
    }
