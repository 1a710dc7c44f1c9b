"""Whether finite differences rule out a derivative.

No one size of step can be trusted. A large one may cross a kink, a pole or whole waves, and a small
one drowns in rounding. So a derivative is wrong only if two neighbouring steps both rule it out, by
more than they differ, and no finer step finds a slope that they missed.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

from .values import EPSILONS

_FLOAT32 = EPSILONS["float32"]


class Bracket(NamedTuple):
    """The slope lies between the slopes to the left and to the right, at a kink too."""

    low: float
    high: float
    rounding: float  # of those two
    slack: float  # for the rounding of the derivative that is being checked

    @property
    def middle(self) -> float:
        return (self.low + self.high) / 2

    def holds(self, derivative: float) -> bool:
        error = self.rounding + self.slack
        return self.low - error <= derivative <= self.high + error

    def joined(self, finer: "Bracket") -> "Bracket":
        doubt = max(abs(self.low - finer.low), abs(self.high - finer.high))
        low, high = min(self.low, finer.low), max(self.high, finer.high)
        return Bracket(low - doubt, high + doubt, finer.rounding, max(self.slack, finer.slack))

    def misses(self, finer: "Bracket") -> bool:
        error = self.rounding + self.slack + finer.rounding
        return finer.low < self.low - error or finer.high > self.high + error


def _is_pole(brackets: list[Bracket]) -> bool:
    """Whether the slope grows without end as the step shrinks, as that of cbrt(x) does at 0."""
    sizes = [max(-each.low, each.high) for each in brackets[-3:]]
    return all(finer > 1.05 * coarser for coarser, finer in pairwise(sizes))


def refuting_slope(
    derivative: float, epsilon: float, measure: Callable[[float, float], Bracket | None]
) -> float | None:
    """The slope that shows the derivative to be wrong, if any does.

    `measure` takes a step and the op's relative rounding error, and gives None where there is no
    slope to be had. `epsilon` is that error for the op's dtypes.
    """
    noise = max(epsilon, _FLOAT32)  # an op on float64 may compute in float32
    powers = (-1, -3, -5) if epsilon > _FLOAT32 else (-4, -6, -8, -10, -12, -14, -16)
    usual = -3 if epsilon > _FLOAT32 else -8
    quick = [(2.0**usual, noise)] + [(2.0**-22, epsilon)] * (epsilon < _FLOAT32)
    for step, error in quick:
        bracket = measure(step, error)
        if bracket is None or bracket.holds(derivative):
            return None

    measured = [measure(2.0**power, noise) for power in powers]
    brackets = [each for each in measured if each]  # a large step may leave the op's domain
    if not math.isfinite(derivative) and _is_pole(brackets):
        return None
    for i in range(len(brackets) - 2):
        pair = brackets[i].joined(brackets[i + 1])
        if not pair.holds(derivative) and not any(map(pair.misses, brackets[i + 2 :])):
            return brackets[i + 1].middle
    return None


def refuting_line(
    derivative: float, epsilon: float, measure: Callable[[float, float], Bracket | None]
) -> float | None:
    """As `refuting_slope`, for an input far from zero. Steps grow with the input, so there they may
    span whole waves, and are trusted only if all find one straight line, as past a clamp's end."""
    powers = [-4, -7] + [-12, -16] * (epsilon <= _FLOAT32) + [-22] * (epsilon < _FLOAT32)
    slopes: list[float] = []
    for power in powers:
        bracket = measure(2.0**power, max(epsilon, _FLOAT32))
        if bracket is None or (not slopes and bracket.holds(derivative)):
            return None
        slopes += [bracket.low, bracket.high]
    return (
        slopes[0] if all(math.isclose(each, slopes[0], rel_tol=1e-3) for each in slopes) else None
    )
