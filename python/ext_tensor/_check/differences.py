"""Decides whether finite differences prove a derivative wrong.

No single size of step can be trusted. A large step may cross a kink, a pole or whole periods of a
sine, and a small one is lost in rounding. So several sizes are tried. A derivative is called wrong
only if two neighbouring sizes both rule it out, by more than they differ from each other, and no
smaller step finds a slope that they missed.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

from .values import EPSILONS

_FLOAT32 = EPSILONS["float32"]


class Bracket(NamedTuple):
    """The range in which the true slope lies, according to one size of step.

    Its ends are the forward and the backward difference. At a kink it thus holds both slopes: for
    relu at 0 it is [0, 1].
    """

    low: float
    high: float
    rounding: float  # the rounding error that `low` and `high` may have
    slack: float  # the rounding error that the derivative under test may have

    @property
    def middle(self) -> float:
        return (self.low + self.high) / 2

    def holds(self, derivative: float) -> bool:
        error = self.rounding + self.slack
        return self.low - error <= derivative <= self.high + error

    def joined(self, finer: "Bracket") -> "Bracket":
        """A bracket that holds both, and is wider on each side by as much as they disagree."""
        disagreement = max(abs(self.low - finer.low), abs(self.high - finer.high))
        low, high = min(self.low, finer.low), max(self.high, finer.high)
        return Bracket(
            low - disagreement, high + disagreement, finer.rounding, max(self.slack, finer.slack)
        )

    def misses(self, finer: "Bracket") -> bool:
        """Whether a smaller step found a slope outside this bracket."""
        error = self.rounding + self.slack + finer.rounding
        return finer.low < self.low - error or finer.high > self.high + error


def _is_pole(brackets: list[Bracket]) -> bool:
    """Whether the slope grows without end as the step shrinks, as that of cbrt(x) does at 0."""
    sizes = [max(-each.low, each.high) for each in brackets[-3:]]
    return all(finer > 1.05 * coarser for coarser, finer in pairwise(sizes))


def refuting_slope(
    derivative: float, epsilon: float, measure: Callable[[float, float], Bracket | None]
) -> float | None:
    """Gives the measured slope if it proves the derivative wrong, and else None.

    `epsilon` is the relative rounding error of the op's dtypes. `measure(step, error)` gives the
    Bracket for a step, assuming that relative error, or None if it can't be measured.
    """
    noise = max(epsilon, _FLOAT32)  # an op on float64 may compute in float32
    # Each step is 2 to one of these powers. Floats of fewer than 32 bits need large steps.
    powers = (-1, -3, -5) if epsilon > _FLOAT32 else (-4, -6, -8, -10, -12, -14, -16)
    usual = -3 if epsilon > _FLOAT32 else -8
    # Most derivatives are right, which one step shows. float64 also gets a very small one.
    first_tries = [(2.0**usual, noise)] + [(2.0**-22, epsilon)] * (epsilon < _FLOAT32)
    for step, error in first_tries:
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
    """As `refuting_slope`, for an input that is far from zero.

    Steps grow with the input, so there they may cover whole periods of a sine. They are trusted
    only if all of them find the same straight line, as they do beyond the end of a clamp.
    """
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
