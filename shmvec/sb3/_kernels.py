"""The gradient steps of PPO and A2C on two small networks, compiled by numba.

All weights lie in one flat array, and so do their gradients and each of the optimizer's averages. A
network is a table with a row for each layer: where its weights begin, its outputs, its inputs, and
its activation. A layer's bias follows its weights.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numba
import numpy as np
import scipy.linalg.cython_blas  # noqa: F401  # numba's matrix products are SciPy's.

from shmvec._types import Array

ACTIVATIONS = "Identity", "Tanh", "ReLU", "LeakyReLU", "ELU"
_IDENTITY, _TANH, _RELU, _LEAKY_RELU, _ELU = range(5)
GAUSSIAN, CATEGORICAL, BERNOULLI = range(3)
FIGURES = POLICY_LOSS, VALUE_LOSS, ENTROPY_LOSS, KL, CLIP_FRACTION = range(5)
FINISHED, KL_TOO_LARGE, NOT_FINITE = range(3)

_Function = TypeVar("_Function")
_f = np.float32
_HALF_LOG_TAU = _f(math.log(math.tau) / 2)
# Sums may be reordered, so that loops use vector instructions. NaN and infinity keep their meaning.
_compiled: Callable[[_Function], _Function] = numba.njit(
    cache=True, nogil=True, error_model="numpy", fastmath={"contract", "reassoc", "nsz"}
)


class Network(NamedTuple):
    actor: Array
    critic: Array
    distribution: int
    choices: Array
    """For `CATEGORICAL`, how many logits each choice has."""
    weights: Array
    """For `GAUSSIAN`, `log_std` is at the end."""
    gradients: Array


class Loss(NamedTuple):
    is_ppo: bool
    normalize_advantage: bool
    clip_range: float
    clip_range_vf: float
    """It is infinite for no clipping, and `max_kl` is for no limit."""
    max_kl: float
    ent_coef: float
    vf_coef: float


class Optimizer(NamedTuple):
    is_adam: bool
    """Otherwise it is RMSprop, whose alpha is `beta2`."""
    lr: float
    beta1: float
    beta2: float
    eps: float
    max_grad_norm: float
    steps: Array
    """An array whose one item counts the steps."""
    mean: Array
    square: Array


class Samples(NamedTuple):
    features: Array
    actions: Array
    masks: Array
    """It has no columns if there are no masks."""
    old_values: Array
    old_log_probs: Array
    advantages: Array
    returns: Array


@_compiled
def train(
    network: Network, loss: Loss, optimizer: Optimizer, data: Samples, size: int, figures: Array
) -> tuple[int, int, Array, Array]:
    """Take a step for each batch of `size` rows, and give each a row of `figures`.

    Return why it ended, how many batches it saw, and the last one's actor output and `log_std`.
    """
    for batch in range(len(figures)):
        rows = slice(batch * size, (batch + 1) * size)
        features, actions, masks = data.features[rows], data.actions[rows], data.masks[rows]
        actor_outputs = _forward(network.actor, network.weights, features)
        output = actor_outputs[-1]
        log_std = network.weights[len(network.weights) - output.shape[1] :].copy()
        if not _is_valid(output, log_std, network.distribution):
            return NOT_FINITE, batch, output, log_std
        # For each row: log-probability and entropy, and their gradients by the actor's output.
        scores = np.zeros((2, len(output)), _f)
        slopes = np.zeros((2, *output.shape), _f)
        if network.distribution == GAUSSIAN:
            _gaussian(output, log_std, actions, scores, slopes)
        elif network.distribution == CATEGORICAL:
            _categorical(output, network.choices, actions, masks, scores, slopes)
        else:
            _bernoulli(output, actions, scores, slopes)
        old, advantages, row = data.old_log_probs[rows], data.advantages[rows], figures[batch]
        by_log_prob = _policy_loss(loss, scores, old, advantages, row)
        critic_outputs = _forward(network.critic, network.weights, features)
        values = critic_outputs[-1]
        by_value = _value_loss(loss, values, data.old_values[rows], data.returns[rows], row)
        if row[KL] > loss.max_kl:
            return KL_TOO_LARGE, batch + 1, output, log_std
        by_output = _actor_gradient(network, loss.ent_coef, by_log_prob, slopes, log_std)
        _backward(network.actor, network, actor_outputs, by_output)
        _backward(network.critic, network, critic_outputs, by_value)
        _step(optimizer, network.weights, network.gradients)
    return FINISHED, len(figures), output, log_std


@_compiled
def _is_valid(output: Array, log_std: Array, distribution: int) -> bool:
    is_valid = True
    for x in output.ravel():
        is_valid &= x < math.inf
    for x in log_std:
        is_valid &= distribution != GAUSSIAN or math.exp(x) > 0
    return is_valid


# The networks.


@_compiled
def _layer(layer: Array, flat: Array) -> tuple[Array, Array]:
    start, outputs, inputs = layer[0], layer[1], layer[2]
    end = start + outputs * inputs
    return flat[start:end].reshape(outputs, inputs), flat[end : end + outputs]


@_compiled
def _forward(layers: Array, flat: Array, x: Array) -> list[Array]:
    """Return the input, and then the output of each layer."""
    outputs = [x]
    for layer in layers:
        weights, bias = _layer(layer, flat)
        x = np.dot(x, weights.T)
        for i in range(len(x)):
            for j in range(len(bias)):
                x[i, j] += bias[j]
        _activate(layer[3], x.ravel())
        outputs.append(x)
    return outputs


@_compiled
def _backward(layers: Array, network: Network, outputs: list[Array], delta: Array) -> None:
    """Fill in the layers' gradients. `delta` is the loss's gradient by the last output."""
    for depth in range(len(layers) - 1, -1, -1):
        by_weights, by_bias = _layer(layers[depth], network.gradients)
        np.dot(delta.T, outputs[depth], by_weights)
        by_bias[:] = 0
        for i in range(len(delta)):
            for j in range(len(by_bias)):
                by_bias[j] += delta[i, j]
        if depth:
            delta = np.dot(delta, _layer(layers[depth], network.weights)[0])
            _apply_slope(layers[depth - 1, 3], outputs[depth].ravel(), delta.ravel())


@_compiled
def _activate(activation: int, x: Array) -> None:
    if activation == _TANH:
        for i in range(len(x)):
            x[i] = _tanh(x[i])
    elif activation == _ELU:
        for i in range(len(x)):
            x[i] = math.expm1(x[i]) if x[i] < 0 else x[i]
    elif activation != _IDENTITY:
        leak = _f(0.01 if activation == _LEAKY_RELU else 0)
        for i in range(len(x)):
            x[i] = leak * x[i] if x[i] < 0 else x[i]


@_compiled
def _apply_slope(activation: int, y: Array, delta: Array) -> None:
    """Multiply `delta` by the activation's slope, which follows from its output `y`."""
    if activation == _TANH:
        for i in range(len(y)):
            delta[i] *= _f(1) - y[i] * y[i]
    elif activation == _ELU:
        for i in range(len(y)):
            delta[i] *= _f(1) if y[i] > 0 else y[i] + _f(1)
    elif activation != _IDENTITY:
        leak = _f(0.01 if activation == _LEAKY_RELU else 0)
        for i in range(len(y)):
            delta[i] *= _f(1) if y[i] > 0 else leak


