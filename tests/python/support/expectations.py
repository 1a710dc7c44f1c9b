"""What each output of a case must hold: an array to match in every bit, or a Ball to lie in."""

import functools
import math
from itertools import pairwise

import numpy as np
import torch

from support import reference
from support.cases import Operand, flat
from support.reference import FNS, INTEGERS, PARTS, UFUNCS, ulp
from support.rounding import Ball, computing_type, unit_of

TORCH_FUNCTIONS = [torch.add, torch.sub, torch.mul, torch.div, torch.minimum, torch.maximum]
TORCH_FUNCTIONS = dict(zip(FNS, [*TORCH_FUNCTIONS, torch.pow], strict=True))
POW_ULPS = 4
SUMMING_POOLS = "sum", "average", "sqrt"

# Roundings, relative to the modulus. A product has the root of 5. Smith's quotient has 1.5 from
# its ratio, 1 from its numerator, 2 from its divisor and 1 from dividing them.
COMPLEX_ROUNDINGS = {"mul": 3, "div": 6}


def parts_of(values):
    return np.stack([values.real, values.imag], -1)


def _cast_to(dtype, operand):
    return reference.cast(operand.values.reshape(-1), dtype).reshape(operand.shape)


def _cast(x, dtype):
    return _cast_to(dtype, x)


def _cast_grad(x, y_grad, dtype):
    return _cast_to(x.dtype, y_grad)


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


def _elementwise(fn, x, y, axis):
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


def _summed_to(operand, terms):
    """The gradient of an operand that was broadcast. Complex terms have a last dim of 2."""
    parts = (2,) if operand.dtype in PARTS else ()
    kept, full = operand.values.shape + parts, terms.middle.shape
    kept = (1,) * (len(full) - len(kept)) + kept
    dims = tuple(d for d in range(len(full)) if kept[d] != full[d])
    sums = terms.total(lambda a: a.sum(dims)) if dims else terms
    return sums.map(lambda a: a.reshape(operand.shape + parts))


def _autograd(function, dtype, *arrays):
    """What each element of the result, whose gradient comes last, gives to each operand."""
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


def _elementwise_grad(fn, x, y, z_grad, axis):
    computing, arrays = computing_type(x.dtype), [x.values, y.values, z_grad.values]
    if fn == "pow":
        terms = _power_terms(*arrays, computing)
    elif x.dtype not in PARTS:  # each step is correctly rounded, so the terms match exactly
        terms = [Ball(t, computing) for t in _autograd(TORCH_FUNCTIONS[fn], computing, *arrays)]
    elif fn in ("add", "sub"):
        parts = parts_of(z_grad.values)
        terms = [Ball(parts, computing), Ball(parts if fn == "add" else -parts, computing)]
    else:
        mul, div = COMPLEX_ROUNDINGS.values()
        roundings = [mul, mul] if fn == "mul" else [div, 2 * div + mul]
        sides = 2 if computing == "float64" else 1  # PyTorch then rounds as much as we do
        terms = _autograd(TORCH_FUNCTIONS[fn], np.complex128, *arrays)
        terms = [
            _complex_ball(each, sides * count, computing, arrays)
            for each, count in zip(terms, roundings, strict=True)
        ]
    return [_summed_to(x, terms[0]), _summed_to(y, terms[1])]


def _quantized(x, y, fn, x_scale, y_scale, out_scale, axis):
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


def _prelu(x, alpha, mode, data_format):
    return reference.prelu(x.values, alpha.values, x.dtype)


def _prelu_grad(x, alpha, y_grad, mode, data_format):
    computing, above, gradient = computing_type(x.dtype), x.values > 0, y_grad.values
    terms = np.where(above, 0, reference.float_binary("mul", x.values, gradient, computing))
    x_grad = np.where(
        above, gradient, reference.float_binary("mul", alpha.values, gradient, x.dtype)
    )
    return [x_grad, _summed_to(alpha, Ball(terms, computing))]


def _matrix(operand):
    return operand.values.reshape(operand.shape[0], math.prod(operand.shape[1:]))


def _by_sequence(ufunc, offsets, rows):
    """Reduces each sequence. An empty one gives zero."""
    filled = np.diff(offsets) > 0
    result = np.zeros((len(filled), rows.shape[1]), rows.dtype)
    result[filled] = ufunc.reduceat(rows, offsets[:-1][filled])
    return result


def _divided(sums, lengths, pool_type):
    if pool_type == "sum":
        return sums
    lengths = np.maximum(lengths, 1).astype(np.longdouble)[:, None]
    return sums.over(np.sqrt(lengths) if pool_type == "sqrt" else lengths)


