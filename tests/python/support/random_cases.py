"""The parts from which the catalogue's modules make seeded random calls.

A Case describes a call in NumPy arrays and names of layouts, so each test can put its operands
where it likes: on a GPU, between guard bytes, or next to an unreadable page.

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
from support.reference import FORMATS, INTEGERS, PARTS

SEEDS = range(*map(int, os.environ.get("EXT_TEST_SEEDS", "1").split(":")))

# Sizes of a dim that are at, or one away from, the size of a vector, a tile or a block.
SIDES = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 49, 63, 64, 65, 127, 129, 256, 257, 1025]
MAX_RANK = 32


@dataclass
class Operand:
    """A tensor of a call. An output has no values."""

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
    """A call of an op. `seed` is the Python expression that makes it again."""

    inputs: dict  # of operands, and lists of them
    attributes: dict
    outputs: list  # of operands, False for those that are not wanted, and lists of both
    op: str = ""
    seed: str = ""

    def arguments(self, make):
        """The keywords of the call, with what `make` makes of each operand."""
        return {name: each(make, given) for name, given in self.inputs.items()} | self.attributes

    def out(self, make):
        outs = each(make, self.outputs)
        return outs[0] if len(outs) == 1 else tuple(outs)


def each(function, operands):
    """Applies the function to an operand, or to those of a list. False stays False."""
    if isinstance(operands, list):
        return [each(function, operand) for operand in operands]
    return operands and function(operands)


def flat(nested):
    if isinstance(nested, (list, tuple)):
        return [leaf for item in nested for leaf in flat(item)]
    return [nested]


@functools.cache
def _edge_values(dtype):
    """The ends of its range, and for a float also zeros, subnormals, infinities and NaN."""
    if dtype in INTEGERS:
        top = np.iinfo(dtype).max
        return reference.wrap([0, 1, 2, -1, -2, top - 1, top, top + 1, top + 2, top // 2], dtype)
    form = FORMATS[dtype]
    normal = 2.0**form.least_exponent
    least = normal * 2.0 ** (1 - form.digits)
    sizes = np.array([0, least, normal - least, normal, 0.5, 1, 2, 3, form.largest, np.inf])
    return reference.round_to(np.concatenate([sizes, -sizes, [np.nan] * 2]), dtype)


class Draw(random.Random):
    """The random choices of one case, whose largest tensor has up to about `size` elements."""

    def __init__(self, seed, size):
        super().__init__(seed)
        self.size = size
        self.arrays = np.random.default_rng(self.getrandbits(64))
        # Sums of whole numbers are exact, so one lost term shows however many there are.
        self.value_kind = self.choice(
            ["normal", "whole", "whole", "a few edges", "mostly edges", "wide"]
        )
        self.dense_share = self.choice([0, 0.6, 1])

    def side(self, most):
        """The size of one dim."""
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

    def with_ones(self, shape, share):
        """The shape, with about that share of its dims set to 1."""
        return tuple(1 if self.random() < share else n for n in shape)

    def layout(self):
        if self.random() < self.dense_share:
            return "dense"
        return self.choice([*LAYOUTS, "transposed"])

    def _with_edge_values(self, values, edges):
        share = {"a few edges": min(3 / max(len(values), 1), 0.3), "mostly edges": 0.7}.get(
            self.value_kind
        )
        if share:
            chosen = np.flatnonzero(self.arrays.random(len(values)) < share)
            values[chosen] = self.arrays.choice(edges, len(chosen))
        return values

    def values(self, dtype, count):
        if dtype == "bool":
            return self.arrays.random(count) < 0.5
        if dtype in PARTS:
            return self.values(PARTS[dtype], 2 * count).view(np.complex128)
        if self.value_kind == "whole":
            return self.arrays.integers(-4, 5, count).astype(dtype if dtype in INTEGERS else float)
        if dtype in INTEGERS:
            bits = self.arrays.integers(-(2**63), 2**63, count)
            shifts = self.arrays.integers(64, size=count) if self.value_kind != "wide" else 0
            return self._with_edge_values((bits >> shifts).astype(dtype), _edge_values(dtype))
        values, form = self.arrays.standard_normal(count), FORMATS[dtype]
        if self.value_kind == "wide":
            exponents = form.least_exponent - form.digits, -form.least_exponent
            with np.errstate(over="ignore"):
                values = np.ldexp(values, self.arrays.integers(*exponents, count))
        return self._with_edge_values(reference.round_to(values, dtype), _edge_values(dtype))

    def input(self, dtype, shape, aligned=None, values=None):
        """`values(count)`, if given, makes its values. Some inputs get strides of zero."""
        stored = self.with_ones(shape, 0.5 if self.random() < 0.15 else 0)
        values = (values or functools.partial(self.values, dtype))(math.prod(stored))
        return Operand(dtype, shape, self.layout(), values.reshape(stored), aligned)

    def output(self, dtype, shape):
        return Operand(dtype, shape, self.layout())

    def gradient_of(self, operand):
        """An output for its gradient, or now and then False, as that is not wanted."""
        return self.random() < 0.85 and self.output(operand.dtype, operand.shape)


def random_offsets(draw, sequences, rows):
    """Lengths are even or skewed, with some of them zero."""
    cuts = draw.arrays.random(max(sequences - 1, 0)) ** draw.choice([1, 1, 8, 200])
    offsets = np.array([0, *np.sort(np.rint(cuts * rows)), rows][: sequences + 1])
    index = draw.choice(["int32", "int64"])
    return Operand(index, offsets.shape, draw.layout(), offsets.astype(index))


def random_sequence_count(draw, size):
    return draw.choice([0, 1, 1, 2, *(draw.side(size // 4) for _ in range(8)), size // 16])


def random_pad_value(draw):
    return draw.choice([0.0, -0.0, -1.5, 0.1, 1e6, math.inf, math.nan])


def random_ids(draw, rows):
    """A dtype for ids, and a function from a count to ids. Both end rows are likely."""
    index, skew = draw.choice(["int32", "int64"]), draw.choice([1, 1, 6])
    return index, lambda n: np.rint(draw.arrays.random(n) ** skew * (rows - 1)).astype(index)
