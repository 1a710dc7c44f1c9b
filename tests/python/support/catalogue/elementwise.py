"""The catalogue's entries for elementwise_add and its family, and for quantized_elementwise."""

from functools import partial

import numpy as np

from support import reference
from support.catalogue.entry import Entry
from support.random_cases import Case
from support.reference import COMPLEXES, FLOATS, FNS, INTEGERS, PARTS, UFUNCS, ulp
from support.rounding import Ball, computing_type, parts_of, summed_to, unit_of

POW_ULPS = 4  # the error that a power may have, in units in the last place

# The error of a complex result, in roundings of its modulus. A product's is the square root of 5.
# A quotient by Smith's method has 1.5 from its ratio, 1 from its numerator, 2 from its divisor and
# 1 from dividing them. Both are rounded up.
COMPLEX_ROUNDINGS = {"mul": 3, "div": 6}


def _in_numpy(fn, xp, x, y, axis=-1):
    """With an axis, y must be the operand of lower rank."""
    if axis != -1:
        y = y.reshape(y.shape + (1,) * (x.ndim - axis - y.ndim))
    return getattr(xp, UFUNCS[fn].__name__)(x, y)


# ---- Random cases ----


def _broadcast(draw, dtypes):
    """Two operands, their axis, and the result's shape."""
    full = draw.shape()
    high, low = (draw.with_ones(full, draw.choice(shares)) for shares in ([0, 0, 0.4], [0, 0.5, 1]))
    start = draw.choice([0, draw.randint(0, len(full))])
    stop = draw.choice([len(full), draw.randint(start, len(full))])
    axis = start if stop < len(full) or draw.random() < 0.2 else -1
    shapes = [(high, None), (low[start:stop], low[start:stop] + (1,) * (len(full) - stop))]
    result = np.broadcast_shapes(high, shapes[1][1])
    if draw.random() < 0.3:
        shapes.reverse()
    x, y = (draw.input(dtype, *pair) for dtype, pair in zip(dtypes, shapes, strict=True))
    return x, y, axis, result


def _random_case(fn, draw, for_gradient):
    dtypes = FLOATS * 2 + (COMPLEXES if fn in FNS[:4] else []) + ([] if for_gradient else INTEGERS)
    dtype = draw.choice(dtypes)
    x, y, axis, shape = _broadcast(draw, [dtype, dtype])
    if fn == "div" and dtype in INTEGERS:
        y.stored[y.stored == 0] = np.array(-1).astype(dtype)
    if fn == "pow" and dtype in FLOATS and draw.random() < 0.6:  # or most powers would be NaN
        np.abs(x.stored, out=x.stored)
    return Case({"x": x, "y": y}, {"axis": axis}, [draw.output(dtype, shape)])


def _random_quantized_case(draw, for_gradient):
    x, y, axis, shape = _broadcast(draw, ["int8", draw.choice(["int8", "float32"])])
    attributes = {"fn": draw.choice(FNS), "axis": axis}
    for name in ("x_scale", "y_scale", "out_scale"):
        usual = draw.choice([draw.uniform(0.01, 0.1), 2.0 ** draw.randint(-5, 1)])
        attributes[name] = usual if draw.random() < 0.9 else 2.0 ** draw.uniform(-126, 127.9)
    return Case({"x": x, "y": y}, attributes, [draw.output("int8", shape)])


# ---- What a random case must give ----


def _complex_ball(values, roundings, computing, operands):
    """The bound holds where no step can overflow or underflow, or divide by zero."""
    sizes = np.abs(np.stack([parts_of(each) for each in np.broadcast_arrays(*operands)]))
    tame = ((sizes == 0) | ((sizes > 2.0**-16) & (sizes < 2.0**16))).all((0, -1))
    tame &= np.isfinite(values)
    radius = np.where(tame, roundings * unit_of(computing) * np.abs(values), np.inf)
    return Ball(parts_of(np.where(tame, values, 0)), computing, radius[..., None])


def _complex(fn, x, y, dtype):
    part = PARTS[dtype]
    if fn in ("add", "sub"):
        parts = reference.float_binary(fn, parts_of(x), parts_of(y), part)
        return np.ascontiguousarray(parts).view(np.complex128)[..., 0]
    if fn == "div":
        return _complex_ball(x.astype(np.clongdouble) / y, COMPLEX_ROUNDINGS[fn], part, [x, y])
    a, b = (Ball(each[..., None], part) for each in (x.real, x.imag))
    return a * Ball(parts_of(y), part) + b * Ball(np.stack([-y.imag, y.real], -1), part)


def _power(x, y, computing):
    power = np.float_power(Ball(x, computing).middle, y)  # np.power takes 0.5 for a square root
    gap = ulp(power.astype(np.float64).clip(-1e308, 1e308), computing)
    return Ball(power, computing, POW_ULPS * gap)


def _expected(fn, x, y, axis):
    dtype = x.dtype
    x, y = np.broadcast_arrays(x.values, y.values)
    if dtype in INTEGERS:
        return reference.integer_binary(fn, x.reshape(-1), y.reshape(-1)).reshape(x.shape)
    if dtype in PARTS:
        return _complex(fn, x, y, dtype)
    if fn == "pow":
        return _power(x, y, computing_type(dtype))
    exact = reference.float_binary(fn, x, y, dtype)
    return Ball(exact, "float64") if fn in ("min", "max") else exact  # either zero may win a tie


