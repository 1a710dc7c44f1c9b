"""The catalogue's entry for emb_layernorm."""

import functools
import math

import numpy as np

from support import reference
from support.catalogue.entry import Entry
from support.random_cases import Case, random_ids
from support.reference import FLOATS
from support.rounding import Ball, computing_type, scatter_add


def _in_numpy(xp, ids, tables, scale, bias, eps=1e-5):
    v = sum(table[i] for i, table in zip(ids, tables, strict=True))
    centred = v - v.mean(-1, keepdims=True)
    return scale * centred / xp.sqrt(v.var(-1, keepdims=True) + eps) + bias


# ---- Random cases ----


def _lookup(draw, dtype, tokens, hidden):
    rows = draw.choice([1, 2, 3, draw.side(draw.size // max(hidden, 1))])
    index, ids = random_ids(draw, rows)
    shape = (*tokens, 1) if len(tokens) == 2 and draw.random() < 0.2 else tokens
    return draw.input(index, shape, tokens, ids), draw.input(dtype, (rows, hidden))


def _random_case(draw, for_gradient):
    # With these kinds of value almost every row would be NaN or overflow, and so test nothing.
    draw.value_kind = {"mostly edges": "a few edges", "wide": "normal"}.get(
        draw.value_kind, draw.value_kind
    )
    dtype, count = draw.choice(FLOATS), draw.choice([1, 1, 2, 2, 3, 3, 4, 5, 9])
    hidden = draw.side(draw.size) if draw.random() < 0.97 else 0
    most = max(draw.size // max(hidden, 4), 1)
    batch = draw.side(min(most, 9))
    length = draw.randint(1, most // batch) if draw.random() < 0.95 else 0
    tokens = draw.choice([(batch, length), (batch * length,)])
    shapes = [
        tokens,
        *(draw.with_ones(tokens, 0.2)[-draw.randint(1, 2) :] for _ in range(count - 1)),
    ]
    draw.shuffle(shapes)
    ids, tables = zip(*(_lookup(draw, dtype, shape, hidden) for shape in shapes), strict=True)
    scale, bias = (draw.input(draw.choice([dtype, "float32"]), (hidden,)) for _ in range(2))
    inputs = {"ids": list(ids), "tables": list(tables), "scale": scale, "bias": bias}
    eps = draw.choice([1e-5, 1e-5, 1e-12, 0.5, 0.0])
    return Case(inputs, {"eps": eps}, [draw.output(dtype, (*tokens, hidden))])


# ---- What a random case must give ----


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


def _expected(ids, tables, scale, bias, eps):
    _, x, _ = _normalised(ids, tables, eps)
    y = x * Ball(scale.values, x.computing) + Ball(bias.values, x.computing)
    shape = np.broadcast_shapes(*(each.values.shape for each in ids)) + scale.shape
    return y.map(lambda a: a.reshape(shape))


def _expected_gradients(ids, tables, scale, bias, y_grad, eps):
    ids, x, factor = _normalised(ids, tables, eps)
    gradient = Ball(y_grad.values.reshape(x.middle.shape), x.computing)
    g = gradient * Ball(scale.values, x.computing)
    v_grad = (g - g.mean() - x * (g * x).mean()) * factor
    # With so large a factor, how a kernel groups those products decides whether they overflow.
    large = math.sqrt(reference.FORMATS[x.computing].largest)
    in_doubt = ((np.abs(gradient.middle) > large) | (np.abs(scale.values) > large)).any(-1)
    v_grad.middle[in_doubt], v_grad.radius[in_doubt] = 0, np.inf
    sums = [functools.partial(scatter_add, i, t.shape[0]) for i, t in zip(ids, tables, strict=True)]
    dense = [terms.total(lambda a: a.sum(0)) for terms in (gradient * x, gradient)]
    return [*map(v_grad.total, sums), *dense]


# ---- The entry ----


def _small_call(make):
    ids = [make.ids(5, 2, 3), make.ids(4, 1, 3)]
    return ids, [make.leaf(5, 6), make.leaf(4, 6)], make.leaf(6), make.leaf(6)


def _large_tensors(make):
    ids = [make.ids(50, 7, 101), make.ids(50, 1, 101)]
    return [ids, [make.floats(50, 389), make.floats(50, 389)], make.floats(389), make.floats(389)]


ENTRIES = [
    Entry(
        name="emb_layernorm",
        differentiable=("tables", "scale", "bias"),
        small_calls={"emb_layernorm": _small_call},
        large_calls={"emb_layernorm": (_large_tensors, {})},
        in_numpy=_in_numpy,
        random_case=_random_case,
        expected=_expected,
        expected_gradients=_expected_gradients,
    )
]
