"""Ball arithmetic: each value carries a bound on its own rounding error.

A reference that is computed in Balls says how far a correct kernel may be from it, whatever order
the kernel sums in. So the tests that use it need no tolerance.
"""

import numpy as np

from support.reference import FORMATS, PARTS, round_to


def computing_type(dtype):
    return "float64" if dtype in ("float64", "complex128") else "float32"


def unit_of(computing):
    """The relative error of one rounding, and a little for that of the wider reference."""
    return 2.0 ** -FORMATS[computing].digits * (1 + 2.0**-10)


class Ball:
    """What arithmetic in `computing` may give: anything within `radius` of `middle`.

    A middle that is not finite must be met exactly. An infinite radius promises nothing, as where
    a sum overflows in one order and not in another.
    """

    def __init__(self, middle, computing, radius=0):
        self.computing, self.unit = computing, unit_of(computing)
        self.middle = np.asarray(middle, np.longdouble if computing == "float64" else np.float64)
        radius = np.where(np.isnan(radius), np.inf, radius)
        self.radius = np.where(np.isfinite(self.middle), radius, 0).astype(self.middle.dtype)

    def map(self, move):
        """Applies a function that only rearranges values, such as a reshape."""
        return Ball(move(self.middle), self.computing, move(self.radius))

    def _rounded(self, middle, radius):
        form, size = FORMATS[self.computing], np.abs(middle) + radius
        underflow = 2.0 ** (form.least_exponent + 1 - form.digits)
        radius = radius + self.unit * size + np.where(size > 0, underflow, 0)
        return Ball(middle, self.computing, np.where(size > form.largest, np.inf, radius))

    def _with(self, other, middle, radius):
        """An operation's result. It is unknown if an operand is, unless the other is NaN."""
        unknown = (
            np.isinf(self.radius + other.radius)
            | self._sign_is_in_doubt(other)
            | other._sign_is_in_doubt(self)
        )
        unknown &= ~np.isnan(self.middle) & ~np.isnan(other.middle)
        return self._rounded(np.where(unknown, 0, middle), np.where(unknown, np.inf, radius))

    def _sign_is_in_doubt(self, other):
        """Where the other is infinite and this Ball holds zero, so a product may be anything."""
        return np.isinf(other.middle) & (self.radius > 0) & (self.radius >= np.abs(self.middle))

    def __add__(self, other):
        return self._with(other, self.middle + other.middle, self.radius + other.radius)

    def __sub__(self, other):
        return self._with(other, self.middle - other.middle, self.radius + other.radius)

    def __mul__(self, other):
        radius = np.abs(self.middle) * other.radius
        radius = radius + self.radius * (np.abs(other.middle) + other.radius)
        return self._with(other, self.middle * other.middle, radius)

    def over(self, divisor):
        """Allows for a rounded divisor, and for a product with its rounded inverse."""
        inverse = 1 / np.asarray(divisor, self.middle.dtype)
        return self * Ball(inverse, self.computing, 2 * self.unit * inverse)

    def inverse_root(self):
        """Within 2 ULP, as a GPU's is. (1 - r) ** -0.5 is at most 1 + r, for r up to 0.5."""
        ratio = self.radius / self.middle
        known = (ratio <= 0.5) | np.isnan(self.middle)
        root = np.where(known, 1 / np.sqrt(self.middle), 0)
        return self._rounded(root, np.where(known, root * (ratio + 4 * self.unit), np.inf))

    def total(self, add_up):
        """Sums in any order, where `add_up` takes an array to its sums."""
        form, finite = FORMATS[self.computing], np.isfinite(self.middle)
        terms = np.where(finite, self.middle, 0)
        inherited = add_up(self.radius)
        size = add_up(np.abs(terms)) + inherited
        steps = np.maximum(add_up(np.ones(terms.shape)) - 1, 0) * self.unit
        radius = inherited + steps / (1 - steps) * size
        # Multiples of 0.5 add up exactly, as long as twice their sum fits the significand.
        fractions = add_up(1.0 * (np.rint(2 * terms) != 2 * terms))
        exact = (fractions == 0) & (inherited == 0) & (2 * size <= 2.0**form.digits)
        unknown = ~(size + radius <= form.largest) & (add_up(1.0 * np.isnan(self.middle)) == 0)
        radius = np.where(unknown, np.inf, np.where(exact, 0, radius))
        return Ball(np.where(unknown, 0, add_up(self.middle)), self.computing, radius)

    def mean(self):
        """Over the last dim, which is kept."""
        return self.total(lambda a: a.sum(-1, keepdims=True)).over(self.middle.shape[-1])

    def ends(self, dtype):
        """The least and the greatest result in `dtype`. Rounding keeps the order of values."""
        ends = [(self.middle + sign * self.radius).astype(np.float64) for sign in (-1, 1)]
        if dtype == "int8":
            return [np.clip(np.rint(np.nan_to_num(end)), -128, 127) for end in ends]
        return [round_to(end, dtype) for end in ends]


def parts_of(values):
    """Complex values as reals, with a last dim of 2."""
    return np.stack([values.real, values.imag], -1)


def joined(balls, axis):
    """Concatenates them."""
    middles, radii = zip(*((each.middle, each.radius) for each in balls), strict=True)
    return Ball(np.concatenate(middles, axis), balls[0].computing, np.concatenate(radii, axis))


def summed_to(operand, terms):
    """The gradient of an operand that was broadcast. Complex terms have a last dim of 2."""
    parts = (2,) if operand.dtype in PARTS else ()
    kept, full = operand.values.shape + parts, terms.middle.shape
    kept = (1,) * (len(full) - len(kept)) + kept
    dims = tuple(d for d in range(len(full)) if kept[d] != full[d])
    sums = terms.total(lambda a: a.sum(dims)) if dims else terms
    return sums.map(lambda a: a.reshape(operand.shape + parts))


def by_sequence(ufunc, offsets, rows):
    """Reduces each sequence. An empty one gives zero."""
    filled = np.diff(offsets) > 0
    result = np.zeros((len(filled), rows.shape[1]), rows.dtype)
    result[filled] = ufunc.reduceat(rows, offsets[:-1][filled])
    return result


def scatter_add(ids, rows, terms):
    """A table with that many rows, each the sum of the terms that have its id."""
    order, counts = np.argsort(ids), np.bincount(ids, minlength=rows)
    return by_sequence(np.add, np.cumsum([0, *counts]), terms[order])