@_compiled
def _tanh(x: np.float32) -> float | np.float32:
    """The C library's tanh takes one number at a time, and would be half of the whole update.

    This is Lambert's continued fraction, cut after 14 terms and multiplied out. It is within 4e-7
    of tanh. Where tanh is 1 in float32, this is exactly 1 too, so that its slope is exactly 0.
    """
    square = x * x
    above = below = _f(0)
    for i in range(len(_ABOVE)):
        above = above * square + _ABOVE[i]
        below = below * square + _BELOW[i]
    y = x * above / below
    return math.copysign(_f(1), x) if abs(x) > _f(9) or abs(y) > _f(1) else y


def _lambert(terms: int) -> tuple[Array, Array]:
    """Return the polynomials in x² whose quotient is tanh(x) / x, highest power first."""
    above, below = np.poly1d([2.0 * terms - 1]), np.poly1d([1.0])
    for odd in range(2 * terms - 3, 0, -2):
        above, below = odd * above + np.poly1d([1, 0]) * below, above
    padded = np.pad(below.coeffs, (above.order - below.order, 0))
    return np.asarray(padded / above(0), _f), np.asarray(above.coeffs / above(0), _f)


_ABOVE, _BELOW = _lambert(14)


# The distributions. Each fills in the `scores` and `slopes` of `train`.


