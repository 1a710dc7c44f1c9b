"""Exact references for subtle.c, written as plainly as their authors would."""

import math

import numpy as np


def _softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True, initial=-np.inf))
    return e / e.sum(-1, keepdims=True)


def _mean(x):
    return x.sum(-1) / max(x.shape[-1], 1)


def _variance(x):
    return _mean((x - _mean(x)[:, None]) ** 2)


def _norm(x):
    return (x - _mean(x)[:, None]) / np.sqrt(_variance(x) + 1e-5)[:, None]


def _softplus(x):
    return np.log(1 + np.exp(x))  # which overflows too, later than float32 does


def _relu6(x):
    return np.clip(x, 0, 6)


fine_softmax_reference = softmax_with_no_max_reference = _softmax
softmax_with_max_from_zero_reference = softmax_zero_when_wide_reference = _softmax
softmax_zero_in_bfloat16_reference = _softmax
fine_mean_reference = _mean
fine_variance_reference = variance_in_one_pass_reference = _variance
fine_norm_reference = norm_in_one_pass_reference = _norm
fine_softplus_reference = softplus_that_overflows_reference = _softplus
fine_relu6_reference = relu6_with_no_top_reference = _relu6


def max_that_drops_nan_reference(x):
    return x.max(-1, initial=-np.inf)


def fine_wave_reference(x):
    return np.sin(1000 * x)


def fine_gelu_reference(x):
    return 0.5 * x * (1 + np.vectorize(math.erf, [float])(x / math.sqrt(2)))


def fine_steps_reference(x, y):
    return np.floor(10 * x) + np.cbrt(y)