def _pooled(x, offsets, pool_type, pad_value, terms=None):
    """A sum takes the Ball `terms`, if there is one, in place of x."""
    rows, offsets, computing = _matrix(x), offsets.values, computing_type(x.dtype)
    lengths = np.diff(offsets)
    if pool_type in SUMMING_POOLS:
        terms = terms or Ball(rows, computing)
        sums = terms.total(functools.partial(_by_sequence, np.add, offsets))
        y = _divided(sums, lengths, pool_type)
    else:
        y = Ball(reference.pool(rows, lengths, pool_type), computing)
    y.middle[lengths == 0], y.radius[lengths == 0] = pad_value, 0
    return y


def _pool(x, offsets, pool_type, pad_value):
    y = _pooled(x, offsets, pool_type, pad_value)
    return y.map(lambda a: a.reshape(len(a), *x.shape[1:]))


def _joined(balls, axis):
    middles, radii = zip(*((each.middle, each.radius) for each in balls), strict=True)
    return Ball(np.concatenate(middles, axis), balls[0].computing, np.concatenate(radii, axis))


def _concat(xs, offsets, pool_types, pad_value):
    ys = [_pooled(*slot, pad_value) for slot in zip(xs, offsets, pool_types, strict=True)]
    return _joined(ys, 1)


def _spread(x, offsets, pool_type, gradients):
    rows, offsets, computing = _matrix(x), offsets.values, computing_type(x.dtype)
    if pool_type in SUMMING_POOLS:
        lengths = np.diff(offsets)
        shares = _divided(Ball(gradients, computing), lengths, pool_type)
        return shares.map(lambda a: np.repeat(a, lengths, 0).reshape(x.shape))
    x_grad, columns = np.zeros(rows.shape), np.arange(rows.shape[1])
    for gradient, (begin, end) in zip(gradients, pairwise(offsets), strict=True):
        if begin < end:
            x_grad[begin:end][reference.WINNERS[pool_type](rows[begin:end]), columns] = gradient
    return Ball(x_grad.reshape(x.shape), computing)


def _pool_grad(x, offsets, y_grad, pool_type):
    return _spread(x, offsets, pool_type, _matrix(y_grad))


def _concat_grad(xs, offsets, y_grad, pool_types):
    ends = np.cumsum([math.prod(x.shape[1:]) for x in xs])
    gradients = np.split(y_grad.values, ends[:-1], 1)
    return [_spread(*slot) for slot in zip(xs, offsets, pool_types, gradients, strict=True)]


def _normalised(ids, tables, eps):
    """Each table's ids, and each token's normalised row and the inverse of its deviation."""
    ids = [each.reshape(-1) for each in np.broadcast_arrays(*(each.values for each in ids))]
    computing = computing_type(tables[0].dtype)
    rows = np.stack([table.values[i] for i, table in zip(ids, tables, strict=True)])
    v = Ball(rows, computing).total(lambda a: a.sum(0))
    centred = v - v.mean()
    variance = (centred * centred).mean()
    # Where the mean is small beside the deviation, a kernel takes its square off that of v.
    variance.radius *= 2
    factor = (variance + Ball(eps, computing, eps * v.unit)).inverse_root()
    return ids, centred * factor, factor


def _embedding(ids, tables, scale, bias, eps):
    _, x, _ = _normalised(ids, tables, eps)
    y = x * Ball(scale.values, x.computing) + Ball(bias.values, x.computing)
    shape = np.broadcast_shapes(*(each.values.shape for each in ids)) + scale.shape
    return y.map(lambda a: a.reshape(shape))


def _scatter(ids, rows, terms):
    order, counts = np.argsort(ids), np.bincount(ids, minlength=rows)
    return _by_sequence(np.add, np.cumsum([0, *counts]), terms[order])


def _embedding_grad(ids, tables, scale, bias, y_grad, eps):
    ids, x, factor = _normalised(ids, tables, eps)
    gradient = Ball(y_grad.values.reshape(x.middle.shape), x.computing)
    g = gradient * Ball(scale.values, x.computing)
    v_grad = (g - g.mean() - x * (g * x).mean()) * factor
    # With so large a factor, how a kernel groups those products decides whether they overflow.
    large = math.sqrt(reference.FORMATS[x.computing].largest)
    in_doubt = ((np.abs(gradient.middle) > large) | (np.abs(scale.values) > large)).any(-1)
    v_grad.middle[in_doubt], v_grad.radius[in_doubt] = 0, np.inf
    sums = [functools.partial(_scatter, i, t.shape[0]) for i, t in zip(ids, tables, strict=True)]
    dense = [terms.total(lambda a: a.sum(0)) for terms in (gradient * x, gradient)]
    return [*map(v_grad.total, sums), *dense]


def _product(a, b):
    """Unlike a * b, it adds no error to a product that needs no rounding, as of whole numbers."""
    product = a * b
    is_exact = product.middle.astype(a.computing) == product.middle
    product.radius[is_exact & (a.radius == 0) & (b.radius == 0)] = 0
    return product


