"""The catalogue's entries for sequence_pool and sequence_pool_concat."""

import functools
import math
from itertools import pairwise

import numpy as np

from support import reference
from support.catalogue.entry import Entry, gradient_case
from support.random_cases import Case, random_offsets, random_pad_value, random_sequence_count
from support.reference import FLOATS, POOLS
from support.rounding import Ball, by_sequence, computing_type, joined

SUMMING_POOLS = "sum", "average", "sqrt"
SKEWED_LENGTHS = [3, 0, 9000, 129, 1, 700, 4097, *[7] * 200]  # of the sequences of a large call


def pool_in_numpy(xp, x, offsets, pool_type="average", pad_value=0.0):
    reduce = POOLS[pool_type.lower().replace("mean", "average")]
    pad = xp.full(x.shape[1:], pad_value, x.dtype)
    return xp.stack([reduce(x[a:b]) if a < b else pad for a, b in pairwise(offsets)])


def _concat_in_numpy(xp, xs, offsets, pool_types):
    ys = [pool_in_numpy(xp, *slot) for slot in zip(xs, offsets, pool_types, strict=True)]
    return xp.concatenate([y.reshape(len(y), -1) for y in ys], 1)


# ---- Random cases ----


def _slot(draw, dtype, sequences, size):
    """The x and the offsets of a pool."""
    width = draw.side(size // max(sequences, 1))
    trailing = draw.choice([(width,)] * 8 + [(), (0,), (2, width // 2), (1,) * 30 + (width,)])
    rows = draw.randint(0, size // width) if sequences and draw.random() < 0.95 else 0
    offsets = random_offsets(draw, sequences, rows)
    return draw.input(dtype, (rows, *trailing)), offsets


def _random_case(draw, for_gradient):
    dtype, sequences = draw.choice(FLOATS), random_sequence_count(draw, draw.size)
    x, offsets = _slot(draw, dtype, sequences, draw.size)
    attributes = {"pool_type": draw.choice(list(POOLS)), "pad_value": random_pad_value(draw)}
    y = draw.output(dtype, (sequences, *x.shape[1:]))
    return Case({"x": x, "offsets": offsets}, attributes, [y])


def _random_gradient_case(draw):
    case = gradient_case(_random_case, ["x"], draw)
    x = case.inputs["x"]
    case.outputs = [draw.output(x.dtype, x.shape)]  # the op's only gradient is not optional
    return case


def _random_concat_case(draw, for_gradient):
    dtype, count = draw.choice(FLOATS), draw.choice([1, 2, 2, 3, 3, 5, 12])
    size = max(draw.size // count, 8)
    sequences = random_sequence_count(draw, size)
    xs, offsets = zip(*(_slot(draw, dtype, sequences, size) for _ in range(count)), strict=True)
    attributes = {
        "pool_types": draw.choices(list(POOLS), k=count),
        "pad_value": random_pad_value(draw),
    }
    y = draw.output(dtype, (sequences, sum(math.prod(x.shape[1:]) for x in xs)))
    return Case({"xs": list(xs), "offsets": list(offsets)}, attributes, [y])


# ---- What a random case must give ----


def _matrix(operand):
    return operand.values.reshape(operand.shape[0], math.prod(operand.shape[1:]))


def divided(sums, lengths, pool_type):
    """Sums over their sequences' lengths, or the roots of those, as the pool type asks."""
    if pool_type == "sum":
        return sums
    lengths = np.maximum(lengths, 1).astype(np.longdouble)[:, None]
    return sums.over(np.sqrt(lengths) if pool_type == "sqrt" else lengths)


def pooled(x, offsets, pool_type, pad_value, terms=None):
    """The result, as a matrix. A pool that sums takes the Ball `terms`, if given, for x."""
    rows, offsets, computing = _matrix(x), offsets.values, computing_type(x.dtype)
    lengths = np.diff(offsets)
    if pool_type in SUMMING_POOLS:
        terms = terms or Ball(rows, computing)
        sums = terms.total(functools.partial(by_sequence, np.add, offsets))
        y = divided(sums, lengths, pool_type)
    else:
        y = Ball(reference.pool(rows, lengths, pool_type), computing)
    y.middle[lengths == 0], y.radius[lengths == 0] = pad_value, 0
    return y


def _expected(x, offsets, pool_type, pad_value):
    y = pooled(x, offsets, pool_type, pad_value)
    return y.map(lambda a: a.reshape(len(a), *x.shape[1:]))


def _expected_concat(xs, offsets, pool_types, pad_value):
    ys = [pooled(*slot, pad_value) for slot in zip(xs, offsets, pool_types, strict=True)]
    return joined(ys, 1)


def row_gradients(x, offsets, pool_type, gradients):
    """The gradient of x, from the matrix of the gradients of its sequences."""
    rows, offsets, computing = _matrix(x), offsets.values, computing_type(x.dtype)
    if pool_type in SUMMING_POOLS:
        lengths = np.diff(offsets)
        shares = divided(Ball(gradients, computing), lengths, pool_type)
        return shares.map(lambda a: np.repeat(a, lengths, 0).reshape(x.shape))
    x_grad, columns = np.zeros(rows.shape), np.arange(rows.shape[1])
    for gradient, (begin, end) in zip(gradients, pairwise(offsets), strict=True):
        if begin < end:
            x_grad[begin:end][reference.PICKED_ROWS[pool_type](rows[begin:end]), columns] = gradient
    return Ball(x_grad.reshape(x.shape), computing)


def _expected_gradients(x, offsets, y_grad, pool_type):
    return row_gradients(x, offsets, pool_type, _matrix(y_grad))


def _expected_concat_gradients(xs, offsets, y_grad, pool_types):
    ends = np.cumsum([math.prod(x.shape[1:]) for x in xs])
    gradients = np.split(y_grad.values, ends[:-1], 1)
    return [row_gradients(*slot) for slot in zip(xs, offsets, pool_types, gradients, strict=True)]


# ---- The entries ----


def _small_pool(pool_type, make):
    return make.leaf(7, 2, 3), make.offsets(3, 0, 4), pool_type


def _large_rows(make, width):
    return make.floats(sum(SKEWED_LENGTHS), width)


SMALL_CONCATS = {
    "pool_concat": lambda make: (
        [make.leaf(5, 2), make.leaf(3, 2, 2), make.leaf(4)],
        [make.offsets(2, 3), make.offsets(0, 3), make.offsets(3, 1)],
        ["mean", "max", "last"],
    ),
    "pool_concat_on_shared_offsets": lambda make: (
        [make.leaf(7, 2), make.leaf(7, 3)],
        [make.offsets(3, 0, 4)] * 2,
        ["sum", "MIN"],
    ),
}
LARGE_POOLS = {
    "pool": (lambda make: [_large_rows(make, 23), make.offsets(*SKEWED_LENGTHS)], {}),
    "one_long_sequence": (lambda make: [make.floats(100_003, 5), make.offsets(100_003)], {}),
}
LARGE_CONCATS = {
    "concat": (
        lambda make: [
            [_large_rows(make, width) for width in (3, 16, 9)],
            [make.offsets(*SKEWED_LENGTHS)] * 3,
        ],
        {"pool_types": ["sum", "max", "sqrt"]},
    ),
}
ENTRIES = [
    Entry(
        name="sequence_pool",
        differentiable=("x",),
        small_calls={f"pool_{kind}": functools.partial(_small_pool, kind) for kind in POOLS},
        large_calls=LARGE_POOLS,
        in_numpy=pool_in_numpy,
        random_case=_random_case,
        random_gradient_case=_random_gradient_case,
        expected=_expected,
        expected_gradients=_expected_gradients,
    ),
    Entry(
        name="sequence_pool_concat",
        differentiable=("xs",),
        small_calls=SMALL_CONCATS,
        large_calls=LARGE_CONCATS,
        in_numpy=_concat_in_numpy,
        random_case=_random_concat_case,
        expected=_expected_concat,
        expected_gradients=_expected_concat_gradients,
    ),
]
