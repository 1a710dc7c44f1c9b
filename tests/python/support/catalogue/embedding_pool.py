"""The catalogue's entry for embedding_pool, which is a gather in front of sequence_pool's pools."""

import functools

import numpy as np

from support import reference
from support.catalogue.entry import Entry, gradient_case
from support.catalogue.sequence_pool import (
    SKEWED_LENGTHS,
    SUMMING_POOLS,
    divided,
    pool_in_numpy,
    pooled,
    row_gradients,
)
from support.random_cases import (
    Case,
    Operand,
    random_ids,
    random_offsets,
    random_pad_value,
    random_sequence_count,
)
from support.reference import FLOATS, POOLS
from support.rounding import Ball, computing_type, joined, scatter_add

DIFFERENTIABLE = "tables", "weights"


def _in_numpy(xp, ids, offsets, tables, weights, pool_types, table_of=None, pad_value=0.0):
    ys = []
    for slot, k in enumerate(table_of or range(len(ids))):
        rows = tables[k][ids[slot]] * (weights[slot][:, None] if weights else 1)
        ys.append(pool_in_numpy(xp, rows, offsets[slot], pool_types[slot], pad_value))
    return xp.concatenate(ys, 1)


# ---- Random cases ----


def _table(draw, dtype, sequences, size):
    width = draw.side(size // max(sequences, 1)) if draw.random() < 0.95 else 0
    most = max(size // max(width, 1), 1)
    rows = draw.choice([1, 2, 3, draw.side(most), most]) if draw.random() < 0.97 else 0
    return draw.input(dtype, (rows, width))


def _slot(draw, table, sequences, size):
    """The ids and the offsets of one slot of an embedding_pool."""
    rows, width = table.shape
    has_ids = rows and sequences and draw.random() < 0.9
    count = draw.randint(0, size // max(width, 1)) if has_ids else 0
    index, ids = random_ids(draw, rows)
    return draw.input(index, (count,), values=ids), random_offsets(draw, sequences, count)


def _random_case(draw, for_gradient):
    dtype, count = draw.choice(FLOATS), draw.choice([1, 1, 2, 2, 3, 5, 12])
    size, shares = max(draw.size // count, 8), draw.random() < 0.6
    sequences = random_sequence_count(draw, size)
    table_count = draw.randint(1, 3) if shares else count  # some of which may go unused
    tables = [_table(draw, dtype, sequences, size) for _ in range(table_count)]
    table_of = draw.choices(range(table_count), k=count) if shares else range(count)
    ids, offsets = zip(*(_slot(draw, tables[k], sequences, size) for k in table_of), strict=True)
    inputs = {"ids": list(ids), "offsets": list(offsets), "tables": tables}
    if draw.random() < 0.5:
        inputs["weights"] = [draw.input(dtype, each.shape) for each in ids]
    attributes = {
        "pool_types": draw.choices(list(POOLS), k=count),
        "pad_value": random_pad_value(draw),
    }
    if shares:
        attributes["table_of"] = table_of
    y = draw.output(dtype, (sequences, sum(tables[k].shape[1] for k in table_of)))
    return Case(inputs, attributes, [y])


def _random_sparse_gradient_case(draw):
    case = gradient_case(_random_case, DIFFERENTIABLE, draw)
    ids, tables = case.inputs["ids"], case.inputs["tables"]
    counts = [0] * len(tables)
    for given, k in zip(ids, case.attributes.get("table_of", range(len(ids))), strict=True):
        counts[k] += given.shape[0]
    case.outputs = [
        [draw.output("int64", (n,)) for n in counts],
        [draw.output(t.dtype, (n, t.shape[1])) for n, t in zip(counts, tables, strict=True)],
        draw.output("int64", (len(tables),)),
    ]
    return case


# ---- What a random case must give ----


def _product(a, b):
    """Unlike a * b, it adds no error to a product that needs no rounding, as of whole numbers."""
    product = a * b
    is_exact = product.middle.astype(a.computing) == product.middle
    product.radius[is_exact & (a.radius == 0) & (b.radius == 0)] = 0
    return product


class _Slot:
    """One slot of an embedding_pool."""

    def __init__(self, ids, offsets, pool_type, table, weights):
        self.ids, self.offsets, self.pool_type = ids.values, offsets, pool_type
        computing, rows = computing_type(table.dtype), table.values[self.ids]
        weights = weights.values[:, None] if weights else np.ones((len(rows), 1))
        self.rows, self.weights = Ball(rows, computing), Ball(weights, computing)
        # The weighted rows as the kernel rounds them, which is what a max or a min compares.
        scaled = reference.float_binary("mul", *np.broadcast_arrays(rows, weights), computing)
        self.scaled = Operand(computing, rows.shape, "dense", scaled)

    def pooled(self, pad_value):
        terms = _product(self.rows, self.weights)
        return pooled(self.scaled, self.offsets, self.pool_type, pad_value, terms)

    def gradients(self, y_grad):
        """Each id's term of its table's gradient, and the gradient of the weights."""
        is_summed, lengths = self.pool_type in SUMMING_POOLS, np.diff(self.offsets.values)
        shares = row_gradients(
            self.scaled, self.offsets, "sum" if is_summed else self.pool_type, y_grad
        )
        dots = _product(shares, self.rows).total(lambda a: a.sum(1, keepdims=True))
        factors, dots = (
            divided(each, np.repeat(lengths, lengths), self.pool_type) if is_summed else each
            for each in (self.weights, dots)
        )
        return _product(shares, factors), dots.map(np.ravel)


def _slots(ids, offsets, tables, pool_types, weights=None, table_of=None):
    """Each slot, with the number of its table."""
    table_of, weights = table_of or range(len(ids)), weights or [None] * len(ids)
    slots = zip(ids, offsets, pool_types, [tables[k] for k in table_of], weights, strict=True)
    return [(_Slot(*slot), k) for slot, k in zip(slots, table_of, strict=True)]


def _expected(pad_value, **arguments):
    return joined([slot.pooled(pad_value) for slot, _ in _slots(**arguments)], 1)


def _lookup_terms(tables, y_grad, **arguments):
    """For each table, all its ids and their terms. Then the gradient of each slot's weights."""
    computing, column, weights_grad = computing_type(y_grad.dtype), 0, []
    ids = [[np.zeros(0, np.int64)] for _ in tables]
    terms = [[Ball(np.zeros((0, table.shape[1])), computing)] for table in tables]
    for slot, k in _slots(tables=tables, **arguments):
        start, column = column, column + tables[k].shape[1]
        of_table, of_weights = slot.gradients(y_grad.values[:, start:column])
        ids[k].append(slot.ids)
        terms[k].append(of_table)
        weights_grad.append(of_weights)
    return list(map(np.concatenate, ids)), [joined(each, 0) for each in terms], weights_grad


def _expected_gradients(tables, weights=None, **arguments):
    *by_table, weights_grad = _lookup_terms(tables, weights=weights, **arguments)
    tables_grad = [
        terms.total(functools.partial(scatter_add, ids, table.shape[0]))
        for ids, terms, table in zip(*by_table, tables, strict=True)
    ]
    return [tables_grad, weights_grad if weights else []]


def _expected_sparse_gradients(**arguments):
    rows, values, counts = [], [], []
    for ids, terms in zip(*_lookup_terms(**arguments)[:2], strict=True):
        touched, positions = np.unique(ids, return_inverse=True)
        # The spare entries may repeat any rows. Both devices leave the sorted ids there.
        rows.append(np.concatenate([touched, np.sort(ids)[len(touched) :]]))
        values.append(terms.total(functools.partial(scatter_add, positions, len(ids))))
        counts.append(len(touched))
    return [rows, values, np.array(counts)]


# ---- The entry ----


def _large_tensors(make):
    count = sum(SKEWED_LENGTHS)
    ids, offsets = [make.ids(50, count) for _ in range(3)], [make.offsets(*SKEWED_LENGTHS)] * 3
    return [ids, offsets, [make.floats(50, 16), make.floats(50, 9)], [make.floats(count)] * 3]


# An empty list of weights is how PyTorch's schema says that there are none.
SMALL_CALLS = {
    "embedding_pool": lambda make: (
        [make.ids(5, 4), make.ids(4, 3)],
        [make.offsets(1, 3), make.offsets(0, 3)],
        [make.leaf(5, 2), make.leaf(4, 3)],
        [],
        ["max", "mean"],
    ),
    "embedding_pool_on_shared_ids": lambda make: (
        [make.ids(4, 7)] * 2,
        [make.offsets(3, 0, 4)] * 2,
        [make.leaf(5, 2), make.leaf(4, 3)],
        [],
        ["max", "mean"],
    ),
    "embedding_pool_of_weighted_sums": lambda make: (
        [make.ids(4, 7)] * 3,
        [make.offsets(3, 0, 4)] * 3,
        [make.leaf(5, 2), make.leaf(4, 3)],
        [make.leaf(7), make.leaf(7), make.leaf(7)],
        ["sum", "mean", "sum"],
        [1, 0, 1],
    ),
    "embedding_pool_shared_and_weighted": lambda make: (
        [make.ids(4, 4), make.ids(5, 3), make.ids(4, 2)],
        [make.offsets(1, 3), make.offsets(0, 3), make.offsets(2, 0)],
        [make.leaf(5, 2), make.leaf(4, 3)],
        [make.leaf(4), make.leaf(3), make.leaf(2)],
        ["sqrt", "min", "last"],
        [1, 0, 1],
        0.5,
    ),
}
LARGE_CALLS = {
    "embedding_pool": (
        _large_tensors,
        {"pool_types": ["sum", "max", "last"], "table_of": [0, 1, 0]},
    ),
}
ENTRIES = [
    Entry(
        name="embedding_pool",
        differentiable=DIFFERENTIABLE,
        small_calls=SMALL_CALLS,
        large_calls=LARGE_CALLS,
        in_numpy=_in_numpy,
        random_case=_random_case,
        expected=_expected,
        expected_gradients=_expected_gradients,
        other_gradients={
            "embedding_pool_sparse_grad": (_random_sparse_gradient_case, _expected_sparse_gradients)
        },
    )
]