@_compiled
def _gaussian(means: Array, log_std: Array, actions: Array, scores: Array, slopes: Array) -> None:
    for j in range(len(log_std)):
        deviation = math.exp(log_std[j])
        for i in range(len(means)):
            z = (actions[i, j] - means[i, j]) / deviation
            scores[0, i] -= _f(0.5) * z * z + log_std[j] + _HALF_LOG_TAU
            scores[1, i] += _f(0.5) + _HALF_LOG_TAU + log_std[j]
            slopes[0, i, j] = z / deviation


@_compiled
def _bernoulli(logits: Array, actions: Array, scores: Array, slopes: Array) -> None:
    for i in range(len(logits)):
        for j in range(logits.shape[1]):
            x = logits[i, j]
            p = _f(1) / (_f(1) + math.exp(-x))
            normalizer = max(x, _f(0)) + math.log1p(math.exp(-abs(x)))
            scores[0, i] += actions[i, j] * x - normalizer
            scores[1, i] += normalizer - p * x
            slopes[0, i, j] = actions[i, j] - p
            slopes[1, i, j] = -x * p * (_f(1) - p)


@_compiled
def _categorical(
    logits: Array, choices: Array, actions: Array, masks: Array, scores: Array, slopes: Array
) -> None:
    is_masked = masks.shape[1] > 0
    x, p = np.empty(logits.shape[1], _f), np.empty(logits.shape[1], _f)
    for i in range(len(logits)):
        for j in range(len(x)):
            # As in sb3-contrib, a forbidden action has the logit -1e8, and no gradient.
            is_forbidden = is_masked and not masks[i, j]
            x[j] = _f(-1e8) if is_forbidden else max(logits[i, j], _f(-1e30))
        end = 0
        for choice in range(len(choices)):
            start, end = end, end + choices[choice]
            top, total, entropy = x[start], _f(0), _f(0)
            for j in range(start, end):
                top = max(top, x[j])
            for j in range(start, end):
                p[j] = math.exp(x[j] - top)
                total += p[j]
            normalizer = top + math.log(total)
            for j in range(start, end):
                x[j] -= normalizer
                p[j] /= total
                entropy -= p[j] * x[j]
            taken = start + int(actions[i, choice])
            if not start <= taken < end:
                raise ValueError("the rollout buffer has an action that is outside its space")
            scores[0, i] += x[taken]
            scores[1, i] += entropy
            for j in range(start, end):
                if not is_masked or masks[i, j]:
                    slopes[0, i, j] = _f(j == taken) - p[j]
                    slopes[1, i, j] = -p[j] * (x[j] + entropy)


# The losses. Each notes its figures, and returns its gradient.


