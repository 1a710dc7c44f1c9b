"""Seeded random calls of every built-in op. It needs no PyTorch, so a child process starts quickly.

EXT_TEST_SEEDS is how many seeds the tests take, or a range such as 100:200.
"""

import functools
import math
import os
import random
from dataclasses import dataclass, field

import numpy as np

from support import reference
from support.layouts import LAYOUTS
from support.reference import COMPLEXES, DTYPES, FLOATS, FNS, FORMATS, INTEGERS, PARTS, POOLS

SEEDS = range(*map(int, os.environ.get("EXT_TEST_SEEDS", "1").split(":")))

# On and beside the sizes of vectors, tiles and blocks.
SIDES = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 49, 63, 64, 65, 127, 129, 256, 257, 1025]
MAX_RANK = 32


@dataclass
class Operand:
    dtype: str
    shape: tuple
    layout: str
    # Exact, with floats widened. A dim of 1 where `shape` has another size has a stride of zero.
    stored: np.ndarray = field(default=None, repr=False)
    aligned: tuple = field(default=None, repr=False)  # a shape that broadcasts as the op does

    @property
    def values(self):
        values = np.broadcast_to(self.stored, self.shape)
        return values if self.aligned is None else values.reshape(self.aligned)


@dataclass
class Case:
    inputs: dict  # of operands, and lists of them
    attributes: dict
    outputs: list  # of operands, False for those that are not wanted, and lists of both
    op: str = ""
    seed: str = ""

    def arguments(self, place):
        """The keywords of the call, with what `place` makes of each operand."""
        return {name: each(place, given) for name, given in self.inputs.items()} | self.attributes

    def out(self, place):
        outs = each(place, self.outputs)
        return outs[0] if len(outs) == 1 else tuple(outs)


def each(function, operands):
    if isinstance(operands, list):
        return [each(function, operand) for operand in operands]
    return operands and function(operands)


def flat(nested):
    if isinstance(nested, (list, tuple)):
        return [leaf for item in nested for leaf in flat(item)]
    return [nested]