def _autograd(fn, dtype, *arrays):
    """The terms of x's and y's gradients, by PyTorch. `arrays` are x, y and z's gradient."""
    import torch  # here, as importing the catalogue must not load it

    function = getattr(torch, {"min": "minimum", "max": "maximum"}.get(fn, fn))
    arrays = np.broadcast_arrays(*arrays)
    *leaves, gradient = (torch.from_numpy(each.astype(dtype).reshape(-1)) for each in arrays)
    leaves = [leaf.requires_grad_() for leaf in leaves]
    terms = torch.autograd.grad(function(*leaves), leaves, gradient)
    return [each.resolve_conj().numpy().reshape(arrays[0].shape) for each in terms]


def _power_terms(x, y, z_grad, computing):
    """PyTorch's formulas, in which y - 1 is rounded. A log is within as many ULPs as a power."""
    x, y, z_grad = np.broadcast_arrays(x, y, z_grad)
    log = np.log(Ball(x, computing).middle)
    log = Ball(log, computing, POW_ULPS * ulp(log.astype(np.float64), computing))

    def power(exponent):  # whose overflow is not undone by a small factor
        return _power(x, exponent, computing) * Ball(1, computing)

    gradient = Ball(z_grad, computing)
    of_x = gradient * (Ball(y, computing) * power(reference.round_to(y - 1, computing)))
    of_y = gradient * (power(y) * log).map(lambda a: np.where((x == 0) & (y >= 0), 0, a))
    return of_x.map(lambda a: np.where(y == 0, 0, a)), of_y


def _expected_gradients(fn, x, y, z_grad, axis):
    computing, arrays = computing_type(x.dtype), [x.values, y.values, z_grad.values]
    if fn == "pow":
        terms = _power_terms(*arrays, computing)
    elif x.dtype not in PARTS:  # each step is correctly rounded, so the terms match exactly
        terms = [Ball(t, computing) for t in _autograd(fn, computing, *arrays)]
    elif fn in ("add", "sub"):
        parts = parts_of(z_grad.values)
        terms = [Ball(parts, computing), Ball(parts if fn == "add" else -parts, computing)]
    else:
        mul, div = COMPLEX_ROUNDINGS.values()
        roundings = [mul, mul] if fn == "mul" else [div, 2 * div + mul]
        sides = 2 if computing == "float64" else 1  # PyTorch then rounds as much as we do
        terms = _autograd(fn, np.complex128, *arrays)
        terms = [
            _complex_ball(each, sides * count, computing, arrays)
            for each, count in zip(terms, roundings, strict=True)
        ]
    return [summed_to(x, terms[0]), summed_to(y, terms[1])]


def _expected_quantized(x, y, fn, x_scale, y_scale, out_scale, axis):
    a, b = (v.values.astype("f4") * np.float32(s) for v, s in [(x, x_scale), (y, y_scale)])
    real = (np.float_power if fn == "pow" else UFUNCS[fn])(a, b).astype("f4").astype("f8")
    error = (POW_ULPS + 0.5) * ulp(real, "float32") if fn == "pow" else 0
    if fn in ("add", "sub"):  # into which a product may be fused
        error = ulp(a, "float32") + ulp(b, "float32") + ulp(real, "float32")
    # The inverse of a large scale is subnormal.
    inverse_error = ulp(1 / out_scale, "float32")
    result = real / out_scale
    radius = error / out_scale + np.abs(real) * inverse_error + ulp(result, "float32")
    return Ball(result, "float32", radius)


# ---- The entries ----


def _along_axis_1(make):
    return make.leaf(2, 3, 4, low=0.5), make.leaf(3, low=0.5), 1


MORE_SMALL_CALLS = {
    "add": {"channels_last": lambda make: (make.leaf(3, 1, 1), make.channels_last(2, 3, 4, 5))},
    "mul": {"both_broadcast": lambda make: (make.leaf(3, 1), make.leaf(1, 4))},
}
LARGE_CALLS = {
    "add": {"transposed": (lambda make: [make.floats(517, 603), make.floats(603, 517).T], {})},
    "mul": {"number": (lambda make: [make.floats(300_007, dtype="float16")], {"y": 0.1})},
    "pow": {"pow": (lambda make: [make.floats(6007, 49, low=0), make.floats(49)], {})},
}
ENTRIES = [
    Entry(
        name=f"elementwise_{fn}",
        result="z",
        differentiable=("x", "y"),
        small_calls={fn: _along_axis_1, **MORE_SMALL_CALLS.get(fn, {})},
        large_calls=LARGE_CALLS.get(fn, {}),
        in_numpy=partial(_in_numpy, fn),
        random_case=partial(_random_case, fn),
        expected=partial(_expected, fn),
        expected_gradients=partial(_expected_gradients, fn),
    )
    for fn in FNS
]
ENTRIES += [
    Entry(
        name="quantized_elementwise",
        result="z",
        small_calls={
            "quantized": lambda make: (make.int8s(3, 4), make.floats(4), "mul", 0.1, 0.2, 0.3)
        },
        large_calls={
            "quantized": (
                lambda make: [make.int8s(301, 1001), make.int8s(301, 1001)],
                {"fn": "pow", "x_scale": 0.03, "y_scale": 0.02, "out_scale": 0.05},
            )
        },
        random_case=_random_quantized_case,
        expected=_expected_quantized,
    )
]