@_compiled
def _policy_loss(loss: Loss, scores: Array, old: Array, advantages: Array, figures: Array) -> Array:
    rows, mean, scale = len(old), 0.0, 1.0
    if loss.normalize_advantage and rows > 1:
        squares = 0.0
        for advantage in advantages:
            mean += advantage
        mean /= rows
        for advantage in advantages:
            squares += (advantage - mean) ** 2
        scale = 1 / (math.sqrt(squares / (rows - 1)) + 1e-8)
    by_log_prob = np.empty(rows, _f)
    for i in range(rows):
        share = (advantages[i] - mean) * scale / rows
        figures[ENTROPY_LOSS] -= scores[1, i] / rows
        if not loss.is_ppo:
            figures[POLICY_LOSS] -= share * scores[0, i]
            by_log_prob[i] = -share
            continue
        log_ratio = scores[0, i] - old[i]
        ratio = math.exp(log_ratio)
        plain = share * ratio
        clipped = share * min(max(ratio, 1 - loss.clip_range), 1 + loss.clip_range)
        figures[POLICY_LOSS] -= min(plain, clipped)
        figures[KL] += (ratio - 1 - log_ratio) / rows
        figures[CLIP_FRACTION] += (abs(ratio - 1) > loss.clip_range) / rows
        by_log_prob[i] = -plain * (plain <= clipped)
    return by_log_prob


@_compiled
def _value_loss(loss: Loss, values: Array, old: Array, returns: Array, figures: Array) -> Array:
    rows = len(values)
    by_value = np.empty((rows, 1), _f)
    for i in range(rows):
        change = values[i, 0] - old[i]
        is_clipped = abs(change) > loss.clip_range_vf
        value = old[i] + math.copysign(loss.clip_range_vf, change) if is_clipped else values[i, 0]
        error = value - returns[i]
        figures[VALUE_LOSS] += error * error / rows
        by_value[i, 0] = 0 if is_clipped else 2 * loss.vf_coef * error / rows
    return by_value


@_compiled
def _actor_gradient(
    network: Network, ent_coef: float, by_log_prob: Array, slopes: Array, log_std: Array
) -> Array:
    """Return the loss's gradient by the actor's output, and fill in that of `log_std`."""
    rows, width = slopes.shape[1:]
    by_output, by_entropy = np.empty((rows, width), _f), _f(-ent_coef / rows)
    for i in range(rows):
        for j in range(width):
            by_output[i, j] = by_log_prob[i] * slopes[0, i, j] + by_entropy * slopes[1, i, j]
    if network.distribution == GAUSSIAN:
        for j in range(width):
            deviation, total = math.exp(log_std[j]), -ent_coef
            for i in range(rows):
                total += by_log_prob[i] * ((slopes[0, i, j] * deviation) ** 2 - 1)
            network.gradients[j - width] = total
    return by_output


@_compiled
def _step(optimizer: Optimizer, weights: Array, gradients: Array) -> None:
    """Clip the gradients' norm, and take one step of Adam or RMSprop."""
    scale = _f(optimizer.max_grad_norm / (math.sqrt(np.dot(gradients, gradients)) + 1e-6))
    scale = _f(1) if scale > 1 else scale
    optimizer.steps[0] += 1
    rate, root, share1, share2 = optimizer.lr, 1.0, _f(1), _f(1 - optimizer.beta2)
    if optimizer.is_adam:
        root = math.sqrt(1 - optimizer.beta2 ** optimizer.steps[0])
        rate *= root / (1 - optimizer.beta1 ** optimizer.steps[0])
        share1 = _f(1 - optimizer.beta1)
    keep1, keep2 = _f(optimizer.beta1), _f(optimizer.beta2)
    length, eps = _f(rate), _f(optimizer.eps * root)
    mean, square = optimizer.mean, optimizer.square
    for i in range(len(weights)):
        gradient = gradients[i] = gradients[i] * scale
        first = mean[i] = keep1 * mean[i] + share1 * gradient
        second = square[i] = keep2 * square[i] + share2 * gradient * gradient
        weights[i] -= length * first / (math.sqrt(second) + eps)