@functools.cache
def _edges(dtype):
    if dtype in INTEGERS:
        top = np.iinfo(dtype).max
        return reference.wrap([0, 1, 2, -1, -2, top - 1, top, top + 1, top + 2, top // 2], dtype)
    form = FORMATS[dtype]
    normal = 2.0**form.least_exponent
    least = normal * 2.0 ** (1 - form.digits)
    sizes = np.array([0, least, normal - least, normal, 0.5, 1, 2, 3, form.largest, np.inf])
    return reference.round_to(np.concatenate([sizes, -sizes, [np.nan] * 2]), dtype)


class Draw(random.Random):
    """The choices of one case, whose largest tensor has up to about `size` elements."""

    def __init__(self, seed, size):
        super().__init__(seed)
        self.size = size
        self.arrays = np.random.default_rng(self.getrandbits(64))
        # Sums of whole numbers are exact, so one lost term shows however many there are.
        self.flavour = self.choice(["normal", "whole", "whole", "sprinkled", "edges", "wide"])
        self.dense_share = self.choice([0, 0.6, 1])

    def side(self, most):
        side = self.choice(SIDES) if self.random() < 0.6 else self.randint(1, 140)
        return side if side <= most else self.randint(1, max(most, 1))

    def shape(self, least_rank=0):
        rank = max(self.choice([0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4, 4, 5, 9, MAX_RANK]), least_rank)
        dims, left = [], self.size
        for d in range(rank):
            most = left if rank < 5 else min(left, 3)
            fills = d == rank - 1 and self.size > 1000
            dims.append(self.randint(left // 2 + 1, left) if fills else self.side(most))
            left //= dims[-1]
        if dims and self.random() < 0.06:
            dims[0] = 0
        self.shuffle(dims)
        return tuple(dims)

    def thinned(self, shape, share):
        return tuple(1 if self.random() < share else n for n in shape)

    def layout(self):
        if self.random() < self.dense_share:
            return "dense"
        return self.choice([*LAYOUTS, "transposed"])

    def _sprinkled(self, values, edges):
        share = {"sprinkled": min(3 / max(len(values), 1), 0.3), "edges": 0.7}.get(self.flavour)
        if share:
            chosen = np.flatnonzero(self.arrays.random(len(values)) < share)
            values[chosen] = self.arrays.choice(edges, len(chosen))
        return values

    def values(self, dtype, count):
        if dtype == "bool":
            return self.arrays.random(count) < 0.5
        if dtype in PARTS:
            return self.values(PARTS[dtype], 2 * count).view(np.complex128)
        if self.flavour == "whole":
            return self.arrays.integers(-4, 5, count).astype(dtype if dtype in INTEGERS else float)
        if dtype in INTEGERS:
            bits = self.arrays.integers(-(2**63), 2**63, count)
            shifts = self.arrays.integers(64, size=count) if self.flavour != "wide" else 0
            return self._sprinkled((bits >> shifts).astype(dtype), _edges(dtype))
        values, form = self.arrays.standard_normal(count), FORMATS[dtype]
        if self.flavour == "wide":
            span = form.least_exponent - form.digits, -form.least_exponent
            with np.errstate(over="ignore"):
                values = np.ldexp(values, self.arrays.integers(*span, count))
        return self._sprinkled(reference.round_to(values, dtype), _edges(dtype))

    def input(self, dtype, shape, aligned=None, values=None):
        """`values` gives so many values, in place of the dtype's usual ones."""
        stored = self.thinned(shape, 0.5 if self.random() < 0.15 else 0)
        values = (values or functools.partial(self.values, dtype))(math.prod(stored))
        return Operand(dtype, shape, self.layout(), values.reshape(stored), aligned)

    def output(self, dtype, shape):
        return Operand(dtype, shape, self.layout())

    def gradient_of(self, operand):
        return self.random() < 0.85 and self.output(operand.dtype, operand.shape)


def _cast(draw, gradient):
    source, target = draw.choices([*FORMATS, *PARTS] if gradient else DTYPES, k=2)
    shape = draw.shape()
    return Case({"x": draw.input(source, shape)}, {"dtype": target}, [draw.output(target, shape)])


def _broadcast(draw, dtypes):
    """Two operands, their axis, and the result's shape."""
    full = draw.shape()
    high, low = (draw.thinned(full, draw.choice(shares)) for shares in ([0, 0, 0.4], [0, 0.5, 1]))
    start = draw.choice([0, draw.randint(0, len(full))])
    stop = draw.choice([len(full), draw.randint(start, len(full))])
    axis = start if stop < len(full) or draw.random() < 0.2 else -1
    shapes = [(high, None), (low[start:stop], low[start:stop] + (1,) * (len(full) - stop))]
    result = np.broadcast_shapes(high, shapes[1][1])
    if draw.random() < 0.3:
        shapes.reverse()
    x, y = (draw.input(dtype, *pair) for dtype, pair in zip(dtypes, shapes, strict=True))
    return x, y, axis, result


def _elementwise(fn, draw, gradient):
    dtypes = FLOATS * 2 + (COMPLEXES if fn in FNS[:4] else []) + ([] if gradient else INTEGERS)
    dtype = draw.choice(dtypes)
    x, y, axis, shape = _broadcast(draw, [dtype, dtype])
    if fn == "div" and dtype in INTEGERS:
        y.stored[y.stored == 0] = np.array(-1).astype(dtype)
    if fn == "pow" and dtype in FLOATS and draw.random() < 0.6:  # or most powers would be NaN
        np.abs(x.stored, out=x.stored)
    return Case({"x": x, "y": y}, {"axis": axis}, [draw.output(dtype, shape)])


def _quantized(draw, _):
    x, y, axis, shape = _broadcast(draw, ["int8", draw.choice(["int8", "float32"])])
    attributes = {"fn": draw.choice(FNS), "axis": axis}
    for name in ("x_scale", "y_scale", "out_scale"):
        usual = draw.choice([draw.uniform(0.01, 0.1), 2.0 ** draw.randint(-5, 1)])
        attributes[name] = usual if draw.random() < 0.9 else 2.0 ** draw.uniform(-126, 127.9)
    return Case({"x": x, "y": y}, attributes, [draw.output("int8", shape)])


def _prelu(draw, _):
    mode = draw.choice(["all", "channel", "channel", "element"])
    data_format, dtype = draw.choice(["NCHW", "NHWC"]), draw.choice(FLOATS)
    shape = draw.shape({"all": 0, "channel": 2, "element": 1}[mode])
    aligned = {"all": (), "element": shape[1:]}.get(mode)
    if mode == "channel":
        aligned = shape[-1:] if data_format == "NHWC" else (shape[1],) + (1,) * (len(shape) - 2)
    alpha_shape = draw.choice([aligned, aligned[::-1], (math.prod(aligned),)])
    alpha = draw.input(draw.choice([dtype, "float32"]), alpha_shape, aligned)
    inputs = {"x": draw.input(dtype, shape), "alpha": alpha}
    return Case(inputs, {"mode": mode, "data_format": data_format}, [draw.output(dtype, shape)])


def _offsets(draw, sequences, rows):
    """Lengths are even or skewed, with some of them zero."""
    cuts = draw.arrays.random(max(sequences - 1, 0)) ** draw.choice([1, 1, 8, 200])
    offsets = np.array([0, *np.sort(np.rint(cuts * rows)), rows][: sequences + 1])
    index = draw.choice(["int32", "int64"])
    return Operand(index, offsets.shape, draw.layout(), offsets.astype(index))


def _slot(draw, dtype, sequences, size):
    """The x and the offsets of a pool."""
    width = draw.side(size // max(sequences, 1))
    trailing = draw.choice([(width,)] * 8 + [(), (0,), (2, width // 2), (1,) * 30 + (width,)])
    rows = draw.randint(0, size // width) if sequences and draw.random() < 0.95 else 0
    offsets = _offsets(draw, sequences, rows)
    return draw.input(dtype, (rows, *trailing)), offsets


def _sequences(draw, size):
    return draw.choice([0, 1, 1, 2, *(draw.side(size // 4) for _ in range(8)), size // 16])


def _pad_value(draw):
    return draw.choice([0.0, -0.0, -1.5, 0.1, 1e6, math.inf, math.nan])


def _pool(draw, _):
    dtype, sequences = draw.choice(FLOATS), _sequences(draw, draw.size)
    x, offsets = _slot(draw, dtype, sequences, draw.size)
    attributes = {"pool_type": draw.choice(list(POOLS)), "pad_value": _pad_value(draw)}
    y = draw.output(dtype, (sequences, *x.shape[1:]))
    return Case({"x": x, "offsets": offsets}, attributes, [y])


def _concat(draw, _):
    dtype, count = draw.choice(FLOATS), draw.choice([1, 2, 2, 3, 3, 5, 12])
    size = max(draw.size // count, 8)
    sequences = _sequences(draw, size)
    xs, offsets = zip(*(_slot(draw, dtype, sequences, size) for _ in range(count)), strict=True)
    attributes = {"pool_types": draw.choices(list(POOLS), k=count), "pad_value": _pad_value(draw)}
    y = draw.output(dtype, (sequences, sum(math.prod(x.shape[1:]) for x in xs)))
    return Case({"xs": list(xs), "offsets": list(offsets)}, attributes, [y])


def _ids(draw, rows):
    """Their dtype, and a function that gives so many. Both ends of the table are likely."""
    index, skew = draw.choice(["int32", "int64"]), draw.choice([1, 1, 6])
    return index, lambda n: np.rint(draw.arrays.random(n) ** skew * (rows - 1)).astype(index)


def _lookup(draw, dtype, tokens, hidden):
    rows = draw.choice([1, 2, 3, draw.side(draw.size // max(hidden, 1))])
    index, ids = _ids(draw, rows)
    shape = (*tokens, 1) if len(tokens) == 2 and draw.random() < 0.2 else tokens
    return draw.input(index, shape, tokens, ids), draw.input(dtype, (rows, hidden))


def _embedding(draw, _):
    # Almost every row of these would hold a NaN or overflow, and show nothing else.
    draw.flavour = {"edges": "sprinkled", "wide": "normal"}.get(draw.flavour, draw.flavour)
    dtype, count = draw.choice(FLOATS), draw.choice([1, 1, 2, 2, 3, 3, 4, 5, 9])
    hidden = draw.side(draw.size) if draw.random() < 0.97 else 0
    most = max(draw.size // max(hidden, 4), 1)
    batch = draw.side(min(most, 9))
    length = draw.randint(1, most // batch) if draw.random() < 0.95 else 0
    tokens = draw.choice([(batch, length), (batch * length,)])
    shapes = [tokens, *(draw.thinned(tokens, 0.2)[-draw.randint(1, 2) :] for _ in range(count - 1))]
    draw.shuffle(shapes)
    ids, tables = zip(*(_lookup(draw, dtype, shape, hidden) for shape in shapes), strict=True)
    scale, bias = (draw.input(draw.choice([dtype, "float32"]), (hidden,)) for _ in range(2))
    inputs = {"ids": list(ids), "tables": list(tables), "scale": scale, "bias": bias}
    eps = draw.choice([1e-5, 1e-5, 1e-12, 0.5, 0.0])
    return Case(inputs, {"eps": eps}, [draw.output(dtype, (*tokens, hidden))])


def _table(draw, dtype, sequences, size):
    width = draw.side(size // max(sequences, 1)) if draw.random() < 0.95 else 0
    most = max(size // max(width, 1), 1)
    rows = draw.choice([1, 2, 3, draw.side(most), most]) if draw.random() < 0.97 else 0
    return draw.input(dtype, (rows, width))


def _bag(draw, table, sequences, size):
    """The ids and the offsets of one slot of an embedding_pool."""
    rows, width = table.shape
    has_ids = rows and sequences and draw.random() < 0.9
    count = draw.randint(0, size // max(width, 1)) if has_ids else 0
    index, ids = _ids(draw, rows)
    return draw.input(index, (count,), values=ids), _offsets(draw, sequences, count)


def _embedding_pool(draw, _):
    dtype, count = draw.choice(FLOATS), draw.choice([1, 1, 2, 2, 3, 5, 12])
    size, shares = max(draw.size // count, 8), draw.random() < 0.6
    sequences = _sequences(draw, size)
    table_count = draw.randint(1, 3) if shares else count  # some of which may go unused
    tables = [_table(draw, dtype, sequences, size) for _ in range(table_count)]
    table_of = draw.choices(range(table_count), k=count) if shares else range(count)
    ids, offsets = zip(*(_bag(draw, tables[k], sequences, size) for k in table_of), strict=True)
    inputs = {"ids": list(ids), "offsets": list(offsets), "tables": tables}
    if draw.random() < 0.5:
        inputs["weights"] = [draw.input(dtype, each.shape) for each in ids]
    attributes = {"pool_types": draw.choices(list(POOLS), k=count), "pad_value": _pad_value(draw)}
    if shares:
        attributes["table_of"] = table_of
    y = draw.output(dtype, (sequences, sum(tables[k].shape[1] for k in table_of)))
    return Case(inputs, attributes, [y])


def _gradient(forward, result, differentiable, draw):
    case = forward(draw, True)
    (y,) = case.outputs
    case.outputs = [each(draw.gradient_of, case.inputs.get(name, [])) for name in differentiable]
    if forward is _pool:  # whose only gradient is not optional
        case.outputs = [each(lambda x: draw.output(x.dtype, x.shape), case.inputs["x"])]
    case.inputs[f"{result}_grad"] = draw.input(y.dtype, y.shape)
    case.attributes.pop("pad_value", None)
    return case


def _sparse_gradient(draw):
    case = _gradient(*_FAMILIES["embedding_pool"], draw)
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


# Each op's generator, the name of its result, and the inputs that have gradients.
_FAMILIES = {
    "cast": (_cast, "y", ["x"]),
    **{f"elementwise_{fn}": (functools.partial(_elementwise, fn), "z", ["x", "y"]) for fn in FNS},
    "quantized_elementwise": (_quantized, "z", []),
    "prelu": (_prelu, "y", ["x", "alpha"]),
    "sequence_pool": (_pool, "y", ["x"]),
    "sequence_pool_concat": (_concat, "y", ["xs"]),
    "emb_layernorm": (_embedding, "y", ["tables", "scale", "bias"]),
    "embedding_pool": (_embedding_pool, "y", ["tables", "weights"]),
}
_GENERATORS = {
    **{op: lambda draw, f=family[0]: f(draw, False) for op, family in _FAMILIES.items()},
    **{f"{op}_grad": functools.partial(_gradient, *f) for op, f in _FAMILIES.items() if f[2]},
    "embedding_pool_sparse_grad": _sparse_gradient,
}
OPS = list(_GENERATORS)


def case_of(op, seed, size):
    """The same arguments always give the same case."""
    case = _GENERATORS[op](Draw(f"{op} {seed} {size}", size))
    case.op, case.seed = op, f"case_of({op!r}, {seed}, {size})"
    return case


def cases_of(op, seed, counts):
    """So many cases of each size."""
    for size, count in counts.items():
        for number in range(seed * count, (seed + 1) * count):
            yield case_of(op, number, size)