class _Bag:
    """One slot of an embedding_pool."""

    def __init__(self, ids, offsets, pool_type, table, weights):
        self.ids, self.offsets, self.pool_type = ids.values, offsets, pool_type
        computing, rows = computing_type(table.dtype), table.values[self.ids]
        weights = weights.values[:, None] if weights else np.ones((len(rows), 1))
        self.rows, self.weights = Ball(rows, computing), Ball(weights, computing)
        # What a max compares.
        scaled = reference.float_binary("mul", *np.broadcast_arrays(rows, weights), computing)
        self.scaled = Operand(computing, rows.shape, "dense", scaled)

    def pooled(self, pad_value):
        terms = _product(self.rows, self.weights)
        return _pooled(self.scaled, self.offsets, self.pool_type, pad_value, terms)

    def gradients(self, y_grad):
        """Each id's term of its table's gradient, and the gradient of the weights."""
        is_summed, lengths = self.pool_type in SUMMING_POOLS, np.diff(self.offsets.values)
        shares = _spread(self.scaled, self.offsets, "sum" if is_summed else self.pool_type, y_grad)
        dots = _product(shares, self.rows).total(lambda a: a.sum(1, keepdims=True))
        factors, dots = (
            _divided(each, np.repeat(lengths, lengths), self.pool_type) if is_summed else each
            for each in (self.weights, dots)
        )
        return _product(shares, factors), dots.map(np.ravel)


def _bags(ids, offsets, tables, pool_types, weights=None, table_of=None):
    """Each slot, with the number of its table."""
    table_of, weights = table_of or range(len(ids)), weights or [None] * len(ids)
    slots = zip(ids, offsets, pool_types, [tables[k] for k in table_of], weights, strict=True)
    return [(_Bag(*slot), k) for slot, k in zip(slots, table_of, strict=True)]


def _embedding_pool(pad_value, **arguments):
    return _joined([bag.pooled(pad_value) for bag, _ in _bags(**arguments)], 1)


def _lookup_terms(tables, y_grad, **arguments):
    """For each table, all its ids and their terms. Then the gradient of each slot's weights."""
    computing, column, weights_grad = computing_type(y_grad.dtype), 0, []
    ids = [[np.zeros(0, np.int64)] for _ in tables]
    terms = [[Ball(np.zeros((0, table.shape[1])), computing)] for table in tables]
    for bag, k in _bags(tables=tables, **arguments):
        start, column = column, column + tables[k].shape[1]
        of_table, of_weights = bag.gradients(y_grad.values[:, start:column])
        ids[k].append(bag.ids)
        terms[k].append(of_table)
        weights_grad.append(of_weights)
    return list(map(np.concatenate, ids)), [_joined(each, 0) for each in terms], weights_grad


def _embedding_pool_grad(tables, weights=None, **arguments):
    *by_table, weights_grad = _lookup_terms(tables, weights=weights, **arguments)
    tables_grad = [
        terms.total(functools.partial(_scatter, ids, table.shape[0]))
        for ids, terms, table in zip(*by_table, tables, strict=True)
    ]
    return [tables_grad, weights_grad if weights else []]


def _embedding_pool_sparse_grad(**arguments):
    rows, values, counts = [], [], []
    for ids, terms in zip(*_lookup_terms(**arguments)[:2], strict=True):
        touched, places = np.unique(ids, return_inverse=True)
        # The spare entries may repeat any rows. Both devices leave the sorted ids there.
        rows.append(np.concatenate([touched, np.sort(ids)[len(touched) :]]))
        values.append(terms.total(functools.partial(_scatter, places, len(ids))))
        counts.append(len(touched))
    return [rows, values, np.array(counts)]


REFERENCES = {
    "cast": _cast,
    "cast_grad": _cast_grad,
    **{f"elementwise_{fn}": functools.partial(_elementwise, fn) for fn in FNS},
    **{f"elementwise_{fn}_grad": functools.partial(_elementwise_grad, fn) for fn in FNS},
    "quantized_elementwise": _quantized,
    "prelu": _prelu,
    "prelu_grad": _prelu_grad,
    "sequence_pool": _pool,
    "sequence_pool_grad": _pool_grad,
    "sequence_pool_concat": _concat,
    "sequence_pool_concat_grad": _concat_grad,
    "emb_layernorm": _embedding,
    "emb_layernorm_grad": _embedding_grad,
    "embedding_pool": _embedding_pool,
    "embedding_pool_grad": _embedding_pool_grad,
    "embedding_pool_sparse_grad": _embedding_pool_sparse_grad,
}


@np.errstate(all="ignore")
def expected(case):
    """One entry for each output, with lists flattened."""
    return flat(REFERENCES[case.op](**case.inputs, **case.attributes))
