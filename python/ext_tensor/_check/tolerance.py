"""Decides whether two results of one call agree, up to rounding.

No fixed tolerance would do. A softmax over 4,000 columns has results near 0.0002, and `sin(1000 *
x)` magnifies the rounding of its input a thousandfold. So the allowance has three parts:

 - the rounding of the result itself;
 - the rounding of the terms that it came from, taken to be as large as the op's typical results;
 - how far the right answer moves when the inputs are perturbed by their own rounding errors.

The last two need further calls of the op, so they are worked out only once an element differs.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from .cases import Case
from .values import EPSILONS, RANGES, SCALE, Array, Difference, Results, Value, first_difference

Evaluate = Callable[[Case], Results | None]  # None if it has no answer

_FLOAT32 = EPSILONS["float32"]
_16_BIT_FLOATS = "float16", "bfloat16"
# To find the typical size of results, calls are made until this many elements have been seen.
ENOUGH_RESULTS, MOST_REDRAWS = 64, 8
# The inputs are perturbed up to this many times. A result may be off by a few times as much as it
# then moves.
PERTURBATIONS, MOVEMENT_FACTOR = 24, 4


def median_size(value: Value) -> float:
    """The median absolute value of the elements that are finite and not zero, or else 0."""
    sizes = np.abs(value.numbers()) if value.dtype in EPSILONS else np.zeros(0)
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return float(np.median(sizes)) if sizes.size else 0.0


class Tolerance:
    """The allowance for one call.

    Args:
        redraw: `redraw(n)` gives the nth call like `case` but on ordinary values, if there is one.
        evaluate: Gives the right results of a call.
        is_exact: Whether `evaluate` is the author's reference, in float64, and not the op itself.
        is_ordinary: Whether the call's values are of an ordinary kind, and not extreme.
        extra: The author's `<op>_tolerance`.
    """

    def __init__(
        self,
        case: Case,
        redraw: Callable[[int], Case | None],
        evaluate: Evaluate,
        *,
        is_exact: bool,
        is_ordinary: bool,
        extra: float = 0.0,
    ) -> None:
        self.case, self.redraw, self.evaluate = case, redraw, evaluate
        self.is_exact, self.is_ordinary, self.extra = is_exact, is_ordinary, extra
        self.floats = [value for value in case.tensors().values() if value.dtype in EPSILONS]

    @cached_property
    def typical_sizes(self) -> dict[str, float]:
        """The size of each result on ordinary values. This call's may all be small by chance."""
        sizes: dict[str, float] = {}
        seen = 0
        for number in range(MOST_REDRAWS):
            case = self.redraw(number) if seen < ENOUGH_RESULTS else None
            results = (self.evaluate(case) if case else None) or {}
            for label, value in results.items():
                sizes[label] = max(sizes.get(label, 0), median_size(value))
            seen += min((value.size for value in results.values()), default=0)
        return sizes

    @cached_property
    def unperturbed(self) -> Results:
        return self.evaluate(self.case) or {}

    @cached_property
    def largest_input(self) -> float:
        sizes = [np.abs(value.numbers()) for value in self.floats]
        return max((float(each[np.isfinite(each)].max(initial=0)) for each in sizes), default=0)

    @cached_property
    def has_nan(self) -> bool:
        return any(np.isnan(value.numbers()).any() for value in self.floats)

    def longest_sum(self, result: Value) -> int:
        """An estimate of the most terms that are added up for one element of the result."""
        if self.case.op.pointwise and not self.case.op.is_gradient:
            return 0
        dims = [n for value in self.case.tensors().values() for n in value.shape]
        return max(*dims, 0, self.case.size // max(result.size, 1))

    def difference(self, got: Results, want: Results) -> Difference | None:
        """The first element at which they disagree, or None if they agree."""
        other_shapes = [k for k in got if k in want and got[k].shape != want[k].shape]
        if other_shapes and self._has_unstable_shape(other_shapes[0], want):
            return None
        return first_difference(got, want, lambda k: self._misses(k, got[k], want[k]), digits=6)

    def _has_unstable_shape(self, label: str, want: Results) -> bool:
        """Whether rounding can change a result's shape, as when a count depends on a tie."""
        if not any(param.is_open for param in self.case.op.outputs):
            return False
        moved = (self._movement(label, want[label], number) for number in range(PERTURBATIONS))
        return self.has_nan or any(each is None for each in moved)

    def _misses(self, label: str, got: Value, want: Value) -> Array:
        """A mask of the elements that are further apart than the allowance."""
        a, b = got.numbers(), want.numbers()
        misses = np.asarray((a != b) & ~((a != a) & (b != b)))  # two NaNs agree
        if not misses.any():
            return misses
        distance = np.abs(a - b if got.dtype in EPSILONS else a.astype(float) - b)
        if got.dtype in EPSILONS:
            misses &= self._can_be_judged(got, want)
            allowed = self._rounding(got, want, median_size(want))
            if (misses & ~(distance <= allowed)).any():
                typical = max(median_size(want), self.typical_sizes.get(label, 0))
                allowed = self._rounding(got, want, typical)
                # A result that is always zero is a sum of terms that cancel, of unknown size.
                if self.typical_sizes.get(label) == 0:
                    allowed = allowed + self._epsilons(got)[1] ** 0.5 * self.largest_input
        else:
            # How a NaN is ordered, or made an integer, is only a convention.
            misses &= not self.has_nan
            allowed = self._integer_allowance(misses)
        misses &= ~((distance <= allowed) & (allowed > 0) & np.isfinite(b))
        for number in range(PERTURBATIONS if self.floats else 0):
            if not misses.any():
                break
            moved = self._movement(label, want, number)
            if moved is None:
                return np.zeros_like(misses)
            misses &= ~(
                (moved == np.inf) | ((moved > 0) & (distance <= allowed + MOVEMENT_FACTOR * moved))
            )
        return misses

    def _can_be_judged(self, got: Value, want: Value) -> Array:
        """A mask of the elements to compare.

        On extreme values a reference may overflow, or divide 0 by 0, where the op does not.
        """
        a, b = got.numbers(), want.numbers()
        if self.is_ordinary:
            return np.ones(b.shape, bool)
        overflows = ~np.isfinite(a) & (np.abs(b) > RANGES[got.dtype][1] / 4)
        # A pointwise op may turn NaN into a number, as fmax and `x > 0 ? x : 0` do.
        if self.has_nan and self.case.op.pointwise:
            return np.asarray(np.isfinite(a) & np.isfinite(b))
        return np.asarray((np.isfinite(b) & ~overflows) | (np.isnan(b) & self.has_nan))

    def _epsilons(self, result: Value) -> tuple[float, float]:
        """The relative rounding errors of storing the result, and of computing it.

        An input of 16-bit floats counts for the first, as the op may round partial results to that
        dtype.
        """
        dtypes = [result.dtype] * (result.dtype in EPSILONS) + [each.dtype for each in self.floats]
        stored = [
            EPSILONS[each] for each in dtypes if each == result.dtype or each in _16_BIT_FLOATS
        ]
        return max(stored, default=0), min(max(map(EPSILONS.__getitem__, dtypes)), _FLOAT32)

    def _rounding(self, got: Value, want: Value, typical: float) -> Array:
        """The first two parts of the allowance, for terms of the size `typical`."""
        stored, computed = self._epsilons(got)
        floor = 4 * computed * self.largest_input + 2 * RANGES[got.dtype][0] + self.extra
        return np.asarray(
            (2 * stored + 256 * computed) * (np.abs(want.numbers()) + typical) + floor
        )

    def _integer_allowance(self, misses: Array) -> Array:
        """One element in 1,000 may be off by 1: a float near a tie may have rounded either way."""
        takes_floats = bool(self.floats) or any(p.kind == "float" for p in self.case.op.params)
        takes_floats |= any(value.dtype == SCALE for value in self.case.tensors().values())
        is_rare = np.count_nonzero(misses) <= misses.size // 1000
        return np.asarray(max(self.extra, takes_floats and is_rare))

    def _movement(self, label: str, want: Value, number: int) -> Array | None:
        """How far each element of a result moves under perturbation `number` of the inputs.

        Number 0 enlarges every input element, 1 shrinks them, and the later ones do either at
        random. Gives None if the result's shape changes.
        """
        rng = np.random.default_rng(number)
        relative_step = (
            self._epsilons(want)[1] * (4 + self.longest_sum(want) / 32) if self.floats else 0
        )
        breaks_ties = want.dtype not in EPSILONS and not self.case.op.pointwise

        def perturb(value: Value) -> Value:
            numbers = value.numbers()
            signs = [1, -1][number] if number < 2 else rng.choice([-1, 1], value.shape)
            steps = signs * rng.uniform(0.25, 1, value.shape)
            if self.is_exact:  # A reference takes float64, so the step may be finer than the dtype.
                moved = numbers * (1 + relative_step * steps) + 1e-30 * steps * breaks_ties
                return Value.of(str(numbers.dtype), moved)
            return Value.of(
                value.dtype, numbers * (1 + max(relative_step, EPSILONS[value.dtype]) * steps)
            )

        # The move is not measured from `want`. That may come from another kernel, and the move
        # would then include the very difference that is being judged.
        before = self.unperturbed.get(label)
        after = (self.evaluate(self.case.with_floats(perturb)) or {}).get(label)
        if before is None or after is None:
            return np.zeros(want.shape)
        if before.shape != after.shape:
            return None
        if before.shape != want.shape:
            return np.zeros(want.shape)
        start = before.numbers() if want.dtype in EPSILONS else before.numbers().astype(float)
        moved = np.abs(after.numbers() - start)
        # A result that has become infinite or NaN was at the edge of a range.
        return np.where(np.isfinite(start) & ~np.isfinite(moved), np.inf, moved)
