"""The catalogue's entry for prelu."""

import math

import numpy as np

from support import reference
from support.catalogue.entry import Entry
from support.random_cases import Case
from support.reference import FLOATS
from support.rounding import Ball, computing_type, summed_to


def _aligned_shape(shape, mode, data_format):
    """The shape in which alpha broadcasts against an x of that shape."""
    if mode == "channel":
        return shape[-1:] if data_format == "NHWC" else (shape[1],) + (1,) * (len(shape) - 2)
    return {"all": (), "element": shape[1:]}[mode]


def _in_numpy(xp, x, alpha, mode="all", data_format="NCHW"):
    return xp.where(x > 0, x, x * alpha.reshape(_aligned_shape(x.shape, mode, data_format)))


# ---- Random cases ----


def _random_case(draw, for_gradient):
    mode = draw.choice(["all", "channel", "channel", "element"])
    data_format, dtype = draw.choice(["NCHW", "NHWC"]), draw.choice(FLOATS)
    shape = draw.shape({"all": 0, "channel": 2, "element": 1}[mode])
    aligned = _aligned_shape(shape, mode, data_format)
    alpha_shape = draw.choice([aligned, aligned[::-1], (math.prod(aligned),)])
    alpha = draw.input(draw.choice([dtype, "float32"]), alpha_shape, aligned)
    inputs = {"x": draw.input(dtype, shape), "alpha": alpha}
    return Case(inputs, {"mode": mode, "data_format": data_format}, [draw.output(dtype, shape)])


# ---- What a random case must give ----


def _expected(x, alpha, mode, data_format):
    return reference.prelu(x.values, alpha.values, x.dtype)


def _expected_gradients(x, alpha, y_grad, mode, data_format):
    computing, above, gradient = computing_type(x.dtype), x.values > 0, y_grad.values
    terms = np.where(above, 0, reference.float_binary("mul", x.values, gradient, computing))
    x_grad = np.where(
        above, gradient, reference.float_binary("mul", alpha.values, gradient, x.dtype)
    )
    return [x_grad, summed_to(alpha, Ball(terms, computing))]


# ---- The entry ----


SMALL_CALLS = {
    "prelu_all": lambda make: (make.leaf(2, 3), make.leaf(1)),
    "prelu_channel": lambda make: (make.leaf(2, 3, 4), make.leaf(3), "channel"),
    "prelu_channels_last": lambda make: (make.channels_last(2, 3, 2, 2), make.leaf(3), "channel"),
    "prelu_nhwc": lambda make: (make.leaf(2, 4, 3), make.leaf(3), "channel", "NHWC"),
    "prelu_element": lambda make: (make.leaf(2, 4, 3), make.leaf(12), "element"),
}
LARGE_CALLS = {
    "prelu": (lambda make: [make.floats(97, 63, 49), make.floats(63)], {"mode": "channel"}),
}
ENTRIES = [
    Entry(
        name="prelu",
        differentiable=("x", "alpha"),
        small_calls=SMALL_CALLS,
        large_calls=LARGE_CALLS,
        in_numpy=_in_numpy,
        random_case=_random_case,
        expected=_expected,
        expected_gradients=_expected_gradients,
    )
]
